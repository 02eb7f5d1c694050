"""Explain a kind of finding, with an example and the remedy, or a requirement."""

from __future__ import annotations

import argparse
from typing import Iterator, Sequence

from trainspec.spec.errors import UsageError, suggestion
from trainspec.spec.requirement import catalogue
from trainspec.watch.explanations import Explanation, by_kind

_INTRODUCTION = """# Findings

These are the kinds of bug that [`trainspec audit` and `trainspec resume`](scripts.md) report. In each example, the
lines marked `-` have the bug and those marked `+` fix it. A note is printed too, but does not fail the run.

`trainspec explain KIND` prints one section, and `trainspec explain --markdown` writes this page."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind", nargs="?", metavar="KIND", help="such as eos, or RESUME-006. Without one, the kinds are listed"
    )
    parser.add_argument("--markdown", action="store_true", help="print the manual's page of all kinds")


def _section(kind: str, explanations: Sequence[Explanation]) -> Iterator[str]:
    yield f"## {kind}"
    for one in explanations:
        yield f"**{one.finds}**"
        yield f"```diff\n{one.example}\n```"
        items = [f"Remedy: {one.remedy}", one.passes and f"Not reported: {one.passes}", one.remarks]
        yield "\n".join(f"- {item}" for item in items if item)


def markdown() -> str:
    kinds = by_kind()
    index = " · ".join(f"[{kind}](#{kind})" for kind in kinds)
    return "\n\n".join([_INTRODUCTION, index, *(part for pair in kinds.items() for part in _section(*pair))])


def main(arguments: argparse.Namespace) -> int:
    kinds, kind = by_kind(), arguments.kind
    if kind is None:
        print(markdown() if arguments.markdown else "\n".join(kinds))
    elif kind in kinds:
        print("\n\n".join(_section(kind, kinds[kind])))
    elif kind in catalogue():
        entry = catalogue()[kind]
        print(f"{entry.id}: {entry.statement}\nLevel: {entry.level}\nSource: {entry.source}\nTest: {entry.path}")
    else:
        raise UsageError(f"There is no kind of finding called {kind!r}. {suggestion(kind, kinds)}")
    return 0
