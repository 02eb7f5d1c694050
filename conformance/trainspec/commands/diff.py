"""Say what broke, what was fixed and what is no longer checked between two runs.

The exit status is 1 if a case broke or is no longer checked.
"""

from __future__ import annotations

import argparse
import collections
from pathlib import Path

from trainspec.harness.results import Results
from trainspec.report.changes import BROKE, FIXED, NEWLY_CHECKED, STILL_FAILING, UNCHECKED, changes, describe
from trainspec.report.summary import printable
from trainspec.spec.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json", help="from `trainspec run --json`")
    parser.add_argument("new", type=Path, metavar="NEW.json")


def main(arguments: argparse.Namespace) -> int:
    old, new = Results.read(arguments.old), Results.read(arguments.new)
    if not old.checked:
        raise UsageError(f"The run in {arguments.old} checked nothing, so there is nothing to compare with.")
    found = changes(old, new)
    for line in describe(old, new, found):
        print(printable(line))
    counts = collections.Counter(change.kind for change in found)
    is_worse = bool(counts[BROKE] or counts[UNCHECKED])
    kinds = [BROKE, UNCHECKED, FIXED, *(kind for kind in (STILL_FAILING, NEWLY_CHECKED) if counts[kind])]
    print("FAIL" if is_worse else "PASS", *(f"| {kind.lower()}: {counts[kind]}" for kind in kinds))
    return int(is_worse)
