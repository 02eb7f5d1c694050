"""The page and the JSON of an audit, a resume or a comparison."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, Sequence

from trainspec.report.page import render
from trainspec.report.plot import plot_svg
from trainspec.watch.compare import Comparison
from trainspec.watch.findings import Curves, Finding, Report
from trainspec.watch.script.compare import ScriptComparison

FORMAT, VERSION = "trainspec-findings", 1


def plots(curves: Curves, labels: Sequence[str] = (), marked_step: int | None = None) -> list[str]:
    drawn = []
    for title, courses in curves.items():
        steps = range(1, 1 + max(map(len, courses), default=0))
        if any(value is not None for course in courses for value in course):
            first, second, *_ = [*courses, []]
            drawn.append(plot_svg(steps, first, second, title=title, marked_step=marked_step, labels=labels or [""]))
    return drawn


def findings_page(command: str, subject: str, report: Report) -> str:
    labels = ("unbroken", "resumed") if command == "resume" else ()
    title = f"{command.capitalize()} of {subject}"
    return render("findings.html", heading=title, report=report, plots=plots(report.curves, labels))


def findings_json(command: str, subject: str, report: Report) -> str:
    parts = {name: list(map(_fields, getattr(report, name))) for name in ("findings", "unchecked", "allowed")}
    return _document(command, subject, report.passed, report.steps, report.notes, **parts)


def comparison_json(subject: str, result: Comparison | ScriptComparison) -> str:
    if isinstance(result, ScriptComparison):
        steps, difference = result.steps, result.difference and dataclasses.asdict(result.difference)
    else:
        steps, found = len(result.actual), result.divergence
        place = {"step": found.step, "tensor": found.variable} if found else {"step": steps + 1, "tensor": ""}
        difference = None if result.equal else {**place, "kind": "", "text": result.verdict}
    return _document("compare", subject, result.equal, steps, result.notes, difference=difference)


def _fields(finding: Finding) -> dict[str, str]:
    return {**finding._asdict(), "where": finding.where, "remedy": finding.remedy}


def _document(command: str, subject: str, passed: bool, steps: int, notes: list[str], **more: Any) -> str:
    head = {"format": FORMAT, "version": VERSION, "command": command, "subject": subject}
    return json.dumps({**head, "passed": passed, "steps": steps, **more, "notes": notes}, indent=1) + "\n"
