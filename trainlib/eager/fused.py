"""TensorFlow's fused kernels in place of Keras' SGD update, which passes over each variable several times.

Adam's kernel is not used: it rounds `1 - beta` in another way than Keras does.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Iterator
from unittest.mock import patch

import numpy as np
import tensorflow as tf

from trainlib.core._tf import as_variable


@contextlib.contextmanager
def fused_updates(optimizer: tf.keras.optimizers.Optimizer) -> Iterator[None]:
    """Inside, `optimizer.apply` on the CPU gives the same bits as outside."""
    if type(optimizer) is not tf.keras.optimizers.SGD or "update_step" in vars(optimizer) or not _rounds_as_keras():
        yield
        return
    own_update = optimizer.update_step

    def update(gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if isinstance(gradient, tf.IndexedSlices) or variable.dtype != tf.float32:
            own_update(gradient, variable, learning_rate)
        else:
            velocity = optimizer.momentums[optimizer._get_variable_index(variable)] if optimizer.momentum else None
            _apply(variable, gradient, learning_rate, as_variable(velocity), optimizer.momentum, optimizer.nesterov)

    with patch.dict(vars(optimizer), update_step=update):
        yield


def _apply(
    variable: tf.Variable,
    gradient: tf.Tensor,
    learning_rate: tf.Tensor | float,
    velocity: tf.Variable | None,
    momentum: float,
    nesterov: bool,
) -> None:
    lr = tf.cast(learning_rate, tf.float32)
    if velocity is None:
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=lr, delta=gradient)
    else:
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle, accum=velocity.handle, lr=lr, grad=gradient, momentum=momentum, use_nesterov=nesterov
        )


@functools.lru_cache(None)
def _rounds_as_keras() -> bool:
    """A build that contracts a product and a sum into one instruction, as those for Arm may, does not."""
    weights, gradient, velocity = np.random.RandomState(0).normal(size=(3, 99)).astype(np.float32)
    rate, momentum = np.float32(0.3), np.float32(0.9)
    moved = velocity * momentum - gradient * rate
    expected = [weights - gradient * rate, weights + moved, weights + (moved * momentum - gradient * rate)]
    with tf.init_scope():
        variables = [tf.Variable(weights) for _ in expected]
        for variable, state, nesterov in zip(variables, [None, velocity, velocity], [False, False, True]):
            _apply(variable, gradient, rate, None if state is None else tf.Variable(state), 0.9, nesterov)
        return np.array_equal([variable.numpy() for variable in variables], expected)
