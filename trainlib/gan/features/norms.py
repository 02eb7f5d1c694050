"""Normalisation in which an example does not depend on the rest of its batch."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from trainlib.gan.scopes import Scope

_ZEROS, _ONES = tf.zeros_initializer(), tf.ones_initializer()


def instance_norm(
    inputs: Any,
    center: bool = True,
    scale: bool = True,
    epsilon: float = 1e-6,
    activation_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: Any = None,
    outputs_collections: Any = None,
    trainable: bool = True,
    data_format: str = "NHWC",
    scope: Scope | None = None,
) -> tf.Tensor:
    """Normalise each channel of each example over its positions (Ulyanov et al., arXiv:1607.08022).

    `center` and `scale` add the variables `beta` and `gamma`, whose names are the keys of `param_initializers`.
    `data_format` is "NHWC" or "NCHW", for any rank. The result is added to `outputs_collections`.
    """
    inputs = tf.convert_to_tensor(inputs)
    if data_format not in ("NHWC", "NCHW"):
        raise ValueError(f'Unknown data_format {data_format!r}. Channels come last in "NHWC", and second in "NCHW".')
    channels = _axis(inputs, -1 if data_format == "NHWC" else 1)
    with tf.variable_scope(scope, "InstanceNorm", reuse=reuse):
        affine = _Affine(inputs, channels, center, scale, param_initializers or {}, trainable)
        positions = [axis for axis in range(1, inputs.shape.ndims) if axis != channels]
        mean, variance = tf.nn.moments(inputs, positions, keep_dims=True)
        outputs = affine(_standardised(inputs, mean, variance, epsilon))
        return _finished(outputs, activation_fn, outputs_collections)


def group_norm(
    inputs: Any,
    groups: int = 32,
    channels_axis: int = -1,
    reduction_axes: Sequence[int] = (-3, -2),
    center: bool = True,
    scale: bool = True,
    epsilon: float = 1e-6,
    activation_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: Any = None,
    outputs_collections: Any = None,
    trainable: bool = True,
    scope: Scope | None = None,
    mean_close_to_zero: bool = False,
) -> tf.Tensor:
    """Normalise each group of channels over `reduction_axes` (Wu and He, arXiv:1803.08494).

    `mean_close_to_zero` takes the variance in one pass, which loses digits if the mean is large. The other arguments
    are those of `instance_norm`.
    """
    inputs = tf.convert_to_tensor(inputs)
    channels, reduced = _axis(inputs, channels_axis), [_axis(inputs, axis) for axis in reduction_axes]
    count = _size(inputs, channels)
    if channels in reduced:
        raise ValueError(f"reduction_axes, {reduction_axes}, must not hold channels_axis, {channels_axis}.")
    if groups < 1 or count % groups:
        raise ValueError(f"{count} channels cannot be split into {groups} equal groups.")
    with tf.variable_scope(scope, "GroupNorm", reuse=reuse):
        affine, shape = _Affine(inputs, channels, center, scale, param_initializers or {}, trainable), tf.shape(inputs)
        grouped = tf.reshape(inputs, tf.concat([shape[:channels], [groups, count // groups], shape[channels + 1 :]], 0))
        axes = [channels + 1, *(axis + (axis > channels) for axis in reduced)]
        if mean_close_to_zero:
            mean, square = _mean_and_square(grouped, axes)
            moments = mean, square - tf.square(mean)
        else:
            moments = tf.nn.moments(grouped, axes, keep_dims=True)
        outputs = tf.reshape(_standardised(grouped, *moments, epsilon), shape)
        outputs.set_shape(inputs.shape)
        return _finished(affine(outputs), activation_fn, outputs_collections)


class VBN:
    """Virtual batch norm (Salimans et al., arXiv:1606.03498): each example is normalised as if it joined a fixed batch.

    Call the object on inputs whose shape is that of `reference_batch`, but for the batch size. `axis` is that of
    the channels, and `center` and `scale` add the variables `beta` and `gamma`.
    """

    def __init__(
        self,
        reference_batch: tf.Tensor,
        axis: int = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = _ZEROS,
        gamma_initializer: Any = _ONES,
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        trainable: bool = True,
        name: str | None = None,
        batch_axis: int = 0,
    ) -> None:
        self._reference = reference = tf.convert_to_tensor(reference_batch)
        channels, self._batch_axis, self._epsilon = _axis(reference, axis), _axis(reference, batch_axis), epsilon
        if channels == self._batch_axis:
            raise ValueError(f"Axis {channels} is given both for the channels (`axis`) and as `batch_axis`.")
        self._positions = [one for one in range(reference.shape.ndims) if one not in (channels, self._batch_axis)]
        with tf.variable_scope(name, "VBN"):
            initializers = {"beta": beta_initializer, "gamma": gamma_initializer}
            regularizers = {"beta": beta_regularizer, "gamma": gamma_regularizer}
            self._affine = _Affine(reference, channels, center, scale, initializers, trainable, regularizers)
            self._statistics = _mean_and_square(reference, [self._batch_axis, *self._positions])

    def reference_batch_normalization(self) -> tf.Tensor:
        """The reference batch, under plain batch norm."""
        return self._normalised(self._reference, *self._statistics)

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        inputs, expected = tf.convert_to_tensor(inputs), self._reference.shape.as_list()
        expected[self._batch_axis] = None
        inputs.shape.assert_is_compatible_with(expected)
        share = 1 / (tf.cast(tf.shape(self._reference)[self._batch_axis], inputs.dtype) + 1)
        own = _mean_and_square(inputs, self._positions)
        return self._normalised(inputs, *(share * one + (1 - share) * all_ for one, all_ in zip(own, self._statistics)))

    def _normalised(self, inputs: tf.Tensor, mean: tf.Tensor, square: tf.Tensor) -> tf.Tensor:
        return self._affine(_standardised(inputs, mean, square - tf.square(mean), self._epsilon))


class _Affine:
    """`gamma` times the input, plus `beta`, by channel."""

    def __init__(
        self,
        like: tf.Tensor,
        channels: int,
        center: bool,
        scale: bool,
        initializers: Mapping[str, Any],
        trainable: bool,
        regularizers: Mapping[str, Any] = {},
    ) -> None:
        def variable(name: str, usual: Any) -> tf.Tensor:
            settings = initializers.get(name, usual), regularizers.get(name), trainable
            return tf.get_variable(name, [_size(like, channels)], like.dtype.base_dtype, *settings)

        self._shape = [-1] + [1] * (like.shape.ndims - 1 - channels)
        self._beta = variable("beta", _ZEROS) if center else None
        self._gamma = variable("gamma", _ONES) if scale else None

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        scaled = inputs if self._gamma is None else inputs * tf.reshape(self._gamma, self._shape)
        return scaled if self._beta is None else scaled + tf.reshape(self._beta, self._shape)


def _axis(tensor: tf.Tensor, axis: int) -> int:
    rank = tensor.shape.ndims
    if rank is None or not -rank <= axis < rank:
        raise ValueError(f"Axis {axis} is out of range for the shape {tensor.shape}, or that has an undefined rank.")
    return int(axis % rank)


def _size(tensor: tf.Tensor, channels: int) -> int:
    size = tensor.shape.as_list()[channels]
    if size is None:
        raise ValueError(f"The shape {tensor.shape} has an undefined number of channels, on axis {channels}.")
    return int(size)


def _mean_and_square(values: tf.Tensor, axes: Sequence[int]) -> tuple[tf.Tensor, tf.Tensor]:
    """Summed in float32 at least."""
    wide = tf.cast(values, tf.float32) if values.dtype.size < 4 else values
    mean, square = (tf.cast(tf.reduce_mean(one, axes, keepdims=True), values.dtype) for one in (wide, tf.square(wide)))
    return mean, square


def _standardised(inputs: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, epsilon: float) -> tf.Tensor:
    return (inputs - mean) * tf.rsqrt(variance + epsilon)


def _finished(outputs: tf.Tensor, activation_fn: Any, collections: Any) -> tf.Tensor:
    outputs = activation_fn(outputs) if activation_fn else outputs
    tf.add_to_collections(collections or [], outputs)
    return outputs
