"""The outline of every run: open, resume, step, validate, save, stop. And the handlers that follow it."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import logging
import math
import os
import time
import warnings
from typing import Any, Callable, ContextManager, Iterable, Mapping

from trainlib.core.arguments import Path, as_path, check_count, check_counts
from trainlib.core.endings import END_OF_INPUT, OtherInputEnded
from trainlib.core.logdir import notes
from trainlib.core.logdir.checkpoints import Saving
from trainlib.core.logdir.events import EventLog
from trainlib.core.messages import TRAIN, VALID, IterationMessage, new_message
from trainlib.core.scores import MeanScores
from trainlib.core.signals import deferred_signals
from trainlib.core.spelling import check_method_names, overrides

logger = logging.getLogger("trainlib")


class Handler:
    """Callbacks for `fit`, `train`, `gan_train` and the driver. Override those that you need.

    Example:
        class PrintMetrics(Handler):
            def after_validation(self, message, scores):
                print(message.current_iter, scores["loss"])
    """

    def begin(self, driver: Any) -> None:
        """The run is ready, and `driver.iteration` is where it resumes."""

    def after_iteration(self, message: IterationMessage) -> None:
        """A training or validation iteration has run. `message.output_for(CONSOLE)` has its loss."""

    def after_epoch(self, message: IterationMessage) -> None:
        """`fit` has been through its dataset once more. A validation that is due comes after this."""

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        """A round of validation has ended with `message`. `scores` has the mean of each metric."""

    def end(self, driver: Any) -> None:
        """Training has ended and been saved. The model is still there."""

    def state_to_save(self) -> Any:
        """What to save with a checkpoint: anything that JSON can hold, or None."""

    def restore_state(self, state: Any) -> None:
        """Called before `begin`, with what was saved with the checkpoint that the run resumes from."""


class Run(abc.ABC):
    """A subclass plugs in the model: how it is opened, resumed and saved, and how it takes one iteration.

    Attributes:
        iteration: The last training iteration that has run.
        final_iter: The one at which the run is to end, if that is known.
    """

    # Whether something else, such as a hook or the chief, saves when the run ends.
    _saved_by_others = False
    # Which of `_counts` the two intervals go by.
    _validation_unit = _save_unit = "step"

    def __init__(
        self,
        model_dir: Path,
        handlers: Iterable[Handler] = (),
        validation_every_n: int = 0,
        validation_max_iter: int = 0,
        save_every_n: int = 0,
        save_secs: float | None = math.inf,
    ) -> None:
        """An interval of 0 means never. With `save_secs` None, the run resumes but does not save."""
        check_counts(validation_every_n=validation_every_n, validation_max_iter=validation_max_iter)
        check_count("save_every_n", save_every_n)
        self.model_dir, self.handlers = as_path(model_dir), as_handlers(handlers)
        self.iteration = self._resumed_at = 0
        self.final_iter: int | None = None
        self._validation_every_n, self._validation_max_iter = validation_every_n, validation_max_iter
        self._save_every_n, self._save_secs = save_every_n, save_secs or math.inf
        self._saves = save_secs is not None
        self._saving: Saving | None = None
        self._stop_requested = self._unsaved = False
        self._logs: dict[str, EventLog] = {}

    def request_stop(self) -> None:
        """End the current loop before its next training or inference iteration."""
        self._stop_requested = True

    def event_log(self, folder: str) -> EventLog | None:
        """The writer for a folder of `model_dir`; None without one."""
        if self.model_dir and folder not in self._logs:
            self._logs[folder] = EventLog(os.path.join(self.model_dir, folder))
            self._logs[folder].mark_start(self._resumed_at + 1)
        return self._logs.get(folder)

    def write_scalars(self, folder: str, scalars: Mapping[str, float], step: int) -> None:
        log = self.event_log(folder)
        if log:
            log.add_scalars(scalars, step)

    @abc.abstractmethod
    def saving_in(self, folder: str, keep: int | None) -> Saving:
        """What saves the model in a folder. `keep` replaces the run's own limit on checkpoints."""

    @abc.abstractmethod
    def _opened(self) -> ContextManager[None]:
        """Finish building the model."""

    @abc.abstractmethod
    def _resumed(self, checkpoint: str | None) -> ContextManager[None]:
        """Restore or initialise the model, and set `iteration`."""

    @abc.abstractmethod
    def _take(self, message: IterationMessage) -> bool:
        """Run one iteration, fill in its output, and move `iteration` on. Return False if its input has ended."""

    def _should_stop(self) -> bool:
        return self._stop_requested

    def _is_over(self, signals: list[int]) -> bool:
        return bool(signals) or self._should_stop()

    def _counts(self) -> dict[str, int]:
        return {"step": self.iteration}

    def _last_calls(self) -> list[Callable[[], None]]:
        """Made as a run ends, also after a signal or the end of any input."""
        return []

    def _train(self) -> None:
        # The outermost scope, so that a signal is delivered once the model and the logdir have been given up.
        with contextlib.ExitStack() as signal_scope, contextlib.ExitStack() as scope:
            scope.enter_context(self._opened())
            saving = self.saving_in(self.model_dir, None) if self.model_dir else None
            self._saving = saving if self._saves else None
            writer = saving if saving and (self._saves or saving.has_other_writers) else None
            if saving and (writer or any(getattr(handler, "_writes_files", False) for handler in self.handlers)):
                scope.enter_context(saving.checkpoints.locked())
            # Before any file is written, so that a logdir that cannot be resumed stays as it is.
            checkpoint = saving.checkpoints.newest() if saving else None
            states = saving.checkpoints.states_with(checkpoint) if saving and checkpoint else None
            self._stop_requested = self._unsaved = False
            scope.enter_context(self._resumed(checkpoint))
            signals = signal_scope.enter_context(deferred_signals(bool(writer) or self._saved_by_others))
            if writer:
                writer.take_over()
            self._begin(states)
            if self._saving:
                self._saving.prepare()
            self._save()
            cut_short = None
            try:
                self._take_steps(signals)
            except OtherInputEnded as error:
                cut_short = error
            except END_OF_INPUT as error:
                cut_short = OtherInputEnded("a handler", error, has_limit=self.final_iter is not None)
            self._save()
            ends = self._last_calls()
            if not signals:
                ends = [*(functools.partial(handler.end, self) for handler in self.handlers), *ends]
            # Even if it was cut short, since a hook may be what saves. What ran out may then do so again.
            ignored = END_OF_INPUT if cut_short else ()
            for end in ends:
                with contextlib.suppress(*ignored):
                    end()
            if cut_short:
                cut_short.report()

    def _begin(self, states: Mapping[str, Any] | None) -> None:
        self._resumed_at = self.iteration
        if states is not None:
            self._restore_handlers(states)
        for handler in self.handlers:
            if "epoch" not in self._counts() and overrides(handler, Handler, "after_epoch"):
                warnings.warn(f"{type(handler).__name__}.after_epoch is called by fit alone.", stacklevel=2)
            handler.begin(self)

    def _restore_handlers(self, states: Mapping[str, Any]) -> None:
        for name, handler in self._stateful_handlers().items():
            if name in states:
                handler.restore_state(states[name])
            elif handler.state_to_save() is not None:
                warnings.warn(f"The checkpoint holds no state for the handler {name}. It starts afresh.", stacklevel=2)

    def _take_steps(self, signals: list[int]) -> None:
        save_at = time.monotonic() + self._save_secs
        while not self._is_over(signals):
            before, message = self._counts(), new_message(self.iteration + 1, TRAIN)
            if not self._take(message):
                return
            self._unsaved = True  # Only now: half a step must not replace the checkpoint of a whole one.
            may_validate = self._after_iteration(message)
            if may_validate and self._passed(before, self._validation_unit, self._validation_every_n):
                self._validate()
            if time.monotonic() >= save_at or self._passed(before, self._save_unit, self._save_every_n):
                self._save()
                save_at = time.monotonic() + self._save_secs

    def _passed(self, before: Mapping[str, int], unit: str, every_n: int) -> bool:
        """Whether a multiple has been reached. With other workers, the count moves by more than one."""
        return every_n > 0 and self._counts()[unit] // every_n > before[unit] // every_n

    def _validate(self) -> None:
        metrics, last = MeanScores(), None
        for _ in range(self._validation_max_iter):
            message = new_message(self.iteration, VALID)
            # The end of validation's input ends the round only: training is the same with and without it.
            if not self._take(message):
                if last is None:
                    warnings.warn("Validation is skipped: its input has ended. Make that input repeat.", stacklevel=2)
                break
            if not self._after_iteration(message):
                return
            metrics.add(message)
            last = message
        if last is not None:
            for handler in self.handlers:
                handler.after_validation(last, metrics.means())
            self._stop_if_asked(last)

    def _after_iteration(self, message: IterationMessage) -> bool:
        """Call the handlers, and return whether validation may start or go on."""
        for handler in self.handlers:
            handler.after_iteration(message)
        self._stop_if_asked(message)
        return not message.should_stop

    def _stop_if_asked(self, message: IterationMessage) -> None:
        if message.should_stop:
            logger.info("Stopping after iteration %d: %s", message.current_iter, message.should_stop)
            self.request_stop()

    def _save(self) -> None:
        if self._saving and (self._unsaved or not self._saving.checkpoints.holds(self.iteration)):
            states = {}
            for name, handler in self._stateful_handlers().items():
                state = handler.state_to_save()
                fault = notes.fault_in(state)
                if fault:  # The weights are worth more than that state.
                    warnings.warn(f"The state of the handler {name} is not saved: {fault}.", stacklevel=2)
                elif state is not None:
                    states[name] = state
            self._saving.save(self.iteration, states)
        self._unsaved = False

    def _stateful_handlers(self) -> dict[str, Handler]:
        """By class and place among its like, so that adding another kind of handler does not mix the states up."""
        counts: collections.Counter[str] = collections.Counter()
        named = {}
        for handler in (handler for handler in self.handlers if hasattr(handler, "state_to_save")):
            kind = type(handler).__name__
            counts[kind] += 1
            named[f"{kind}.{counts[kind]}"] = handler
        return named


def as_metrics(returned: object) -> dict[str, Any]:
    if not isinstance(returned, Mapping):
        raise TypeError(f"The validation function must return a dict of metrics, not {returned!r}.")
    return dict(returned)


def as_handlers(given: Handler | Iterable[Handler] | None) -> list[Handler]:
    handlers = [given] if isinstance(given, Handler) else list(given or ())
    for handler in handlers:
        if isinstance(handler, type) or not hasattr(handler, "after_iteration"):
            hint = " Keras callbacks work with Keras' own fit alone." if hasattr(handler, "on_epoch_end") else ""
            raise TypeError(f"Handlers must be instances of trainlib.Handler, not {handler!r}.{hint}")
        check_method_names(handler, Handler)
    return handlers
