"""Says what is missing from a run's evidence. A run with a gap does not pass."""

from __future__ import annotations

from typing import Iterator, Sequence

from trainspec.watch.findings import counted
from trainspec.watch.inside.events import Crashed, Remark, Unchecked
from trainspec.watch.script.inbox import Inbox
from trainspec.watch.script.run import Run, grouped

_DATA_CHECKS = "`same-batch`, `overlap`, `scaling` and `mixing`"


def of_processes(inbox: Inbox) -> Iterator[Unchecked | Remark]:
    trainers, has_stopped = inbox.trainers(), inbox.has_stopped()
    for process in trainers:
        # One that only took gradients beside the training, as to measure something, has nothing more to tell.
        if not process.finished and (process.updates or process is trainers[0]):
            problem = f"was killed, replaced or left waiting after {counted(process.updates, 'update')}"
            yield Unchecked("A process that trained", f"{problem}, before the watch could finish.")
    ranks = [process.began for process in trainers if process.began]
    missing = ranks[0].world - len({began.rank for began in ranks}) if ranks else 0
    if missing > 0:
        yield Unchecked("The watch", f"saw no training on {missing} of {ranks[0].world} ranks.")
    told: Sequence[object] = [*inbox.others(), *(event for process in trainers for event in process.events)]
    for crash in (event for event in told if isinstance(event, Crashed)):
        if has_stopped:
            yield Remark(f"{crash.subject} crashed, and the training went on: {crash.cause}.")
        else:
            yield Unchecked(crash.subject, f"crashed, which may have cut the training short: {crash.cause}.")


def of_batches(run: Run) -> Iterator[Unchecked | Remark]:
    for model, passes in grouped(run.trained, "model").items():
        unread = [one for one in passes if one.unread]
        if unread and not any(one.rows for one in passes):
            problem = f"is given {unread[0].unread}, so {_DATA_CHECKS} could not be checked."
            yield Unchecked(model, problem, unread[0].where)
    if run.updates and not any(one.rows or one.unread for one in run.trained or run.passes.values()):
        yield Remark(f"No model was called with a batch, so {_DATA_CHECKS} do not apply.")
