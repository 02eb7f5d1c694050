"""Plant each fault in trainlib, and show which requirement catches it.

Caught means that a requirement's own check failed, or its time limit ran out. An error in the mutant does not count.
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import os
import tempfile
from pathlib import Path
from typing import Iterable, Iterator

import pytest

from trainspec.harness.command import pytest_arguments
from trainspec.harness.loading import load_object
from trainspec.harness.options import long_form
from trainspec.harness.processes import in_new_process
from trainspec.harness.quiet import quieten_tensorflow
from trainspec.mutants import evidence, spy
from trainspec.mutants.registry import planted_mutants
from trainspec.mutants.trials import NO_CASE_RAN, Finding, Trial, run_trials
from trainspec.spec.errors import UsageError, needed
from trainspec.spec.requirement import catalogue

CLASSIC_THRESHOLDS = [*(f"CONVERGE-00{number}" for number in range(1, 6)), "LOOP-007", "LOOP-008"]
_SECONDS_A_CASE = 60
_TARGET = "trainspec.mutants.target"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these mutants; * matches anything")
    parser.add_argument("--skip-classic", action="store_true", help="do not also try the classic thresholds alone")
    parser.add_argument("--quick", action="store_true", help="give the planted faults only the cases of a quick run")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument(
        "--arguments",
        action="store_true",
        help="in place of the planted faults, ignore each optional argument: always, and beside one other",
    )
    kinds.add_argument(
        "--requirements", action="store_true", help="show what fails each requirement; a NAME is then an id"
    )
    parser.add_argument("--seed", type=int, default=0, help="for --arguments' choice of the other argument")


def main(arguments: argparse.Namespace) -> int:
    quieten_tensorflow()
    if arguments.requirements:
        return 1 if _try_requirements(arguments.names) else 0
    load_object("trainlib")  # Its target says what to install.
    load_object(_TARGET)
    missed = (
        _try_arguments(arguments.names, arguments.seed)
        if arguments.arguments
        else _try_planted(arguments.names, arguments.skip_classic, arguments.quick)
    )
    return 1 if missed else 0


def _chosen(names: Iterable[str], patterns: list[str]) -> list[str]:
    names = list(names)
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise UsageError(f"No mutant is called {pattern!r}. Without a name, the command runs and lists them all.")
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


def _findings(trials: Iterable[Trial], stop_on_error: bool = False) -> Iterator[tuple[Trial, Finding]]:
    """A mutant that cannot be planted is our own fault, and is neither caught nor missed."""
    for trial, finding in run_trials(trials, stop_on_error):
        if finding.error.startswith(NO_CASE_RAN):
            raise RuntimeError(f"With the mutant {trial.name}, {finding.error}")
        yield trial, finding


def _try_planted(patterns: list[str], skip_classic: bool, quick: bool) -> int:
    mutants = [planted_mutants()[name] for name in _chosen(planted_mutants(), patterns)]
    classic = {}
    if not skip_classic:
        trials = [Trial(mutant.name, f"{_TARGET}:{mutant.name}", CLASSIC_THRESHOLDS) for mutant in mutants]
        classic = {trial.name: "caught" if finding.caught_by else "missed" for trial, finding in _findings(trials)}
    row = "{:<42}{:<16}{:<8}{:<9}{}".format
    print(row("Mutant", "Requirement", "Result", "Classic", "Source"))
    missed = 0
    for trial, finding in _findings(Trial(m.name, f"{_TARGET}:{m.name}", [m.caught_by], quick=quick) for m in mutants):
        mutant = planted_mutants()[trial.name]
        missed += not finding.caught_by
        result = "caught" if finding.caught_by else "MISSED"
        print(row(mutant.name, mutant.caught_by, result, classic.get(mutant.name, "-"), mutant.source), finding.error)
        print(f"    {mutant.description}")
    alone = f" The classic thresholds alone catch {list(classic.values()).count('caught')}." if classic else ""
    print(f"The suite catches {len(mutants) - missed} of {len(mutants)} planted mutants.{alone}")
    return missed


def _try_arguments(patterns: list[str], seed: int) -> int:
    from trainspec.mutants.arguments import argument_pairs, optional_arguments, sampled_pairs

    pairs = sampled_pairs(seed) if not patterns else argument_pairs() if "_beside_" in "".join(patterns) else {}
    known = {**optional_arguments(), **pairs}
    asked_for = {name: known[name] for name in _chosen(known, patterns)}
    chosen = {name: argument for name, argument in asked_for.items() if not argument.why_without_effect}
    with tempfile.TemporaryDirectory(prefix="trainspec-") as folder:
        print("Running the API tier once, to see which cases pass which arguments.", flush=True)
        os.environ[spy.FOLDER_VARIABLE] = folder
        options = ["-q", "-n", "auto", "-p", spy.__name__, long_form(f"--target={spy.__name__}:watched")]
        options += [long_form(f"--time-limit={_SECONDS_A_CASE}")]  # As for the mutants, so that only they run out.
        # The behaviour tier gives no option that these do not.
        options += [long_form(f"--case={id}") for id, entry in catalogue().items() if entry.tier == "api"]
        status = in_new_process(pytest.main, [*pytest_arguments(), *options], fork=True)
        if status == 1:
            print("The suite fails without any mutant.")
            return 1
        if status:
            raise RuntimeError(f"The suite ended with status {status}.")
        passing = spy.cases_by_arguments(Path(folder))
    cases = {name: passing.get(argument.needed) for name, argument in chosen.items()}
    # A call that fails because its argument was dropped has noticed, so here an error counts.
    trials = [
        Trial(name, f"{_TARGET}:{name}", found, time_limit=_SECONDS_A_CASE) for name, found in cases.items() if found
    ]
    noticed = {
        trial.name: finding.caught_by or finding.error.partition(":")[0] for trial, finding in _findings(trials, True)
    }
    for name, argument in asked_for.items():
        missed = "MISSED" if cases.get(name) else "MISSED: never given"
        otherwise = missed if name in chosen else f"no effect: {argument.why_without_effect}"
        print(f"{argument.label:<100}{noticed.get(name) or otherwise}")
    for is_pair, kind in enumerate(["ignored arguments", "arguments that are ignored beside another"]):
        caught = [bool(noticed.get(name)) for name, argument in chosen.items() if bool(argument.beside) == is_pair]
        print(f"The suite catches {sum(caught)} of {len(caught)} {kind}.")
    print(f"{len(asked_for) - len(chosen)} more can have no effect.")
    return sum(not noticed.get(name) for name in chosen)


def _try_requirements(patterns: list[str]) -> int:
    needed("tensorflow.compat.v1")  # Once, for all the forked trials.
    found = sorted(evidence.gather(_chosen(catalogue(), patterns)))
    for id, description, holds in found:
        print(f"{id:<16}{'listed' if holds is None else 'fails' if holds else 'MISSED':<8}{description}")
    counts = collections.Counter(each.holds for each in found)
    print(
        f"Of {len(found)} requirements, {counts[True]} have failed on a mutant, and {counts[None]} are listed as an "
        "original's deviation, which a run of that target confirms."
    )
    return counts[False]
