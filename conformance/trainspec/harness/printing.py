"""How the suite's failures are printed: once for each reason, and ending with the command that repeats it."""

from __future__ import annotations

import argparse
import collections
import copy
import os
import re
import shlex
from typing import Iterator, Mapping, Sequence

import pytest

from trainspec.harness.cases import BY_OPTION
from trainspec.harness.exchange import Case
from trainspec.harness.failures import without_prefixes
from trainspec.harness.options import as_words, long_form
from trainspec.harness.results import CaseResult
from trainspec.spec.diagnosis import CAUSE, OR_ELSE
from trainspec.spec.outcomes import ERRORED
from trainspec.spec.requirement import SUITE, case_name, catalogue

_MOST_OUTPUT_LINES = 20
# The attribute of a report that holds its `CaseResult`.
RESULT = "trainspec_result"


def rerun_command(config: pytest.Config, node: str, case: Case) -> str:
    """By the way in that this run took, since a project's pytest settings may be what makes its target importable."""
    options: argparse.Namespace = config.option
    shared = as_words(options, ("device", "deviations", "strict-deviations"))
    target, limit = as_words(options, ("target", "model", "trust-remote-code")), as_words(options, ("time-limit",))
    name = case_name(case.requirement, case.name)
    if config.inipath == SUITE / "pytest.ini":
        words = ["trainspec", "run", *target, *shared, "--", "--case", name, *limit]
    elif case.target == BY_OPTION:
        words = ["pytest", "-p", "trainspec.plugin", *map(long_form, [*target, *shared, f"--case={name}", *limit])]
    else:
        path, separator, test = node.partition("::")
        path = os.path.relpath(config.rootpath / path, config.invocation_params.dir)
        words = ["pytest", path + separator + test, *map(long_form, [*shared, *limit])]
    return " ".join(map(shlex.quote, words))


def failure_text(result: CaseResult, frames: str, report: pytest.TestReport) -> str:
    entry = catalogue()[result.requirement]
    output = without_prefixes(report.capstdout + report.capstderr).splitlines()[-_MOST_OUTPUT_LINES:]
    lines = [result.message, frames, f"{entry.id}: {entry.statement} ({entry.source})"]
    if output:
        lines += ["Its last output:", *(f"    {line}" for line in output)]
    return "\n".join([*filter(None, lines), f"Rerun: {result.rerun}"])


def one_for_each_reason(reports: list[pytest.TestReport]) -> Iterator[pytest.TestReport]:
    """Of the cases that fail for one reason, the first, which names the rest. Other tests stay as they are."""
    alike: dict[object, list[pytest.TestReport]] = {}
    areas = collections.Counter(_area_of(getattr(report, RESULT)) for report in reports if hasattr(report, RESULT))
    for report in sorted(reports, key=lambda report: _place(report, areas)):
        result = getattr(report, RESULT, None)
        reasons: Sequence[object] = _reasons_of(result) if result else [id(report)]
        # Of two possible causes, it is the one that another case has named alone.
        alike.setdefault(next((each for each in reasons if each in alike), reasons[0]), []).append(report)
    for first, *others in alike.values():
        if hasattr(first, RESULT):
            first = copy.copy(first)
            first.sections = []
            vars(first).pop("node", None)  # Or a line on xdist's worker would come first.
        if others:
            ids = ", ".join(sorted({getattr(report, RESULT).requirement for report in others}))
            text, separator, rerun = str(first.longrepr).rpartition("\nRerun: ")
            first.longrepr = (
                f"{text}\nCases that fail for the same reason: {len(others)} more, of {ids}{separator}{rerun}"
            )
        yield first


def leave_only_names(stats: Mapping[str, list[pytest.TestReport]]) -> None:
    """For pytest's short summary, which would print each message again. These are copies, by `one_for_each_reason`."""
    for report in [*stats.get("failed", ()), *stats.get("error", ())]:
        if hasattr(report, RESULT):
            report.longrepr = None


def _area_of(result: CaseResult) -> str:
    return catalogue()[result.requirement].area


def _place(report: pytest.TestReport, areas: Mapping[str, int]) -> tuple[bool, bool, int, bool, int, int, str]:
    """Other tests first, then failures with one named cause.

    Of those, the simplest case stands for the rest, from the area with the most failures: the bug is most likely there.
    """
    result = getattr(report, RESULT, None)
    if result is None:
        return False, False, 0, False, 0, 0, ""
    name = case_name(result.requirement, result.case)
    combines = result.requirement.startswith("COMBINE")
    within = -areas[_area_of(result)], result.case.count("-"), name
    return (True, CAUSE not in result.message, len(_reasons_of(result)), combines, *within)


def _reasons_of(result: CaseResult) -> list[str]:
    """Equal for failures with one cause: a named one, an undeclared dialect, an error but for its numbers."""
    named = re.search(f"(?:{CAUSE}|would match with the dialect )(.*)\\.", result.message)
    if named:
        return named[1].split(OR_ELSE)
    return [re.sub(r"\d+", "", result.message) if result.outcome == ERRORED else result.message]
