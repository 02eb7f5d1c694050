"""The train loop."""

from __future__ import annotations

import functools
import time
import warnings
from typing import Any, Callable, Iterable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Fetches, Path, check_count, check_non_negative, graph_mode_only
from trainlib.core.endings import END_OF_INPUT
from trainlib.core.handlers import HistoryHandler, MetricLog, check_metric_names
from trainlib.core.logdir.events import EventLog
from trainlib.core.messages import CONSOLE, NETWORK_OUTPUT, VALID, IterationMessage
from trainlib.core.outline import Handler, as_handlers, as_metrics, logger
from trainlib.core.scores import EXAMPLES
from trainlib.graph.runner import Runner
from trainlib.graph.session_run import SessionRun
from trainlib.graph.sessions import PREEMPTED, RETRY_SECS
from trainlib.graph.stepper import Stepper
from trainlib.graph.structure import ancestors, leaves, tensors_in
from trainlib.graph.summaries import Summaries


@graph_mode_only
def train(
    train_op: Fetches,
    logdir: Path,
    master: str = "",
    is_chief: bool = True,
    scaffold: tf.train.Scaffold | None = None,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
    chief_only_hooks: Iterable[tf.train.SessionRunHook] | None = None,
    save_checkpoint_secs: float | None = 600,
    save_summaries_steps: int | None = 100,
    config: tf.ConfigProto | None = None,
    max_wait_secs: float = 7200,
    run_metadata: tf.RunMetadata | None = None,
    *,
    handlers: Iterable[Handler] = (),
    validation: Mapping[str, Any] | Callable[[tf.Session], Mapping[str, Any]] | None = None,
    validation_every_n: int = 100,
    validation_max_iter: int = 1,
) -> Any:
    """Run `train_op` until a hook stops the loop or the input ends. Return its last value, or None if it never ran.

    A logdir that holds checkpoints is resumed. SIGTERM and Ctrl-C take effect once the current step is saved.

    Example:
        loss = train(train_op, "run", hooks=[tf.compat.v1.train.StopAtStepHook(last_step=1000)])

    Args:
        train_op: What to run at every step.
        logdir: Where checkpoints and summaries go. "" writes nothing; None is for when both are turned off.
        master: The TensorFlow server to run on.
        is_chief: Whether this worker initialises the model and writes to `logdir`.
        scaffold: A `tf.compat.v1.train.Scaffold`, for a custom initialiser, saver or summary op.
        hooks: `SessionRunHook`s.
        chief_only_hooks: More hooks, run on the chief alone.
        save_checkpoint_secs: The time between checkpoints. None saves none.
        save_summaries_steps: The steps between summaries. None writes none.
        config: The session's `ConfigProto`.
        max_wait_secs: How long to wait for the chief, a preempted server or a synchronous update.
        run_metadata: A `RunMetadata` to fill in at each step.
        handlers: `Handler`s, such as `EarlyStopping`. They and validation run on the chief alone.
        validation: Metrics by name: a dict of tensors, or a function from the session to a dict of numbers.
        validation_every_n: Validate after every multiple of this many steps.
        validation_max_iter: How many times a round computes the metrics. Handlers get their means.
    """
    intervals = {"save_summaries_steps": save_summaries_steps, "save_checkpoint_secs": save_checkpoint_secs}
    for name, interval in intervals.items():
        check_non_negative(name, interval or 0)
        if logdir is None and is_chief and interval:
            raise ValueError(f"logdir cannot be None while {name} is set. Give a logdir, or pass {name}=None.")
    all_hooks = list(hooks or [])
    if is_chief:
        all_hooks = [*(chief_only_hooks or []), *all_hooks]
    for hook in all_hooks:
        if isinstance(hook, type) or not hasattr(hook, "before_run"):
            hint = " It goes in `handlers`." if isinstance(hook, Handler) else ""
            raise TypeError(f"Hooks must be instances of tf.compat.v1.train.SessionRunHook, not {hook!r}.{hint}")
    handlers = as_handlers(handlers)
    if validation is not None:
        check_count("validation_every_n", validation_every_n, minimum=1)
        check_count("validation_max_iter", validation_max_iter, minimum=1)
        if not (isinstance(validation, Mapping) or callable(validation)):
            raise TypeError(f"validation must be a dict of tensors or a function of the session, not {validation!r}.")
        if isinstance(validation, Mapping):
            check_metric_names(handlers, validation)
    elif any(isinstance(handler, HistoryHandler) for handler in handlers):
        raise ValueError('EarlyStopping and BestCheckpoint need scores. Pass metrics, as in validation={"loss": loss}.')
    if not is_chief:
        logdir, handlers, validation = None, [], None
    return Loop(
        train_op,
        all_hooks,
        run_metadata,
        validation,
        save_summaries_steps,
        scaffold=scaffold,
        connection={"master": master, "is_chief": is_chief, "config": config, "max_wait_secs": max_wait_secs},
        model_dir=logdir,
        handlers=handlers,
        validation_every_n=0 if validation is None else validation_every_n,
        validation_max_iter=validation_max_iter,
        save_secs=save_checkpoint_secs or None,
    ).run()


class Loop(SessionRun):
    """Plugs in a step that runs a train op among its hooks."""

    def __init__(
        self,
        train_op: Fetches,
        hooks: list[Any],
        run_metadata: tf.RunMetadata,
        validation: Any,
        summary_steps: Any,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._hooks, self._validation, self._summary_steps = hooks, validation, summary_steps
        self._saver_hooks = [hook for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook)]
        self._saved_by_others = bool(self._saver_hooks)
        self._value = None
        self._lost_server_at: float | None = None
        for hook in hooks:
            hook.begin()
        self._stepper = stepper = Stepper(train_op, hooks, run_metadata)
        self._connection["closing_ops"] = stepper.closing_ops
        writes = self.model_dir and (self._saves or summary_steps)
        if stepper.global_step is None and (writes or self.handlers or validation is not None):
            raise RuntimeError(
                "Checkpoints, summaries and validations are numbered by the global step, and the graph has none. "
                "Call tf.compat.v1.train.get_or_create_global_step()."
            )
        if validation is not None:
            self.handlers.insert(0, MetricLog())
        if isinstance(validation, Mapping):
            self._refuse_training(dict(validation), stepper.train_ops, VALID)
            shared = ancestors(tensors_in(dict(validation))) & ancestors(tensors_in(stepper.train_ops))
            if any(op.type.startswith(("IteratorGetNext", "QueueDequeue")) for op in shared):
                warnings.warn("Validation reads the training input, and uses up its batches.", stacklevel=4)

    def run(self) -> Any:
        while True:  # A new session whenever a server is preempted.
            try:
                self._train()
                return self._value
            except PREEMPTED as error:
                self._lost_server_at = self._lost_server_at or time.monotonic()
                if time.monotonic() - self._lost_server_at > self._connection["max_wait_secs"]:
                    raise
                logger.warning("Lost a server, and starting a new session: %s", error.message)
                time.sleep(RETRY_SECS)

    def _begin(self, states: Mapping[str, Any] | None) -> None:
        for replica in self._stepper.replicas:
            replica.check_servers(self.session, self._connection["is_chief"])
        for hook in self._hooks:
            if hook in self._saver_hooks:  # It saves at once.
                self._restorer.resume_input(self.session)
            hook.after_create_session(self.session, self._threads)
        stepper = self._stepper
        stepper.start(Runner(self.session, max_wait_secs=self._connection["max_wait_secs"]), self._summaries())
        self.iteration, self.final_iter = stepper.context.step, stepper.context.last_step
        super()._begin(states)

    def _summaries(self) -> Summaries | None:
        if not (self.model_dir and self._summary_steps):
            return None
        log = self._logs[""] = EventLog(self.model_dir)
        stepper = self._stepper
        return Summaries(log, self.scaffold.summary_op, self._summary_steps, stepper.train_op, stepper.trainers)

    def _step(self) -> Any:
        return self._stepper.step()

    def _take(self, message: IterationMessage) -> bool:
        try:
            if message.is_validation:
                message.current_iter_output = self._validation_output()
                return True
            self._value = self._step()
        except END_OF_INPUT:
            return False
        self._lost_server_at, self.iteration = None, self._stepper.context.step
        if self.handlers:
            if message.current_iter != self.iteration:
                message.current_iter = self.iteration
            values = leaves([self._value, self._stepper.context.losses])
            losses = [float(value) for value in values if isinstance(value, np.floating)]
            shown = {"loss": losses if len(losses) > 1 else losses[0]} if losses else {}
            message.current_iter_output = {CONSOLE: shown, NETWORK_OUTPUT: self._value}
        return True

    def _validation_output(self) -> dict[str, Any]:
        validation = self._validation
        given = self.session.run(dict(validation)) if isinstance(validation, Mapping) else validation(self.session)
        shown = as_metrics(given)
        return {EXAMPLES: shown.pop(EXAMPLES, None), CONSOLE: shown}

    def _should_stop(self) -> bool:
        return self._stepper.context.stop_requested or super()._should_stop()

    def _save(self) -> None:
        if self._saving:
            self.iteration = self._stepper.read_step()  # A hook or another worker may have moved it.
        super()._save()

    def _last_calls(self) -> list[Callable[[], None]]:
        return [self._stepper.finish, *(functools.partial(hook.end, self.session) for hook in self._hooks)]
