"""Update rules and rate schedules."""

from __future__ import annotations

import math
from typing import Any, Mapping

import numpy as np

from trainspec.scenario import Optimizer, Schedule


def rate_at(rate: float, schedule: Schedule | None, finished_steps: int) -> float:
    if schedule is None:
        return rate
    capped = finished_steps if schedule.stop is None else min(finished_steps, schedule.stop)
    steps = max(capped - schedule.start, 0)
    periods = steps // schedule.decay_steps if schedule.staircase else steps / schedule.decay_steps
    if schedule.kind == "exponential_decay":
        rate *= schedule.decay_rate**periods
    elif schedule.kind == "natural_exp_decay":
        rate *= math.exp(-schedule.decay_rate * periods)
    else:
        rate /= 1 + schedule.decay_rate * periods
    return max(rate, schedule.floor or 0)


class Slots:
    """One variable's optimizer state."""

    def __init__(self, optimizer: Optimizer, dialect: Mapping[str, Any]) -> None:
        self._settings = optimizer
        self._dialect = dialect
        self._updates = 0
        self._first: Any = 0.0
        starts = {"adam": 0.0, "rmsprop": dialect["rmsprop_initial_accumulator"]}
        self._second: Any = starts.get(optimizer.name, optimizer.initial_accumulator)

    def apply(self, value: Any, gradient: Any, rate: float, looked_up: Any = True) -> Any:
        """The variable's next value. `looked_up` marks the rows that a sparse gradient holds."""
        self._updates += 1
        before = value, self._first, self._second
        after = getattr(self, f"_{self._settings.name}")(value, gradient, rate)
        if self._settings.name == "adam" or self._dialect["sparse_updates"] == "all_rows":
            looked_up = True
        value, self._first, self._second = (np.where(looked_up, new, old) for new, old in zip(after, before))
        return value

    def _sgd(self, value: Any, gradient: Any, rate: float) -> tuple[Any, Any, Any]:
        return value - rate * gradient, 0, 0

    def _momentum(self, value: Any, gradient: Any, rate: float) -> tuple[Any, Any, Any]:
        inner, outer = (rate, 1) if self._dialect["momentum_folds_rate"] else (1, rate)
        velocity = self._settings.momentum * self._first + inner * gradient
        return value - outer * velocity, velocity, 0

    def _adam(self, value: Any, gradient: Any, rate: float) -> tuple[Any, Any, Any]:
        beta1, beta2, epsilon = self._settings.beta1, self._settings.beta2, self._settings.epsilon
        first = beta1 * self._first + (1 - beta1) * gradient
        second = beta2 * self._second + (1 - beta2) * gradient**2
        correction = math.sqrt(1 - beta2**self._updates)
        if self._dialect["adam_epsilon"] == "before_correction":
            epsilon /= correction
        return (
            value - rate * first / (1 - beta1**self._updates) / (np.sqrt(second) / correction + epsilon),
            first,
            second,
        )

    def _adagrad(self, value: Any, gradient: Any, rate: float) -> tuple[Any, Any, Any]:
        squares = self._second + gradient**2
        return value - rate * gradient / np.sqrt(squares), 0, squares

    def _rmsprop(self, value: Any, gradient: Any, rate: float) -> tuple[Any, Any, Any]:
        rho, epsilon = self._settings.rho, self._settings.epsilon
        squares = rho * self._second + (1 - rho) * gradient**2
        inside = self._dialect["rmsprop_epsilon"] == "inside"
        return (
            value - rate * gradient / (np.sqrt(squares + epsilon) if inside else np.sqrt(squares) + epsilon),
            0,
            squares,
        )

    def _ftrl(self, value: Any, gradient: Any, rate: float) -> tuple[Any, Any, Any]:
        squares = self._second + gradient**2
        linear = self._first + gradient - (np.sqrt(squares) - np.sqrt(self._second)) / rate * value
        return -linear * rate / np.sqrt(squares), linear, squares
