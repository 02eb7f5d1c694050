"""Applies finished gradients through Keras' optimizers, and keeps their loss scale."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from trainlib.core._tf import as_variable
from trainlib.core.arguments import distinct
from trainlib.core.gradients import Pairs, map_values, merge_rows, scale
from trainlib.eager.fused import fused_updates
from trainlib.eager.model import name_of


class Optimizers:
    """A Keras optimizer for all of `trainable`, or a dict from each of several to its own variables.

    Attributes:
        plain: The optimizers, without any `LossScaleOptimizer` round them. Its work is done here, since gradients
            must be unscaled before they are transformed.
    """

    def __init__(self, given: Any, trainable: Sequence[tf.Variable]) -> None:
        groups = given if isinstance(given, Mapping) else {given: trainable}
        self.plain, self._groups = [], []
        known = {id(as_variable(variable)): variable for variable in trainable}
        for optimizer, variables in groups.items():
            if not isinstance(optimizer, tf.keras.optimizers.Optimizer):
                raise TypeError(
                    f"optimizer must be a Keras optimizer, such as keras.optimizers.Adam(), not {optimizer!r}."
                )
            self.plain.append(getattr(optimizer, "inner_optimizer", optimizer))
            if type(self.plain[-1]).__name__ == "MultiOptimizer":
                raise TypeError("In place of a MultiOptimizer, give a dict from each optimizer to its variables.")
            if getattr(self.plain[-1], "gradient_accumulation_steps", None):
                raise ValueError("Give the step `accumulate`, in place of the optimizer's gradient_accumulation_steps.")
            self._groups.append([_take(known, variable) for variable in distinct(variables)])
            if not self._groups[-1]:
                raise ValueError("There are no variables to train. Is the model built, and is any of it trainable?")
            for variable in map(as_variable, [*self._groups[-1], *self.plain[-1].variables]):
                if not tf.distribute.get_strategy().extended.variable_created_in_scope(variable):
                    raise ValueError(
                        f"{name_of(variable)} belongs to another strategy than the step. Make the model, the optimizer "
                        "and the step in one strategy's scope."
                    )
            if not optimizer.built:
                optimizer.build(self._groups[-1])
        self.trained = [as_variable(variable) for group in self._groups for variable in group]
        self.given = list(groups)
        self.state = [variable for optimizer in groups for variable in optimizer.variables]
        self._scaler: Any = next((optimizer for optimizer in groups if hasattr(optimizer, "inner_optimizer")), None)
        self.skips_overflows = self._scaler is not None

    @property
    def loss_scale(self) -> Any:
        """None if there is none."""
        fixed = next(filter(None, (optimizer.loss_scale_factor for optimizer in self.plain)), None)
        return as_variable(self._scaler.dynamic_scale) if self._scaler else fixed

    def apply(self, pairs: Pairs, decay: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None, fuse: bool) -> tf.Tensor:
        """Return the learning rate that the first optimizer used."""
        gradients = {id(variable): gradient for gradient, variable in pairs}
        used = []
        for optimizer, group in zip(self.plain, self._groups):
            # Keras would square a repeated row's gradients apart.
            own = [merge_rows(gradients.get(id(as_variable(variable)))) for variable in group]
            own = [map_values(functools.partial(tf.cast, dtype=v.dtype), g) for g, v in zip(own, group)]
            if optimizer.loss_scale_factor:  # It divides by that.
                own = [scale(gradient, optimizer.loss_scale_factor) for gradient in own]
            base = tf.convert_to_tensor(optimizer.learning_rate)
            used.append(tf.cast(decay(base, tf.cast(optimizer.iterations, tf.int64)), base.dtype) if decay else base)
            if decay:
                optimizer.learning_rate = used[-1]
            kernels = fused_updates(optimizer) if fuse else contextlib.nullcontext()
            with _averaging_constrained_weights(optimizer), kernels:
                optimizer.apply(own, group)
            if decay:
                optimizer.learning_rate = base
        return used[0]

    def adjust_loss_scale(self, overflowed: tf.Tensor) -> None:
        """As `LossScaleOptimizer` does: halve it at an overflow, and double it after a long time without one."""
        if self._scaler:
            factor, calm = self.loss_scale, as_variable(self._scaler.step_counter)
            doubled = 2 * factor
            grows = (calm + 1 >= self._scaler.dynamic_growth_steps) & tf.math.is_finite(doubled)
            factor.assign(tf.where(overflowed, factor / 2, tf.where(grows, doubled, factor)))
            calm.assign(tf.where(overflowed | grows, tf.zeros_like(calm), calm + 1))

    def averages(self) -> list[tuple[tf.Variable, tf.Variable]]:
        """Each weight that has an EMA, with that average. Before the first update there are none."""
        return [
            (as_variable(weight), as_variable(average))
            for optimizer in self.plain
            if optimizer.use_ema and optimizer.iterations > 0
            for weight, average in zip(optimizer._trainable_variables, optimizer._model_variables_moving_average)
            if average is not None
        ]


class LearningRates:
    """Those of a step's optimizers.

    Attributes:
        variables: One for each optimizer whose learning rate is a number.
        given: Their values as the user set them, whatever a handler or a checkpoint has set since.
    """

    def __init__(self, optimizers: Sequence[tf.keras.optimizers.Optimizer]) -> None:
        every = [as_variable(optimizer.learning_rate) for optimizer in optimizers]
        self.variables = [each for each in every if isinstance(each, tf.Variable)]
        self._has_schedule = len(self.variables) < len(every)
        self.given = self._as_left = self._now()

    def _now(self) -> list[float]:
        return [float(variable.numpy()) for variable in self.variables]

    def check_are_numbers(self, user: str) -> None:
        if self._has_schedule:
            raise ValueError(f"{user} needs an optimizer whose learning_rate is a number, and not a schedule.")

    @contextlib.contextmanager
    def during_a_run(self) -> Iterator[None]:
        each = zip(self.given, self._as_left, self._now())
        self.given = [given if now == left else now for given, left, now in each]
        try:
            yield
        finally:
            self._as_left = self._now()

    def reapply_changed(self, earlier: list[float]) -> None:
        """Set each that differs from what an earlier run was given."""
        for variable, given, before in zip(self.variables, self.given, earlier):
            if given != before:
                variable.assign(given)


@contextlib.contextmanager
def _averaging_constrained_weights(optimizer: Any) -> Iterator[None]:
    """Keras averages a weight before it applies the weight's constraint, so the average would break that."""
    pairs = []
    if optimizer.use_ema and not optimizer.ema_overwrite_frequency:
        pairs = list(zip(optimizer._trainable_variables, optimizer._model_variables_moving_average))
    kept = [
        (
            as_variable(weight),
            as_variable(average),
            tf.identity(as_variable(average)),
            tf.identity(optimizer.iterations),
        )
        for weight, average in pairs
        if average is not None and weight.constraint is not None
    ]
    yield
    for weight, average, before, updates in kept:
        momentum = tf.cast(updates > 0, weight.dtype) * optimizer.ema_momentum
        average.assign(momentum * before + (1 - momentum) * weight)


def _take(known: dict[int, tf.Variable], variable: tf.Variable) -> tf.Variable:
    if id(as_variable(variable)) not in known:
        raise ValueError(f"{name_of(variable)} is no trainable variable of the model, or has two optimizers.")
    return known.pop(id(as_variable(variable)))
