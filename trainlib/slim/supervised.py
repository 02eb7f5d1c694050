"""The loop as `slim.learning.train` sets it up: summaries go by the clock, and the step may be the caller's own."""

from __future__ import annotations

import contextlib
import math
import os
import time
import warnings
from typing import Any, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Fetches
from trainlib.core.endings import END_OF_INPUT
from trainlib.core.logdir import files
from trainlib.core.logdir.events import EventLog
from trainlib.graph.loop import Loop
from trainlib.graph.sessions import RETRY_SECS
from trainlib.graph.summaries import Summaries

# The key of `train_step_kwargs` for the summaries that are due. `train_step` fills the list with their values.
_DUE = "due_summaries"


def train_step(sess: tf.Session, train_op: Fetches, global_step: tf.Variable, train_step_kwargs: Any) -> Any:
    """Run `train_op` once, and return its value and whether to stop.

    `train_step_kwargs` may hold the tensors `should_stop`, `should_log` and `should_trace`. A trace needs `logdir`,
    and also goes to `summary_writer`.
    """
    given = train_step_kwargs
    if "should_trace" in given and "logdir" not in given:
        raise ValueError("train_step_kwargs has should_trace, but no logdir to write the trace to.")
    metadata = tf.RunMetadata() if "should_trace" in given and sess.run(given["should_trace"]) else None
    options = metadata and tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
    started = time.perf_counter()
    due = given.pop(_DUE) if _DUE in given else []
    loss, due[:] = sess.run([train_op, due], options=options, run_metadata=metadata)
    seconds = time.perf_counter() - started
    step, should_log, should_stop = sess.run([global_step, given.get("should_log", []), given.get("should_stop", [])])
    if metadata:
        files.write_atomically(os.path.join(given["logdir"], f"tf_trace-{step}.json"), _tf.chrome_trace(metadata))
        if given.get("summary_writer"):
            given["summary_writer"].add_run_metadata(metadata, f"run_metadata-{step}")
    if should_log:
        _log(step, loss, seconds)
    return loss, bool(should_stop)


def _log(step: int, loss: Any, seconds: float) -> None:
    shown = f"{loss:.4f}" if isinstance(loss, np.floating) else loss
    tf.logging.info("global step %d: loss = %s (%.3f sec/step)", step, shown, seconds)


class Supervised(Loop):
    """The other keywords are those of `SessionRun`.

    Args:
        own_step: The caller's step function, its last argument, and the session's wrapper. None takes the fast step.
        first_step: The global step to wait for.
    """

    def __init__(
        self,
        train_op: Fetches,
        hooks: list[Any],
        own_step: Any,
        last_step: int | None,
        first_step: int,
        log_every: int,
        writes_events: bool,
        summary_secs: float,
        summary_writer: tf.summary.FileWriter,
        **options: Any,
    ) -> None:
        self._own_step, self._log_every = own_step, log_every
        self._first_step = min(first_step, last_step or math.inf)
        self._writes_events, self._summary_secs, self._summary_writer = writes_events, summary_secs, summary_writer
        stopping = [tf.train.StopAtStepHook(last_step=math.ceil(last_step))] if last_step else []
        super().__init__(train_op, [*hooks, *stopping], None, None, None, **options)

    def _summaries(self) -> Summaries | None:
        self._timed = None
        if not self._writes_events:
            return None
        writer = self._summary_writer
        if self.model_dir:
            log = self._logs[""] = EventLog(self.model_dir, writer)
            writer = log.writer
            if self._summary_secs:
                self._timed = Summaries(log, self.scaffold.summary_op, math.inf, [], (), self._summary_secs)
        if self._own_step:
            self._own_step[1]["summary_writer"] = writer
        return self._timed

    def _resumed(self, checkpoint: str | None) -> Any:
        # Only a resumed run can be a finished one. A new one may have had its count from `init_fn`.
        self._owes_a_step = checkpoint is None and self._connection["is_chief"]
        return super()._resumed(checkpoint)

    def _should_stop(self) -> bool:
        return not self._owes_a_step and super()._should_stop()

    def _begin(self, states: Mapping[str, Any] | None) -> None:
        super()._begin(states)
        while self._stepper.read_step() < self._first_step:
            time.sleep(RETRY_SECS)
        wrapper = self._own_step and self._own_step[2]
        self._shown_session = wrapper(self.session) if wrapper else self.session

    def _step(self) -> Any:
        context, self._owes_a_step = self._stepper.context, False
        if context.stop_requested:
            warnings.warn(
                f"The run starts at global step {context.step}, so number_of_steps ends it after one step. "
                "To count from 0, leave the global step out of what init_fn restores.",
                stacklevel=7,
            )
        if self._own_step:
            return self._callers_step(context)
        started = time.perf_counter()
        loss = self._stepper.step()
        if self._log_every and context.step % self._log_every == 0:
            _log(context.step, loss, time.perf_counter() - started)
        return loss

    def _callers_step(self, context: Any) -> Any:
        function, kwargs, _ = self._own_step
        stepper, summaries = self._stepper, self._timed if self._timed and self._timed.are_due(context.step) else None
        due = kwargs[_DUE] = list(summaries.by_host[None]) if summaries else []
        try:
            loss, should_stop = function(self._shown_session, stepper.train_op, stepper.global_step, kwargs)
        finally:
            kwargs.pop(_DUE, None)
        context.step = stepper.read_step()
        if summaries:
            # Unless the caller's step went through `train_step`, they have to take a batch of their own.
            with contextlib.suppress(*END_OF_INPUT):
                summaries.write(context.step, self.session.run(due) if any(map(tf.is_tensor, due)) else due)
        if should_stop:
            context.request_stop()
        return loss
