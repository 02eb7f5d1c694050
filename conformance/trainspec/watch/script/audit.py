"""Watches a script's first updates, and says what is wrong with its training."""

from __future__ import annotations

from typing import Sequence

from trainspec.spec.errors import UsageError
from trainspec.watch.findings import REMEDIES, UNCHECKED, Located, Report, check_patterns
from trainspec.watch.inside.events import Remark, Unchecked
from trainspec.watch.script import evidence
from trainspec.watch.script.launch import SCRIPT_STEPS, Script, watch
from trainspec.watch.script.registry import judge, load_checks
from trainspec.watch.script.validation import validations


def examine_script(script: Script, allow: Sequence[str] = (), steps: int = SCRIPT_STEPS) -> Report:
    load_checks()
    check_patterns(allow)
    if steps < 2:
        raise UsageError(f"An audit needs at least 2 steps, not {steps}.")
    script.check()
    run = watch(script, steps, auditing=True)
    findings, notes = judge(run)
    for sibling in run.siblings:
        findings += [finding for finding in judge(sibling)[0] if finding not in findings]
    told = [*run.anywhere(Unchecked), *(one for each in (run, *run.siblings) for one in evidence.of_batches(each))]
    gaps = [gap for gap in dict.fromkeys(told) if isinstance(gap, Unchecked)]
    notes += [remark.text for remark in dict.fromkeys(told) if isinstance(remark, Remark)]
    if not run.updates and (gaps or not findings):
        causes = [*(f"{gap.subject} {gap.problem}" for gap in gaps), *run.remarks]
        raise UsageError(" ".join([f"{script.path} took gradients, but made no update.", *causes]))
    if not run.has_ended and run.updates and not validations(run):
        notes.append(
            f"No validation was recognised in {run.steps} steps. If one comes later, raise --steps or use less data."
        )
    report = Report(run.steps, findings, notes=[*notes, *run.remarks], curves=run.curves())
    report.unchecked = [Located.of(UNCHECKED, *gap, REMEDIES[UNCHECKED]) for gap in gaps]
    report.allow(allow)
    return report
