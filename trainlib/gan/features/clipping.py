"""Weight clipping, as the first Wasserstein GAN has it (Arjovsky et al., arXiv:1701.07875)."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core._tf import as_variable
from trainlib.core.arguments import Scalar, is_number


def clip_discriminator_weights(optimizer: tf.train.Optimizer, model: Any, weight_clip: Scalar) -> Any:
    """`clip_variables`, for a GAN model's discriminator."""
    return clip_variables(optimizer, model.discriminator_variables, weight_clip)


def clip_variables(optimizer: tf.train.Optimizer, variables: Iterable[tf.Variable], weight_clip: Scalar) -> Any:
    """Wrap an optimizer, so that each update leaves every entry of these variables within ±`weight_clip`."""
    entrywise: dict[Any, list[int]] = {one.ref() if hasattr(one, "ref") else one: [] for one in variables}
    return VariableClippingOptimizer(optimizer, entrywise, weight_clip, True, colocate_clip_ops_with_vars=True)


class VariableClippingOptimizer(tf.train.Optimizer):
    """After each update of `opt`, limits the L2 norms of the variables that it has updated.

    Args:
        opt: The optimizer to wrap.
        vars_to_clip_dims: For each variable, the axes that a norm is taken over. With none, each entry is clipped.
        max_norm: The limit.
        use_locking: Lock a variable while it is clipped.
        colocate_clip_ops_with_vars: Compute the norms on the variables' devices.
        name: Of the name scope.
    """

    def __init__(
        self,
        opt: tf.train.Optimizer,
        vars_to_clip_dims: Mapping[Any, Sequence[int]],
        max_norm: Scalar,
        use_locking: bool = False,
        colocate_clip_ops_with_vars: bool = False,
        name: str = "VariableClipping",
    ) -> None:
        if not (tf.is_tensor(max_norm) or (is_number(max_norm) and max_norm > 0)):
            raise ValueError(f"The limit of the weights must be positive, not {max_norm!r}.")
        super().__init__(use_locking, name)
        self._opt, self._max_norm, self._colocates = opt, max_norm, colocate_clip_ops_with_vars
        self._axes = {id(as_variable(variable)): list(axes) for variable, axes in vars_to_clip_dims.items()}

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.compute_gradients(*args, **kwargs)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.get_slot(*args, **kwargs)

    def get_slot_names(self, *args: Any, **kwargs: Any) -> Any:
        return self._opt.get_slot_names(*args, **kwargs)

    def variables(self) -> Any:
        return self._opt.variables()

    def apply_gradients(
        self, grads_and_vars: Any, global_step: tf.Variable | None = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        with tf.name_scope(name, self.get_name()) as scope:
            update = self._opt.apply_gradients(pairs, global_step=global_step)
            with tf.control_dependencies([update]):
                clips = [self._clip(g, v) for g, v in pairs if g is not None and id(v) in self._axes]
            return tf.group(update, *clips, name=scope)

    def _clip(self, gradient: tf.Tensor | tf.IndexedSlices, variable: tf.Variable) -> Any:
        axes, rank = self._axes[id(variable)], variable.shape.ndims
        # Of a table, only the rows that have a gradient are read.
        is_by_row = isinstance(gradient, tf.IndexedSlices) and all(axis % rank for axis in axes)
        rows = tf.unique(gradient.indices)[0] if is_by_row else None
        with tf.colocate_with(variable) if self._colocates else contextlib.nullcontext():
            values = tf.gather(variable, rows) if is_by_row else variable.read_value()
            limit = tf.cast(self._max_norm, values.dtype.base_dtype)
            clipped = tf.clip_by_norm(values, limit, axes) if axes else tf.clip_by_value(values, -limit, limit)
        # As a difference, so that another worker's update in between is not undone.
        if is_by_row:
            return tf.scatter_sub(variable, rows, values - clipped, use_locking=self._use_locking)
        return tf.assign_sub(variable, values - clipped, use_locking=self._use_locking)
