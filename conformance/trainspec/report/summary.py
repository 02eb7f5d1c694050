"""Targets against levels."""

from __future__ import annotations

import re
from typing import Sequence

from trainspec.harness.results import Results
from trainspec.spec.requirement import LEVELS

HEADINGS = (
    "Target",
    "Versions",
    "Device",
    "Verdict",
    *(level.capitalize() for level in LEVELS),
    "Requirements checked",
)


def versions_of(run: Results) -> list[str]:
    """As "name version", without NumPy, which never tells two runs apart."""
    return [f"{name} {version}" for name, version in run.versions.items() if name != "numpy"]


def summary_row(run: Results) -> list[str]:
    counts = [run.counts_text(level) or "none" for level in LEVELS]
    verdict = "PASS" if run.ok else "FAIL"
    if run.quick:
        verdict += " (quick)"
    if run.search:
        verdict += " (search)"
    return [run.target, ", ".join(versions_of(run)), run.device, verdict, *counts, run.coverage]


def markdown_table(runs: Sequence[Results]) -> str:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *([_plain(cell) for cell in summary_row(run)] for run in runs)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def printable(text: str) -> str:
    """A file's text, without the characters that would steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _plain(text: str) -> str:
    return re.sub(r"[\\|<>\[\]*`&]", r"\\\g<0>", printable(text))
