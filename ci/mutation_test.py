"""Try a seeded sample of Cosmic Ray's mechanical mutants of trainlib against the suite.

Run ci/coverage.sh first: each mutant meets the cases that run its line. A mechanical mutant counts as caught when
any case fails, errs or runs out of time.
"""

from __future__ import annotations

import argparse
import ast
import collections
import itertools
import os
import random
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import coverage
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

from trainspec.catalogue import SUITE, catalogue
from trainspec.mutants.trials import Trial, run_trials

ROOT = Path(__file__).resolve().parents[1]
# Coverage cannot tell which of these cases started a process.
IN_OTHER_PROCESSES = ["SIGNAL-*", "CLUSTER-*"]


class Mutation(NamedTuple):
    path: Path
    line: int
    operator: Any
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


def requirement_by_test() -> dict[str, str]:
    pattern = re.compile(r'@requirement\("([^"]+)".*?^def (\w+)', re.M | re.S)
    paths = {entry.path for entry in catalogue().values()}
    return {
        f"{p.relative_to(SUITE).as_posix()}::{test}": id
        for p in paths
        for id, test in pattern.findall(p.read_text("utf-8"))
    }


def cases_for(mutation: Mutation, data: Any, requirements: dict[str, str]) -> list[str]:
    """Every case that runs the line, or for a line that runs on import, the function that it defines or the file."""
    contexts = data.contexts_by_lineno(str(mutation.path))
    tree = ast.parse(mutation.path.read_text("utf-8"))
    spans = [
        range(min([node.lineno, *(d.lineno for d in node.decorator_list)]), (node.end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    ]
    function = min((span for span in spans if mutation.line in span), key=len, default=())
    found = (
        sorted({c for line in lines for c in contexts.get(line, ()) if c})
        for lines in ([mutation.line], function, contexts)
    )
    cases = []
    for context in next(filter(None, found), []):
        test, bracket, case = context.rpartition("|")[0].partition("[")
        cases.append(requirements[test] + bracket + case)
    elsewhere = mutation.path.stem in ("cluster", "signals") or not cases or "" in contexts.get(mutation.line, ())
    return cases + (IN_OTHER_PROCESSES if elsewhere and function else [])


def spread(cases: list[str], count: int) -> list[str]:
    """A few of the cases, from as many areas and requirements as possible."""

    def in_turn(names: list[str], separator: str) -> list[str]:
        groups = [
            list(group) for _, group in itertools.groupby(sorted(names), lambda name: name.partition(separator)[0])
        ]
        groups = [in_turn(group, "[") for group in groups] if separator == "-" else groups
        return [name for row in itertools.zip_longest(*groups) for name in row if name]

    return in_turn(cases, "-")[:count]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-cases", type=int, help="try no more cases than this on a mutant, to save time")
    parser.add_argument("--only", type=int, nargs="*", help="try only these numbers of the sample")
    arguments = parser.parse_args()

    chance = random.Random(arguments.seed)
    sample = [chance.choice(site) for site in chance.sample(list(sites()), arguments.count)]
    data, requirements = coverage.CoverageData(str(ROOT / "build" / "coverage")), requirement_by_test()
    data.read()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import tensorflow.compat.v1  # noqa: F401  Once, for all the forked trials.

    with tempfile.TemporaryDirectory() as root:
        trials = []
        for number in arguments.only or range(len(sample)):
            mutation, folder = sample[number], Path(root, str(number))
            mutated = mutate_code(mutation.path.read_text("utf-8"), mutation.operator, mutation.occurrence)
            shutil.copytree(ROOT / "trainlib", folder / "trainlib")
            (folder / mutation.path.relative_to(ROOT)).write_text(mutated, "utf-8")
            where = f"{mutation.path.relative_to(ROOT)}:{mutation.line}"
            line = mutated.splitlines()[mutation.line - 1].strip()
            name = f"{number} {where} {type(mutation.operator).__name__}: {line}"
            cases = cases_for(mutation, data, requirements)
            trials.append(Trial(name, "trainlib", spread(cases, arguments.most_cases or len(cases)), str(folder), 40))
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
