"""Spectral normalisation (Miyato et al., arXiv:1802.05957)."""

from __future__ import annotations

import numbers
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import check_count, check_non_negative, graph_mode_only, is_number

_VECTOR = "spectral_norm_u"
_KERNELS = {f"{prefix}{noun}" for prefix in ("", "depthwise_", "pointwise_") for noun in ("weights", "kernel")}


@graph_mode_only
def compute_spectral_norm(
    w_tensor: tf.Tensor, power_iteration_rounds: int = 1, training: bool = True, name: str | None = None
) -> tf.Tensor:
    """Estimate the largest singular value of a weight, as a matrix whose columns are its last axis.

    The power iteration starts from a variable. With `training`, each evaluation stores where it got to.
    """
    check_count("power_iteration_rounds", power_iteration_rounds, minimum=1)
    if tf.distribute.get_replica_context() is None:
        raise ValueError("Under a strategy, a spectral norm belongs to a replica. Build it inside strategy.run.")
    with tf.variable_scope(name, "spectral_norm"):
        matrix = tf.reshape(w_tensor, [-1, int(w_tensor.shape[-1])])
        first_replica = tf.VariableAggregation.ONLY_FIRST_REPLICA if tf.distribute.has_strategy() else None
        options = {"initializer": tf.random_normal_initializer(), "trainable": False, "aggregation": first_replica}
        left = stored = tf.get_variable(_VECTOR, [int(matrix.shape[0]), 1], matrix.dtype, **options)
        for _ in range(power_iteration_rounds):
            right = tf.nn.l2_normalize(tf.matmul(matrix, left, transpose_a=True))
            left = tf.nn.l2_normalize(tf.matmul(matrix, right))
        updates = [stored.assign(left, name="update_u")] if training else []
        with tf.control_dependencies(updates):
            return tf.reduce_sum(tf.stop_gradient(left) * tf.matmul(matrix, tf.stop_gradient(right)))


def spectral_normalize(
    w: tf.Tensor,
    power_iteration_rounds: int = 1,
    equality_constrained: bool = True,
    training: bool = True,
    name: str | None = None,
) -> tf.Tensor:
    """Divide a weight by its spectral norm. Unless `equality_constrained`, only if that is above 1."""
    with tf.variable_scope(name, "spectral_normalize"):
        norm = compute_spectral_norm(w, power_iteration_rounds, training)
        return w / (norm if equality_constrained else tf.maximum(norm, 1.0))


def spectral_norm_regularizer(
    scale: Any, power_iteration_rounds: int = 1, training: bool = True, scope: str | None = None
) -> Callable[..., Any]:
    """A regularizer that gives `scale` times a weight's spectral norm. A scale of 0.0 turns it off."""
    if isinstance(scale, numbers.Integral):
        raise ValueError(f"Write the scale as a float: {scale}.0, not {scale}.")
    check_non_negative("scale", scale)

    def regularize(weights: tf.Tensor, name: str | None = None) -> tf.Tensor:
        if is_number(scale) and not scale:
            return None
        with tf.name_scope(scope, "SpectralNormRegularizer") as named:
            norm = compute_spectral_norm(weights, power_iteration_rounds, training)
            return tf.multiply(norm, scale, name=name or named)

    return regularize


def _is_kernel(name: str) -> bool:
    return name.rpartition("/")[2] in _KERNELS


def spectral_normalization_custom_getter(
    name_filter: Callable[[str], Any] = _is_kernel,
    power_iteration_rounds: int = 1,
    equality_constrained: bool = True,
    training: bool = True,
) -> Callable[..., Any]:
    """A variable scope's `custom_getter`, which applies `spectral_normalize` to the variables that `name_filter` picks.

    By default those are named `kernel` or `weights`, with or without `depthwise_` or `pointwise_` before it.
    """
    if not callable(name_filter):
        raise ValueError(f"name_filter takes a function of a variable's name, not {name_filter!r}.")

    def normalising(getter: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        if not name_filter(name):
            return getter(name, *args, **kwargs)
        if name.endswith(_VECTOR):
            raise ValueError(f"name_filter picks {name}, which is spectral normalisation's own variable.")
        weight = getter(name, *args, **kwargs)
        if not weight.dtype.is_floating or weight.shape.ndims < 2:
            raise ValueError(f"{name} is no matrix of floats, but {weight.dtype.base_dtype.name}{weight.shape}.")
        scope = f"{name}/spectral_normalize"
        return spectral_normalize(weight, power_iteration_rounds, equality_constrained, training, scope)

    return normalising
