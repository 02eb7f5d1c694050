"""Faults in learning rate schedules."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow.compat.v1 as tf

import trainlib
from mutants.registry import mutant, wrap


def _rewrite_decay(wrong: Callable[[Any, Any, Any], Any]) -> None:
    """Make every decay function `wrong(decay, learning rate, int64 step)`."""

    @wrap(trainlib, "create_learning_rate_decay_fn")
    def _(create: Any, *args: Any, **kwargs: Any) -> Any:
        decay = create(*args, **kwargs)
        return decay and (lambda rate, step: wrong(decay, rate, tf.cast(step, tf.int64)))


@mutant("DECAY-007", "tensorflow/tensorflow#2859")
def progress_overflows_32_bits() -> None:
    """The schedule's progress overflows 32 bits."""
    _rewrite_decay(lambda decay, rate, step: decay(rate, tf.cast(step, tf.int32)))


@mutant("DECAY-003", "tensorflow/tensorflow#13271")
def division_by_zero_at_step_0() -> None:
    """The schedule divides by zero at step 0."""
    _rewrite_decay(lambda decay, rate, step: decay(rate, step) * tf.cast(step / step, tf.float32))


@mutant("SCHEDULE-002", "pytorch/ignite#645")
def hand_over_off_by_one() -> None:
    """Decay takes over from the constant learning rate one step late."""

    @wrap(trainlib, "create_learning_rate_decay_fn")
    def _(create: Any, kind: Any, steps: Any, rate: Any, start_decay_at: Any = 0, *args: Any, **kwargs: Any) -> Any:
        return create(kind, steps, rate, start_decay_at + bool(start_decay_at), *args, **kwargs)


@mutant("RESUME-001", "Lightning-AI/pytorch-lightning#1772")
def schedule_late_after_resume() -> None:
    """After a resume, the schedule runs one step late."""

    def late(decay: Any, rate: Any, step: Any) -> Any:
        resumed = tf.Variable(tf.minimum(step, 1), trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        return decay(rate, step - resumed)

    _rewrite_decay(late)
