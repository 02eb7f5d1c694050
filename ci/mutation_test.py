"""Try a seeded sample of Cosmic Ray's mechanical mutants of trainlib against the suite.

Run ci/coverage.sh first: each mutant meets the cases that run its line. A mechanical mutant counts as caught when
any case fails, errs or runs out of time.
"""

from __future__ import annotations

import argparse
import ast
import collections
import itertools
import math
import os
import random
import shutil
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple
from xml.etree import ElementTree

import coverage
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.operator import Operator

from mutants.trials import Trial, run_trials

ROOT = Path(__file__).resolve().parents[1]


class Mutation(NamedTuple):
    path: Path
    line: int
    operator: Operator
    occurrence: int


def annotation_spans(source: str) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Annotations are never evaluated, so a mutant there changes nothing."""
    nodes = [getattr(node, field, None) for node in ast.walk(ast.parse(source)) for field in ("annotation", "returns")]
    return [((n.lineno, n.col_offset), (n.end_lineno, n.end_col_offset)) for n in nodes if n]


def sites() -> Iterator[list[Mutation]]:
    """The mutations of each place in the source. Sampling places keeps the many swaps of one operator in check."""
    kinds = [plugins.get_operator(name) for name in sorted(plugins.operator_names())]
    operators = [kind() for kind in kinds if not kind.arguments()]
    for path in sorted((ROOT / "trainlib").rglob("*.py")):
        source = path.read_text("utf-8")
        nodes, skipped = list(ast_nodes(get_ast(source))), annotation_spans(source)
        by_place = collections.defaultdict(list)
        for operator in operators:
            places = (start for node in nodes for start, _ in operator.mutation_positions(node))
            for occurrence, place in enumerate(places):
                if not any(start <= place < end for start, end in skipped):
                    by_place[place].append(Mutation(path, place[0], operator, occurrence))
        yield from (by_place[place] for place in sorted(by_place))


def seconds_by_case() -> dict[str, float]:
    tests = ElementTree.parse(ROOT / "build" / "cases.xml").iter("testcase")
    return {test.attrib["name"]: max(float(test.attrib["time"]), 0.05) for test in tests}


def cases_by_line(path: Path, data: coverage.CoverageData) -> dict[int, set[str]]:
    """An empty name stands for an import. A context reads FILE::ID[CASE]|PHASE."""
    by_line = data.contexts_by_lineno(str(path)).items()
    return {line: {each.rpartition("|")[0].partition("::")[2] for each in contexts} for line, contexts in by_line}


def cases_for(mutation: Mutation, by_line: dict[int, set[str]], seconds: dict[str, float]) -> list[str]:
    """Every case that runs the line, or for a line that runs on import, the function that it defines or the file.

    Those that run the file's rarest lines in the least time come first: they are the ones about that file.
    """
    tree = ast.parse(mutation.path.read_text("utf-8"))
    spans = [
        range(min([node.lineno, *(d.lineno for d in node.decorator_list)]), (node.end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    ]
    function = min((span for span in spans if mutation.line in span), key=len, default=())
    # A case that starts a new process is credited with all that trainlib's import runs, which says nothing of it.
    called = {line: cases for line, cases in by_line.items() if "" not in cases}
    found = ({case for line in lines for case in called.get(line, ())} for lines in ([mutation.line], function, called))
    cases = next(filter(None, found), {case for cases in by_line.values() for case in cases if case})
    # Coverage misses the cases that only read a signature, that a decorator stops, or that a signal ends.
    first = []
    if mutation.line not in called:
        first = sorted(case for case in seconds if case.startswith(("EAGER-", "LEGACY-002")))
    if mutation.path.stem == "signals":
        first += sorted(case for case in seconds if case.startswith("SIGNAL-"))
    rarity = {case: sum(1 / len(others) for others in called.values() if case in others) for case in cases}
    return first + sorted(cases - {*first}, key=lambda case: (-rarity[case] / seconds[case], seconds[case], case))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="give a mutant only the cases that fit in this time"
    )
    parser.add_argument("--only", type=int, nargs="*", help="try only these numbers of the sample")
    parser.add_argument("--case", nargs="*", help="try these cases instead, such as 'HOOK-*'")
    arguments = parser.parse_args()

    rng = random.Random(arguments.seed)
    sample = [rng.choice(site) for site in rng.sample(list(sites()), arguments.count)]
    data = coverage.CoverageData(str(ROOT / "build" / "coverage"))
    data.read()
    seconds = seconds_by_case()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow.compat.v1  # noqa: F401  Once, for all the forked trials.

    with tempfile.TemporaryDirectory() as root:
        trials = []
        for number in arguments.only or range(len(sample)):
            mutation, folder = sample[number], Path(root, str(number))
            mutated = mutate_code(mutation.path.read_text("utf-8"), mutation.operator, mutation.occurrence)
            try:
                ast.parse(mutated)
            except SyntaxError:  # Cosmic Ray takes the star of `*args` for a product. Any case would catch that.
                continue
            shutil.copytree(ROOT / "trainlib", folder / "trainlib")
            (folder / mutation.path.relative_to(ROOT)).write_text(mutated, "utf-8")
            where = f"{mutation.path.relative_to(ROOT)}:{mutation.line}"
            line = mutated.splitlines()[mutation.line - 1].strip()
            name = f"{number} {where} {type(mutation.operator).__name__}: {line}"
            cases = cases_for(mutation, cases_by_line(mutation.path, data), seconds)
            starts = itertools.accumulate([0.0, *(seconds[case] for case in cases)])
            cases = [case for case, start in zip(cases, starts) if start < arguments.seconds]
            time_limit = None if arguments.case else 10 + 3 * max((seconds[case] for case in cases), default=10)
            trials.append(Trial(name, "trainlib", arguments.case or cases, str(folder), time_limit))
        caught = 0
        for trial, finding in run_trials(trials, stop_on_error=True):
            caught += any(finding)
            print(
                f"caught by {finding.caught_by or finding.error[:40]}:" if any(finding) else "SURVIVED",
                trial.name,
                flush=True,
            )
    print(f"The suite catches {caught} of {len(trials)} mechanical mutants.")
    return caught < 0.9 * len(trials)


if __name__ == "__main__":
    raise SystemExit(main())
