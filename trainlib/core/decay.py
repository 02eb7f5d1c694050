"""Learning-rate schedules."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Scalar, as_dtype, check_count, check_non_negative, is_number

Decay = Callable[[Scalar, Scalar], tf.Tensor]
_LAST_STEP = 2**63 - 1

# The factor on the initial learning rate, from the progress (steps / decay_steps) and r, the decay_rate.
_FACTORS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "exponential_decay": lambda progress, r: tf.pow(r, progress),
    "natural_exp_decay": lambda progress, r: tf.exp(-r * progress),
    "inverse_time_decay": lambda progress, r: 1 / (1 + r * progress),
    "polynomial_decay": lambda progress, r: tf.pow(1 - tf.minimum(progress, 1), r),
    "cosine_decay": lambda progress, r: r + (1 - r) * (1 + tf.cos(math.pi * tf.minimum(progress, 1))) / 2,
}


def create_learning_rate_decay_fn(
    decay_type: str | None,
    decay_steps: Any,
    decay_rate: float,
    start_decay_at: Scalar = 0,
    stop_decay_at: Scalar = 1e9,
    min_learning_rate: float | None = None,
    staircase: bool = False,
) -> Decay | None:
    """Return a function from (learning_rate, global_step) to the decayed learning rate. No `decay_type` gives None.

    With p = (clamp(step, start_decay_at, stop_decay_at) - start_decay_at) / decay_steps, rounded down for a
    `staircase`, and r = `decay_rate`, the learning rate is multiplied by:

        exponential_decay    r ** p
        natural_exp_decay    exp(-r * p)
        inverse_time_decay   1 / (1 + r * p)
        polynomial_decay     (1 - min(p, 1)) ** r
        cosine_decay         r + (1 - r) * (1 + cos(pi * min(p, 1))) / 2

    and then raised to `min_learning_rate` if it is below that.

    Example:
        decay = create_learning_rate_decay_fn("exponential_decay", decay_steps=1000, decay_rate=0.5)
        decay(0.1, 2000)  # 0.025
    """
    if not decay_type:
        return None
    if decay_type not in _FACTORS:
        raise ValueError(f"Unknown decay_type {decay_type!r}. Choose from {', '.join(_FACTORS)}.")
    if not (tf.is_tensor(decay_steps) or (is_number(decay_steps) and 0 < decay_steps < math.inf)):
        raise ValueError(f"decay_steps must be a positive number, not {decay_steps!r}.")
    check_non_negative("decay_rate", decay_rate)
    check_non_negative("start_decay_at", start_decay_at)
    check_non_negative("stop_decay_at", stop_decay_at)
    if min_learning_rate is not None:
        check_non_negative("min_learning_rate", min_learning_rate)
    if is_number(start_decay_at) and is_number(stop_decay_at) and stop_decay_at < start_decay_at:
        raise ValueError(f"stop_decay_at ({stop_decay_at}) is before start_decay_at ({start_decay_at}).")
    factor = _FACTORS[decay_type]
    whole_periods = decay_steps.dtype.is_integer if tf.is_tensor(decay_steps) else decay_steps == int(decay_steps)

    def decay_fn(learning_rate: Scalar, global_step: Scalar) -> tf.Tensor:
        with tf.name_scope("decayed_learning_rate"):
            # Whole steps stay int64 and the rest is float64: float32 cannot count past 2**24.
            step, start, stop = map(_as_steps, (global_step, start_decay_at, stop_decay_at))
            elapsed = tf.maximum(tf.minimum(step, stop), start) - start
            if staircase and whole_periods:
                progress = tf.cast(elapsed // _as_steps(decay_steps), tf.float64)
            else:
                progress = tf.cast(elapsed, tf.float64) / as_dtype(decay_steps, tf.float64)
                progress = tf.floor(progress) if staircase else progress
            decayed = as_dtype(learning_rate, tf.float64) * factor(progress, as_dtype(decay_rate, tf.float64))
            if min_learning_rate is not None:
                decayed = tf.maximum(decayed, as_dtype(min_learning_rate, tf.float64))
            return _like(learning_rate, decayed)

    return decay_fn


def piecewise_decay_fn(factors: Mapping[int, float], interpolate: bool = False) -> Decay:
    """Return a decay function that multiplies the learning rate by the factor of the latest step in `factors`.

    Before the first, the factor is 1. With `interpolate`, it goes from one to the next in a straight line.

    Example:
        piecewise_decay_fn({100: 0.1, 200: 0.01})(0.5, 150)  # 0.05
    """
    for step, factor in factors.items():
        check_count("A step in factors", step)
        check_non_negative("A factor", factor)
    steps, levels = zip(*sorted({0: 1.0, **factors}.items()))
    slopes = np.append(np.diff(levels) / np.diff(steps), 0) if interpolate else np.zeros(len(steps))

    def decay_fn(learning_rate: Scalar, global_step: Scalar) -> tf.Tensor:
        step, starts = _as_steps(global_step), as_dtype(steps, tf.int64)
        piece = tf.reduce_sum(tf.cast(starts <= step, tf.int32)) - 1
        level, slope = (tf.gather(as_dtype(each, tf.float64), piece) for each in (levels, slopes))
        factor = level + slope * tf.cast(step - tf.gather(starts, piece), tf.float64)
        return _like(learning_rate, as_dtype(learning_rate, tf.float64) * factor)

    return decay_fn


def with_warmup(decay_fn: Decay | None, steps: int) -> Decay:
    """Return a decay function that rises linearly from 0 for `steps`. Then `decay_fn`, if any, starts at its step 0.

    Example:
        with_warmup(None, steps=100)(0.1, 50)  # 0.05
    """
    check_count("steps", steps, minimum=1)

    def warmed(learning_rate: Scalar, global_step: Scalar) -> tf.Tensor:
        step = _as_steps(global_step)
        rising = as_dtype(learning_rate, tf.float64) * tf.cast(step, tf.float64) / steps
        later = decay_fn(learning_rate, tf.maximum(step - steps, 0)) if decay_fn else learning_rate
        return _like(learning_rate, tf.where(step < steps, rising, as_dtype(later, tf.float64)))

    return warmed


def _like(learning_rate: Any, value: tf.Tensor) -> tf.Tensor:
    floating = tf.is_tensor(learning_rate) and learning_rate.dtype.is_floating
    return tf.cast(value, learning_rate.dtype.base_dtype if floating else tf.float32)


def _as_steps(value: Any) -> tf.Tensor:
    return as_dtype(min(value, _LAST_STEP) if is_number(value) else value, tf.int64)
