"""Hands tensors to Python, at once or whenever the function that is being traced runs."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import tensorflow as tf

from trainspec.watch import summaries
from trainspec.watch.recorders.watcher import Watcher


class Taps:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def is_tappable(self) -> bool:
        """Not a session's graph, whose seeds would change with a new op. Of replicas, the first speaks for all."""
        replica = getattr(tf.distribute.get_replica_context(), "_replica_id_in_sync_group", 0)
        is_eager = tf.compat.v1.executing_eagerly_outside_functions()
        return is_eager and not (isinstance(replica, int) and replica) and not self._watcher.is_muted

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def summary(self, value: tf.Tensor, size: int) -> tf.Tensor:
        """As `summaries.summary` without the sums, made in the graph so that the tensor is not copied."""
        flat = tf.reshape(_dense(value), [-1])
        flat = flat if flat.dtype in (tf.float32, tf.float64) else tf.cast(flat, tf.float32)
        sample = tf.gather(flat, summaries.positions(size))
        return tf.cast(tf.concat([tf.sqrt(2 * tf.nn.l2_loss(flat))[None], sample], 0), tf.float64)

    def tap(self, function: Callable[[list[np.ndarray]], None], values: Sequence[tf.Tensor]) -> None:
        def guarded(*arrays: np.ndarray) -> list[np.ndarray]:
            if not self._watcher.is_over:
                with self._watcher.guard():
                    function([np.asarray(array) for array in arrays])
            return []

        tensors = [_dense(value) for value in values]
        if tf.executing_eagerly():
            guarded(*(tensor._numpy() for tensor in tensors))
        else:
            # A function runs the ops that have side effects in the order in which they were made.
            with tf.device("/CPU:0"):
                tf.numpy_function(guarded, tensors, [])


def _dense(value: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if isinstance(value, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(value.values, value.indices, value.dense_shape[0])
    return tf.convert_to_tensor(value)
