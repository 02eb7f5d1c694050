"""Faults in the train loop."""

from __future__ import annotations

import re
from typing import Any, Callable

import tensorflow.compat.v1 as tf

import trainlib
from mutants.registry import CLASSIC_SLIP, mutant, wrap
from trainlib.core import endings
from trainlib.graph import structure
from trainlib.graph.preparable import Preparable


def _rewrite_hooks(rewrite: Callable[[list[Any]], list[Any]]) -> None:
    @wrap(trainlib, "train")
    def _(train: Any, *args: Any, hooks: Any = None, **kwargs: Any) -> Any:
        return train(*args, hooks=rewrite(list(hooks or [])), **kwargs)


def _replace_stop_hooks(should_stop: Callable[[int, int], bool]) -> None:
    class Stop(tf.train.SessionRunHook):
        def __init__(self, stock: Any) -> None:
            self.begin, self.after_create_session, self._stock = stock.begin, stock.after_create_session, stock

        def after_run(self, run_context: Any, run_values: Any) -> None:
            if should_stop(run_context.session.run(tf.train.get_global_step()), self._stock._last_step):
                run_context.request_stop()

    _rewrite_hooks(lambda hooks: [Stop(hook) if type(hook) is tf.train.StopAtStepHook else hook for hook in hooks])


@mutant("LOOP-001", CLASSIC_SLIP)
def one_step_too_many() -> None:
    """The loop runs one step past its limit."""
    _replace_stop_hooks(lambda step, limit: step > limit)


@mutant("LOOP-002", "Lightning-AI/pytorch-lightning#1922")
def limit_tested_for_equality() -> None:
    """The step limit is tested for equality only."""
    _replace_stop_hooks(lambda step, limit: step == limit)


@mutant("RESUME-001", "tensorflow/tensorflow#44670")
def optimizer_state_reset_on_resume() -> None:
    """A resume restores the weights, but resets the optimizer state."""

    class Reset(tf.train.SessionRunHook):
        def after_create_session(self, session: Any, coord: Any) -> None:
            slots = [v for v in tf.global_variables() if re.search("/(Adam|Momentum|RMSProp|Adagrad|Ftrl)", v.name)]
            session.run([slot.initializer for slot in slots])

    _rewrite_hooks(lambda hooks: [Reset(), *hooks])


@mutant("HOOK-001", CLASSIC_SLIP)
def hooks_in_reverse() -> None:
    """Hooks are called in reverse order."""
    _rewrite_hooks(lambda hooks: hooks[::-1])


@mutant("HOOK-015", CLASSIC_SLIP)
def every_step_is_compiled_again() -> None:
    """A step that repeats is compiled a second time whatever it holds, and state inside its functions starts again."""
    Preparable.is_same = True  # type: ignore[assignment, method-assign]


@mutant("LOOP-026", CLASSIC_SLIP)
def input_may_end_in_the_train_op_alone() -> None:
    """The end of the training input is an error when a hook is the first to meet it."""
    wrap(structure, "is_training_input")(lambda is_training_input, error, train_ops, fetches: False)


@mutant("LOOP-028", CLASSIC_SLIP)
def accumulation_taken_for_a_stall() -> None:
    """A step that takes a hundred runs draws a warning."""
    endings._MOST_RUNS_IN_A_STEP = 100


@mutant("LOOP-016", CLASSIC_SLIP)
def missing_step_crashes() -> None:
    """A missing global step is not refused: it is used, and the loop crashes."""

    @wrap(trainlib, "train")
    def _(train: Any, *args: Any, **kwargs: Any) -> Any:
        return tf.train.get_global_step().op and train(*args, **kwargs)
