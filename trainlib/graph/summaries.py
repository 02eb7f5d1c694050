"""The loop's summaries, fetched so that they change nothing."""

from __future__ import annotations

import time
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Fetches
from trainlib.core.logdir.events import EventLog
from trainlib.graph.hooks import RunTrainOpsHook
from trainlib.graph.structure import ancestors, leaves, tensors_in

# Stateful, but running them again changes nothing.
_READS = {"VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather", "DeepCopy", "CheckNumerics", "VariableShape"}


class Summaries:
    """The scaffold's summaries and the speed, for the first step and every `interval` steps or `seconds` from there.

    Attributes:
        by_host: What to fetch, by the `RunTrainOpsHook` whose run fetches it, or None for the loop's own.
    """

    def __init__(
        self,
        log: EventLog,
        summary_op: Fetches,
        interval: float,
        train_op: Fetches,
        trainers: Sequence[RunTrainOpsHook],
        seconds: float = 0,
    ) -> None:
        self._log, self._interval, self._seconds = log, interval, seconds
        self.by_host = _assign_hosts(summary_op, train_op, trainers)
        self._last: tuple[int, float] | None = None

    def are_due(self, finished_steps: int) -> bool:
        if self._last is None or finished_steps + 1 >= self._last[0] + self._interval:
            return True
        return bool(self._seconds) and time.perf_counter() >= self._last[1] + self._seconds

    def write(self, step: int, summaries: Sequence[Any]) -> None:
        now = time.perf_counter()
        if self._last is None:
            self._log.mark_start(step)
        else:
            self._log.add_scalars({"global_step/sec": (step - self._last[0]) / (now - self._last[1])}, step)
        for summary in summaries:
            self._log.add_summary(summary, step)
        self._last = (step, now)


def _changes_state(op: tf.Operation) -> bool:
    # An assignment to a ref variable is not marked as stateful.
    return op.type not in _READS and (op.op_def.is_stateful or op.type.startswith(("Assign", "Scatter", "Apply")))


def _assign_hosts(
    summary_op: Fetches, train_op: Fetches, trainers: Sequence[RunTrainOpsHook]
) -> dict[Any, list[tf.Tensor]]:
    """Choose, for each summary, the run to fetch it in: a `RunTrainOpsHook`'s, or the loop's own (None).

    A summary that reads a batch or a random sample must be fetched in a run that reads the same one.
    Fetched apart, it would use up what training was to get.
    """
    summaries = [] if summary_op is None else leaves(summary_op)
    hosts: dict[Any, list[Any]] = {None: tensors_in(train_op)}
    hosts.update({hook: hook.fetches for hook in trainers if hook.fetches})
    if len(hosts) == 1:
        return {None: summaries}
    sources = {host: {op for op in ancestors(fetches) if _changes_state(op)} for host, fetches in hosts.items()}
    trained_on = set().union(*sources.values())
    by_host: dict[Any, list[tf.Tensor]] = {}
    for merged in summaries:
        for summary in merged.op.inputs if merged.op.type == "MergeSummary" else [merged]:
            needs = ancestors([summary]) & trained_on
            host = min(sources, key=lambda host: len(needs - sources[host]))
            by_host.setdefault(host, []).append(summary)
    return by_host
