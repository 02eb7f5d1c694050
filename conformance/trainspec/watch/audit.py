"""Takes a few steps with the user's model, and says what is wrong with its training."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Iterable

from trainspec.spec.errors import UsageError
from trainspec.watch import checks
from trainspec.watch.findings import UNCHECKED, Finding, Report, check_patterns, listed
from trainspec.watch.history import History, observe
from trainspec.watch.observer import Model
from trainspec.watch.observers import Build, model_of
from trainspec.watch.resume import check_resume
from trainspec.watch.script.registry import judge, load_checks
from trainspec.watch.script.run import Run

AUDIT_STEPS = 6


def examine(build: Build, *, allow: Iterable[str] = (), steps: int = AUDIT_STEPS) -> Report:
    patterns = [allow] if isinstance(allow, str) else list(allow)
    load_checks()
    check_patterns(patterns)
    if steps < 2:
        raise UsageError(f"An audit needs at least 2 steps, not {steps}.")
    model = model_of(build)
    with tempfile.TemporaryDirectory(prefix="trainspec-") as folder:
        history = observe(model, steps, Path(folder))
        of_losses, notes = judge(Run(model.losses()))
        findings = [*history.non_finite, *checks.idle_updates(model), *of_losses]
        report = Report(len(history.trace), findings, notes=notes)
        if history.non_finite:
            problem = "ended at the first value that is not finite, with checks left undone."
            report.unchecked.append(Finding(UNCHECKED, "The audit", problem))
        else:
            report.findings += [finding for check in checks.CHECKS for finding in check(model, history)]
            report.notes += _open_questions(model, history, report, steps)
            check_resume(model, history, report)
    report.allow(patterns)
    return report


def _open_questions(model: Model, history: History, report: Report, steps: int) -> list[str]:
    notes = []
    if report.steps < steps:
        notes.append(f"The input ended after {report.steps} steps.")
    if model.step_counter is None:
        notes.append("The graph has no global step.")
    named = {finding.subject for finding in report.findings}
    still = [name for name, v in model.variables.items() if v.trainable and history.is_still(name)]
    still = [name for name in still if name not in named]
    if still:
        notes.append(
            f"The optimizer reaches {listed(still)}, but made no change yet. "
            "That is expected during a warm-up, for a bias whose gradient cancels, and for rows not yet looked up."
        )
    return notes
