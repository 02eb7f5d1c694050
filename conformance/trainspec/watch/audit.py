"""Watches a run's first updates, and holds its events against the rules."""

from __future__ import annotations

from typing import Sequence

from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.snapshots import curves_of, trace_of
from trainspec.watch.events import Unchecked
from trainspec.watch.findings import FOUND, NOT_APPLICABLE, UNCHECKED, UNCHECKED_REMEDY, Finding, Report
from trainspec.watch.rules.registry import check_patterns, judge, rules_for
from trainspec.watch.rules.tokens import trained_text
from trainspec.watch.runners.choice import runner_for
from trainspec.watch.runners.job import Job


def audit(job: Job, allow: Sequence[str] = (), steps: int | None = None) -> Report:
    check_patterns(allow)
    if steps is not None and steps < 2:
        raise UsageError(f"An audit needs at least 2 steps, not {steps}.")
    if steps is not None and job.wait is None:
        job = job._replace(whole_epochs=True, wait=0.0)
    with runner_for(job) as runner:
        run = runner.watch(steps or runner.audited_steps)
    report = judge(run, rules_for(run))
    for sibling in run.siblings:
        _add(report, judge(sibling, rules_for(run)))
    gaps = run.anywhere(Unchecked)
    report.unchecked = [Finding(UNCHECKED, one.subject, one.problem, one.where, UNCHECKED_REMEDY) for one in gaps]
    if run.gradients and not run.updates and (report.unchecked or not report.findings):
        causes = [*(f"{gap.subject} {gap.problem}" for gap in report.unchecked), *run.remarks]
        raise UsageError(" ".join([f"{job.target} took gradients, but made no update.", *causes]))
    if not run.has_ended and run.updates and not run.validations():
        advice = "If one comes later, raise --wait or --steps."
        if not job.is_contained:
            advice = "With --publish or --writable, no more are taken to reach one. Raise --steps."
        report.notes.append(f"No validation was recognised in {run.steps} steps. {advice}")
    report.notes += run.remarks
    report.trained_text = list(trained_text(run))
    report.curves = curves_of(trace_of(run.first_steps()))
    report.allow(allow)
    return report


def _add(report: Report, other: Report) -> None:
    """Take in what the same rules said of another process."""
    report.findings += [one for one in other.findings if one not in report.findings]
    for place, (ours, theirs) in enumerate(zip(report.checks, other.checks)):
        if ours.outcome == NOT_APPLICABLE or theirs.outcome == FOUND:
            report.checks[place] = theirs
