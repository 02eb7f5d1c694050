"""Update rules."""

from __future__ import annotations

import math
from typing import Tuple, Union, cast

import numpy as np

from trainspec.spec.dialects import Dialect, complete
from trainspec.spec.errors import check_name
from trainspec.spec.features import MORE_OPTIMIZERS, OPTIMIZERS
from trainspec.spec.scenario import Optimizer

Numbers = Union[np.ndarray, float]
# The variable's next value, and its first and second moments.
_Result = Tuple[Numbers, Numbers, Numbers]


class OptimizerState:
    """One variable's optimizer state."""

    def __init__(self, optimizer: Optimizer, dialect: Dialect) -> None:
        check_name("optimizer", optimizer.name, OPTIMIZERS + MORE_OPTIMIZERS)
        self._settings = optimizer
        self._dialect = complete(dialect)
        self._updates = 0
        self._beta_products = optimizer.beta1, optimizer.beta2
        self._first: Numbers = 0.0
        starts = dict.fromkeys(["adagrad", "ftrl"], optimizer.initial_accumulator)
        starts["rmsprop"] = cast(float, self._dialect["rmsprop_initial_accumulator"])
        self._second: Numbers = starts.get(optimizer.name, 0.0)
        self._largest: Numbers = 0.0
        self._momentum_product = 1.0

    def resumed_with(self, optimizer: Optimizer) -> OptimizerState:
        """The same optimizer keeps its state under new settings. Another one has no use for it."""
        if optimizer.name != self._settings.name:
            return OptimizerState(optimizer, self._dialect)
        self._settings = optimizer
        return self

    def restart(self, first: bool = False, second: bool = False, updates: int | None = None) -> None:
        """Lose the first or the second moment, or count another number of updates, as a mistake would."""
        fresh = OptimizerState(self._settings, self._dialect)
        if first:
            self._first = fresh._first
        if second:
            self._second, self._largest = fresh._second, fresh._largest
        if updates is not None:
            self._updates, self._momentum_product = updates, 1.0
            self._beta_products = self._settings.beta1 ** (updates + 1), self._settings.beta2 ** (updates + 1)

    def apply(self, value: np.ndarray, gradient: Numbers, lr: float, looked_up: np.ndarray | bool = True) -> np.ndarray:
        """The variable's next value. `looked_up` marks the rows that a sparse gradient holds."""
        self._updates += 1
        before = value, self._first, self._second
        after = getattr(self, f"_{self._settings.name}")(value, gradient, lr)
        if self._settings.name in ("adam", *MORE_OPTIMIZERS) or self._dialect["sparse_updates"] == "all_rows":
            looked_up = True
        value, self._first, self._second = (np.where(looked_up, new, old) for new, old in zip(after, before))
        return value

    def _sgd(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        return value - lr * gradient, 0, 0

    def _momentum(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        inner, outer = (lr, 1) if self._dialect["momentum_folds_rate"] else (1, lr)
        velocity = self._settings.momentum * self._first + inner * gradient
        return value - outer * velocity, velocity, 0

    def _nesterov(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        plain, velocity, _ = self._momentum(value, gradient, lr)
        return value - lr * gradient - self._settings.momentum * (value - plain), velocity, 0

    def _moments(self, gradient: Numbers) -> tuple[Numbers, Numbers]:
        beta1, beta2 = self._settings.beta1, self._settings.beta2
        return beta1 * self._first + (1 - beta1) * gradient, beta2 * self._second + (1 - beta2) * gradient**2

    def _corrected(self, first: Numbers, second: Numbers) -> Numbers:
        """M / (sqrt(A) + epsilon), as the papers have it."""
        beta1, beta2, t = self._settings.beta1, self._settings.beta2, self._updates
        return first / (1 - beta1**t) / (np.sqrt(second / (1 - beta2**t)) + self._settings.epsilon)

    def _adam(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        beta1, beta2, epsilon = self._settings.beta1, self._settings.beta2, self._settings.epsilon
        first, second = self._moments(gradient)
        stored = self._dialect["adam_correction"] == "stored_product"
        power1, power2 = self._beta_products if stored else (beta1**self._updates, beta2**self._updates)
        self._beta_products = power1 * beta1, power2 * beta2
        correction = math.sqrt(1 - power2)
        if self._dialect["adam_epsilon"] == "before_correction":
            epsilon /= correction
        root = np.sqrt(second) / correction
        if self._settings.name == "amsgrad":
            scale = correction if self._dialect["amsgrad_maximum"] == "before_correction" else 1
            self._largest = np.maximum(self._largest, root * scale)
            root = self._largest / scale
        return value - lr * first / (1 - power1) / (root + epsilon), first, second

    # Weight decay is the loop's, since it depends on the variable.
    _adamw = _amsgrad = _adam

    def _adamax(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        epsilon, (first, _) = self._settings.epsilon, self._moments(gradient)
        inner, outer = (epsilon, 0) if self._dialect["adamax_epsilon"] == "inside" else (0, epsilon)
        largest = np.maximum(self._settings.beta2 * self._second, np.abs(gradient) + inner)
        return value - lr * first / (1 - self._settings.beta1**self._updates) / (largest + outer), first, largest

    def _nadam(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        beta1, decay, t = (
            self._settings.beta1,
            cast("float | None", self._dialect["nadam_momentum_decay"]),
            self._updates,
        )
        now, then = (beta1 if decay is None else beta1 * (1 - 0.96 ** (at * decay) / 2) for at in (t, t + 1))
        self._momentum_product *= now
        first, second = self._moments(gradient)
        ahead = then * first / (1 - self._momentum_product * then) + (1 - now) * gradient / (1 - self._momentum_product)
        return value - lr * self._corrected(ahead * (1 - beta1**t), second), first, second

    def _adadelta(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        rho, epsilon = self._settings.rho, self._settings.epsilon
        squares = rho * self._second + (1 - rho) * gradient**2
        delta = gradient * np.sqrt((self._first + epsilon) / (squares + epsilon))
        return value - lr * delta, rho * self._first + (1 - rho) * delta**2, squares

    def _lion(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        beta2 = self._settings.beta2
        return value - lr * np.sign(self._moments(gradient)[0]), beta2 * self._first + (1 - beta2) * gradient, 0

    def _lamb(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        first, second = self._moments(gradient)
        delta = self._corrected(first, second)
        trust = np.linalg.norm(value) / np.linalg.norm(delta) if value.any() and np.any(delta) else 1
        return value - lr * trust * delta, first, second

    def _adabelief(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        first, _ = self._moments(gradient)
        _, second = self._moments(gradient - first)
        return value - lr * self._corrected(first, second), first, second

    def _adagrad(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        squares = self._second + gradient**2
        return value - lr * gradient / np.sqrt(squares), 0, squares

    def _rmsprop(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        rho, epsilon = self._settings.rho, self._settings.epsilon
        squares = rho * self._second + (1 - rho) * gradient**2
        inside = self._dialect["rmsprop_epsilon"] == "inside"
        root = np.sqrt(squares + epsilon) if inside else np.sqrt(squares) + epsilon
        return value - lr * gradient / root, 0, squares

    def _ftrl(self, value: np.ndarray, gradient: Numbers, lr: float) -> _Result:
        squares = self._second + gradient**2
        linear = self._first + gradient - (np.sqrt(squares) - np.sqrt(self._second)) / lr * value
        return -linear * lr / np.sqrt(squares), linear, squares
