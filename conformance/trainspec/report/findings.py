"""The page and the JSON of an audit, a resume or a comparison."""

from __future__ import annotations

import json
from typing import Sequence

from trainspec.report.page import render
from trainspec.report.plot import plot_svg
from trainspec.watch.compare import Comparison
from trainspec.watch.explanations import by_kind
from trainspec.watch.findings import Curves, Report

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
    labels = ("uninterrupted", "resumed") if command == "resume" else ()
    title = f"{command.capitalize()} of {subject}"
    kinds = {one.kind for one in [*report.findings, *report.unchecked, *report.allowed]}
    explained = {kind: own for kind, own in by_kind().items() if kind in kinds}
    drawn = plots(report.curves, labels)
    return render("findings.html", heading=title, report=report, plots=drawn, explained=explained)


def findings_json(command: str, subject: str, report: Report) -> str:
    parts = {name: [one._asdict() for one in getattr(report, name)] for name in ("findings", "unchecked", "allowed")}
    parts["checks"] = [one._asdict() for one in report.checks]
    parts["trained_text"] = [
        {**one._asdict(), "shown": [[span._asdict() for span in spans] for spans in one.shown]}
        for one in report.trained_text
    ]
    return _document(command, subject, report.passed, report.steps, report.notes, **parts)


def comparison_page(result: Comparison) -> str:
    drawn = plots(result.curves, ("expected", "actual"), result.difference.step if result.difference else None)
    return render("comparison.html", lines=[result.verdict, *result.notes], plots=drawn)


def comparison_json(subject: str, result: Comparison) -> str:
    found = result.difference
    difference = found and {"step": found.step, "kind": found.kind, "tensor": found.tensor, "text": found.text}
    return _document("compare", subject, result.equal, result.steps, result.notes, difference=difference)


def _document(command: str, subject: str, passed: bool, steps: int, notes: list[str], **more: object) -> str:
    head = {"format": FORMAT, "version": VERSION, "command": command, "subject": subject}
    return json.dumps({**head, "passed": passed, "steps": steps, **more, "notes": notes}, indent=1) + "\n"
