"""A loss, its gradients, and their sums over an accumulation cycle."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, Callable

import tensorflow as tf

from trainlib.core import _tf
from trainlib.core.arguments import Batch, is_number
from trainlib.eager.model import Model
from trainlib.eager.optimizers import Optimizers
from trainlib.eager.replicas import Replicas, batch_size_of, over, relative_to_all_replicas, times, wide


class Objective:
    """A loss, and the model that it trains."""

    def __init__(self, name: str, loss_fn: Callable[..., Any], optimizer: Any, model: Any) -> None:
        check_takes_one("loss_fn", loss_fn, "the whole batch")
        self.name, self.model = name, Model(model)
        self.optimizers = Optimizers(optimizer, self.model.trainable)
        self.takes_mode = "training" in inspect.signature(loss_fn).parameters
        self._loss_fn = _tf.with_autograph(loss_fn)
        if self.model.computes_in_float16 and self.optimizers.loss_scale is None:
            warnings.warn("In float16, small gradients vanish. Wrap the optimizer in LossScaleOptimizer.", stacklevel=4)

    def held_out_loss(self, replicas: Replicas, batch: Batch) -> tuple[list[tf.Tensor], tf.Tensor]:
        def of_share(share: Batch) -> tuple[list[tf.Tensor], tf.Tensor]:
            loss, weight = self._loss(share, training=False)
            return [loss], _weight_of(share, weight)

        with self.model.owning_its_losses():
            return replicas.mean(of_share, batch)

    def gradients(self, replicas: Replicas, batch: Batch) -> tuple[list[Any], tf.Tensor]:
        """The loss and then each trained variable's gradient, and their weight."""
        with self.model.owning_its_losses():
            return replicas.mean(self._gradients, batch)

    def _loss(self, batch: Batch, training: bool) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The mean with the regularization losses, and its weight if that is not the batch size."""
        given = self._loss_fn(batch, training=training) if self.takes_mode else self._loss_fn(batch)
        mean, weight = given if isinstance(given, (tuple, list)) and len(given) == 2 else (given, None)
        mean = _scalar("The loss", mean)
        mean = tf.cast(mean, wide(mean.dtype))
        for term in self.model.regularization_losses():
            mean += tf.cast(tf.reduce_sum(term), mean.dtype)
        return mean, None if weight is None else _scalar("The loss's weight", weight)

    def _gradients(self, batch: Batch) -> tuple[list[Any], tf.Tensor]:
        variables, factor = self.optimizers.trained, self.optimizers.loss_scale
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            loss, weight = self._loss(batch, training=True)
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            # Gradients cross between replicas in a synchronized layer, so each must have its weight by then.
            share = relative_to_all_replicas(_weight_of(batch, weight))
            factor = share if factor is None else share * tf.cast(factor, tf.float64)
        found = tape.gradient(loss, variables, None if factor is None else tf.cast(factor, loss.dtype))
        if all(gradient is None for gradient in found):
            raise ValueError(f"The {self.name} has a gradient for none of the variables that it is to train.")
        means = [loss, *(found if factor is None else (over(gradient, factor) for gradient in found))]
        if weight is not None:  # A batch that is all padding has a mean of 0 / 0, and no fault.
            means = [times(mean, weight != 0) for mean in means]
        return means, _weight_of(batch, weight)


def check_takes_one(name: str, function: Any, argument: str) -> None:
    try:
        signature = inspect.signature(function)
        mode = {"training": True} if "training" in signature.parameters else {}
        signature.bind(argument, **mode)
    except TypeError as error:
        raise TypeError(f"{name} must be a function of one argument, {argument}: {error}.") from None


def _weight_of(batch: Batch, given: tf.Tensor | None) -> tf.Tensor:
    return tf.cast(batch_size_of(batch) if given is None else given, tf.float64)


def _scalar(what: str, value: Any) -> tf.Tensor:
    if not (tf.is_tensor(value) or is_number(value)):
        raise ValueError(f"loss_fn must return a scalar, the batch's mean, or (mean, weight). {what} is {value!r}.")
    value = tf.convert_to_tensor(value)
    if value.shape.rank:
        raise ValueError(f"{what} must be a scalar, but has shape {value.shape}. Return the batch's mean.")
    return tf.ensure_shape(value, [])


class Accumulator:
    """The weighted sums of an objective's loss and gradients, over the batches of one update."""

    def __init__(self, objective: Objective) -> None:
        trained = objective.optimizers.trained
        zeros = [tf.zeros([], tf.float64), *(tf.zeros(variable.shape, wide(variable.dtype)) for variable in trained)]
        self._sums = [tf.Variable(zero, trainable=False) for zero in zeros]
        self._weight = tf.Variable(zeros[0], trainable=False)
        self._absent: set[int] = set()
        self.variables = [self._weight, *self._sums]

    def add(self, means: list[Any], weight: tf.Tensor) -> None:
        self._absent = {place for place, mean in enumerate(means) if mean is None}
        self._weight.assign_add(weight)
        for total, mean in zip(self._sums, means):
            if isinstance(mean, tf.IndexedSlices):
                total.scatter_add(times(mean, weight))
            elif mean is not None:
                total.assign_add(tf.cast(times(mean, weight), total.dtype))

    def empty(self) -> list[Any]:
        """Return the means."""
        weight = self._weight.read_value()
        means = [None if place in self._absent else over(total, weight) for place, total in enumerate(self._sums)]
        for variable in self.variables:
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        return means
