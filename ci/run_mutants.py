"""Plant each fault in trainlib, and show which requirement catches it.

Caught means that a requirement's own check failed, or its time limit ran out. An error in the mutant does not count.
Exit status: 0 all are caught, 1 one is missed, 2 bad usage, 3 a crash.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import sys
import tempfile
from pathlib import Path
from typing import Collection, Iterable, Iterator

import pytest

from mutants import spy
from mutants.registry import planted_mutants
from mutants.trials import NO_CASE_RAN, Finding, Trial, run_trials
from trainspec.commands.run import pytest_arguments
from trainspec.harness import supervisor
from trainspec.harness.loading import load_object
from trainspec.harness.options import long_form
from trainspec.harness.processes import in_new_process
from trainspec.harness.quiet import quieten_tensorflow
from trainspec.spec.errors import BAD_INPUT, UsageError
from trainspec.spec.requirement import catalogue

CLASSIC_THRESHOLDS = [*(f"CONVERGE-00{number}" for number in range(1, 6)), "LOOP-007", "LOOP-008"]
SECONDS_A_CASE = 60
TARGET = "mutants.target"


def matching(names: Collection[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise UsageError(f"No mutant is called {pattern!r}. Without a name, the script runs and lists them all.")
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


def findings(trials: Iterable[Trial], stop_on_error: bool = False) -> Iterator[tuple[str, Finding]]:
    """A mutant that cannot be planted is our own fault, and is neither caught nor missed."""
    for trial, finding in run_trials(trials, stop_on_error):
        if finding.error.startswith(NO_CASE_RAN):
            raise RuntimeError(f"With the mutant {trial.name}, {finding.error}")
        yield trial.name, finding


def try_planted(patterns: list[str], skip_classic: bool, quick: bool) -> bool:
    """Returns whether all were caught."""
    planted = planted_mutants()
    names = matching(planted, patterns)
    classic = {}
    if not skip_classic:
        for name, finding in findings(Trial(name, f"{TARGET}:{name}", CLASSIC_THRESHOLDS) for name in names):
            classic[name] = "caught" if finding.caught_by else "missed"
    row = "{:<42}{:<16}{:<8}{:<9}{}".format
    print(row("Mutant", "Requirement", "Result", "Classic", "Source"))
    caught = 0
    trials = [Trial(name, f"{TARGET}:{name}", [planted[name].caught_by], quick=quick) for name in names]
    for name, finding in findings(trials):
        mutant = planted[name]
        caught += bool(finding.caught_by)
        result = "caught" if finding.caught_by else "MISSED"
        print(row(name, mutant.caught_by, result, classic.get(name, "-"), mutant.source), finding.error)
        print(f"    {mutant.description}")
    print(f"The suite catches {caught} of {len(names)} planted mutants.")
    if classic:
        print(f"The classic thresholds alone catch {list(classic.values()).count('caught')}.")
    return caught == len(names)


def cases_by_arguments() -> dict[frozenset[str], list[str]]:
    print("Running the API tier once, to see which cases pass which arguments.", flush=True)
    # The time limit is the mutants', so that only they run out.
    options = [f"--target={spy.__name__}:watched", f"--time-limit={SECONDS_A_CASE}"]
    # The behaviour tier gives no argument that these do not.
    options += [f"--case={id}" for id, entry in catalogue().items() if entry.tier == "api"]
    arguments = [*pytest_arguments(), "-q", "-n", "auto", "-p", spy.__name__, *map(long_form, options)]
    with tempfile.TemporaryDirectory(prefix="trainspec-") as folder:
        os.environ[spy.FOLDER_VARIABLE] = folder
        status = in_new_process(pytest.main, arguments, fork=True)
        if status:
            raise RuntimeError(f"Without any mutant, the suite ends with status {status}.")
        return spy.cases_by_arguments(Path(folder))


def try_arguments(patterns: list[str], seed: int) -> bool:
    """Returns whether all were caught."""
    from mutants.arguments import argument_pairs, optional_arguments, sampled_pairs

    known = dict(optional_arguments())
    if not patterns:
        known.update(sampled_pairs(seed))
    elif any("_beside_" in pattern for pattern in patterns):
        known.update(argument_pairs())
    asked_for = {name: known[name] for name in matching(known, patterns)}
    effective = {name: argument for name, argument in asked_for.items() if not argument.why_without_effect}
    cases = cases_by_arguments()
    trials = [
        Trial(name, f"{TARGET}:{name}", cases[argument.needed], time_limit=SECONDS_A_CASE)
        for name, argument in effective.items()
        if argument.needed in cases
    ]
    # A call that fails because its argument was dropped has noticed, so here an error counts.
    caught_by = {name: found.caught_by or found.error.partition(":")[0] for name, found in findings(trials, True)}
    for name, argument in asked_for.items():
        if name not in effective:
            result = f"no effect: {argument.why_without_effect}"
        elif name not in caught_by:
            result = "MISSED: never given"
        else:
            result = caught_by[name] or "MISSED"
        print(f"{argument.label:<100}{result}")
    for is_pair, kind in [(False, "ignored arguments"), (True, "arguments that are ignored beside another")]:
        caught = [bool(caught_by.get(name)) for name, argument in effective.items() if bool(argument.beside) == is_pair]
        print(f"The suite catches {sum(caught)} of {len(caught)} {kind}.")
    print(f"{len(asked_for) - len(effective)} more can have no effect.")
    return all(caught_by.get(name) for name in effective)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these mutants; * matches anything")
    parser.add_argument("--skip-classic", action="store_true", help="do not also try the classic thresholds alone")
    parser.add_argument("--quick", action="store_true", help="give the planted faults only the cases of a quick run")
    parser.add_argument(
        "--arguments",
        action="store_true",
        help="in place of the planted faults, ignore each optional argument: always, and beside one other",
    )
    parser.add_argument("--seed", type=int, default=0, help="for --arguments' choice of the other argument")
    options = parser.parse_args()

    # It ends the processes that a mutant leaves behind, and gives a crash its exit status.
    supervisor.supervise(end_strays=True)
    quieten_tensorflow()
    try:
        load_object("trainlib")  # Once, for all the forked trials. Its target says what to install.
        if options.arguments:
            all_caught = try_arguments(options.names, options.seed)
        else:
            all_caught = try_planted(options.names, options.skip_classic, options.quick)
        status = 0 if all_caught else 1
    except UsageError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        status = BAD_INPUT
    supervisor.conclude(status)
    return status


if __name__ == "__main__":
    sys.exit(main())
