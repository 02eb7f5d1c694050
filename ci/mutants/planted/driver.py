"""Faults in iteration messages, the driver and its handlers."""

from __future__ import annotations

import math
from typing import Any

from mutants.registry import CLASSIC_SLIP, mutant, wrap
from trainlib.apps import driver
from trainlib.core import handlers, messages, outline, scores
from trainlib.core.logdir import notes


@mutant("DRIVER-006", "NifTK/NiftyNet#28")
def validation_trains() -> None:
    """Validation iterations run the train op."""

    @wrap(driver.ApplicationDriver, "run_vars")
    def _(run_vars: Any, self: Any, session: Any, message: Any) -> None:
        feeds = message.data_feed_dict
        run_vars(self, session, message)
        if message.is_validation and self.application.train_op is not None:
            session.run(self.application.train_op, feeds)


@mutant("DRIVER-034", "Lightning-AI/pytorch-lightning#1008")
def nan_becomes_best() -> None:
    """A NaN metric becomes the best, and blocks later saves."""

    @wrap(handlers.BestCheckpoint, "after_validation")
    def _(after_validation: Any, self: Any, message: Any, scores: Any) -> None:
        score = self._pick(scores)
        if not self._history or self._sign * score < self._sign * self._history[-1][1]:
            self._saving.save(message.current_iter, {})
            self._remember(message.current_iter, score)


@mutant("DRIVER-010", "keras-team/keras#20212")
def console_loss_is_a_running_mean() -> None:
    """The console's loss differs from the logged one."""
    losses: list[float] = []

    @wrap(messages.IterationMessage, "to_console_string")
    def _(to_console_string: Any, self: Any) -> str:
        shown, text = self.output_for(messages.CONSOLE), to_console_string(self)
        if not isinstance(shown, dict) or "loss" not in shown:
            return text
        losses.append(shown["loss"])
        return text.replace(f"loss={shown['loss']!s}", f"loss={sum(losses) / len(losses)}")


@mutant("DRIVER-032", CLASSIC_SLIP)
def early_stopping_forgets_on_resume() -> None:
    """After a resume, early stopping starts its wait afresh."""

    @wrap(handlers.EarlyStopping, "begin")
    def _(begin: Any, self: Any, running: Any) -> None:
        begin(self, running)
        self._standing = self._standing_before = (math.inf, 0)


@mutant("MESSAGE-011", CLASSIC_SLIP)
def messages_share_their_ops() -> None:
    """All messages start with one and the same `ops_to_run`."""
    shared: dict[Any, Any] = {}

    @wrap(messages.IterationMessage, "__init__")
    def _(initialize: Any, self: Any) -> None:
        initialize(self)
        self.ops_to_run = shared


@mutant("CHECKPOINT-048", CLASSIC_SLIP)
def handler_state_not_restored() -> None:
    """A handler's state is saved with the checkpoint, and never handed back."""
    wrap(outline.Run, "_begin")(lambda begin, self, states: begin(self, None))


@mutant("LOOP-029", CLASSIC_SLIP)
def metrics_forgotten_on_resume() -> None:
    """After a resume, the handlers know no earlier metric."""
    wrap(notes, "read")(lambda read, path, field, parse: parse([]))


@mutant("LOOP-030", CLASSIC_SLIP)
def last_batch_is_the_metric() -> None:
    """A validation's metric is that of its last batch alone."""
    wrap(scores.MeanScores, "add")(lambda add, self, message: self.__init__() or add(self, message))
