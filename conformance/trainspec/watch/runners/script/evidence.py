"""Says what is missing from a run's evidence. A run with a gap does not pass."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Crashed, Remark, Unchecked
from trainspec.watch.findings import counted
from trainspec.watch.run import Run, batches_of, grouped
from trainspec.watch.runners.script.reader import Reader

_DATA_CHECKS = "`same-batch`, `overlap`, `scaling` and `mixing`"


def of_processes(reader: Reader) -> Iterator[Unchecked | Remark]:
    trainers = reader.trainers()
    for process in trainers:
        # One that only took gradients beside the training, as to measure something, has nothing more to emit.
        if not process.finished and (process.updates or process is trainers[0]):
            problem = f"was killed, replaced or left waiting after {counted(process.updates, 'update')}"
            yield Unchecked("A process that trained", f"{problem}, before the watch could finish.")
    world = trainers[0].started.world
    missing = world - len({process.started.rank for process in trainers})
    if missing > 0:
        yield Unchecked("The watch", f"saw no training on {missing} of {world} ranks.")
    for event in (*reader.others(), *(event for process in trainers for event in process.events)):
        if isinstance(event, Crashed) and reader.has_stopped():
            yield Remark(f"{event.subject} crashed, and the training went on: {event.cause}.")
        elif isinstance(event, Crashed):
            yield Unchecked(event.subject, f"crashed, which may have cut the training short: {event.cause}.")


def of_batches(run: Run) -> Iterator[Unchecked | Remark]:
    for model, calls in grouped(run.trained, lambda one: one.model).items():
        unread = [one for one in calls if one.unread]
        if unread and not batches_of(calls):
            problem = f"is given {unread[0].unread}, so {_DATA_CHECKS} could not be checked."
            yield Unchecked(model, problem, unread[0].where)
    if run.updates and not any(one.batch or one.unread for one in run.trained or run.forwards.values()):
        yield Remark(f"No model was called with a batch, so {_DATA_CHECKS} do not apply.")
