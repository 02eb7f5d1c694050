"""Shares a batch out among a strategy's replicas, and combines what they compute."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Sequence

import numpy as np
import tensorflow as tf

from trainlib.core import _tf
from trainlib.core.arguments import Batch
from trainlib.core.gradients import map_values


class Replicas:
    """Those of the strategy whose scope this is made in. Every worker reads the whole batch, and takes its share."""

    def __init__(self) -> None:
        self.strategy = tf.distribute.get_strategy()
        self.are_distributed = tf.distribute.has_strategy()
        self.is_chief = not self.are_distributed or bool(self.strategy.extended.should_checkpoint)
        if isinstance(self.strategy, tf.distribute.MirroredStrategy):
            _tf.share_collective_keys(self.strategy)
        replicas = self.strategy.num_replicas_in_sync
        self.span_workers = replicas > 1 and replicas > len(self.strategy.extended.worker_devices)
        self._gather = tf.function(lambda row: self.strategy.gather(self.strategy.run(tf.identity, [row]), 0))

    def on_first_device(self) -> ContextManager[object]:
        """Where `mean` leaves its results."""
        return tf.device(self.strategy.extended.worker_devices[0]) if self.are_distributed else contextlib.nullcontext()

    def mean(self, function: Callable[[Any], tuple[Any, tf.Tensor]], batch: Batch) -> tuple[Any, tf.Tensor]:
        """`function(share)` gives a list of means and their weight. Return those of the whole batch."""
        if not self.are_distributed:
            return function(batch)

        def summed(share: Batch, counts: tf.Tensor) -> list[Any]:
            means, weight = function(share)
            parts = [weight * counts, *(times(mean, weight * counts) for mean in means)]
            # A collective in a loop must keep its shape, and a sparse gradient's changes with the batch.
            return _summed_over_replicas(list(map(_dense, parts)) if self.span_workers else parts)

        with _tf.keras_losses_undivided(), _tf.seeds_differing_by_replica():
            sums = self.strategy.run(summed, self._shares_of(batch))
        with self.on_first_device():
            weight, *totals = map(_joined, zip(*self.strategy.experimental_local_results(sums)))
        return [over(total, weight) for total in totals], weight

    def _shares_of(self, batch: Batch) -> tuple[Any, tf.Tensor]:
        if any(isinstance(column, tf.distribute.DistributedValues) for column in tf.nest.flatten(batch)):
            return batch, tf.constant(1.0, tf.float64)
        size, count = batch_size_of(batch), self.strategy.num_replicas_in_sync

        def share(context: tf.distribute.experimental.ValueContext) -> tuple[Any, tf.Tensor]:
            start, end = ((size * (context.replica_id_in_sync_group + edge) + count - 1) // count for edge in (0, 1))
            # Some layers cannot take an empty batch, and a synchronized one must see each example equally often.
            # So with too few examples, every replica runs them all, and only the first counts.
            is_short = size < count
            own = slice(tf.where(is_short, 0, start), tf.where(is_short, size, end))
            columns = tf.nest.map_structure(lambda column: column if column.shape.rank == 0 else column[own], batch)
            return columns, tf.cast(~is_short | (context.replica_id_in_sync_group == 0), tf.float64)

        return self.strategy.experimental_distribute_values_from_function(share)

    def exchange(self, numbers: Sequence[int]) -> np.ndarray:
        """Wait for every worker's numbers, and return them as rows. The chief's comes first."""
        if not self.span_workers:
            return np.array([numbers], np.int64)
        with _tf.outside_any_strategy():
            return np.array(self._gather(tf.constant([numbers], tf.int64)))

    def common_seed(self) -> int:
        """It follows from the chief's global seed."""
        return int(self.exchange([int(tf.random.uniform([], 0, 2**31, tf.int64))])[0, 0])

    def text_of_the_chief(self, text: str) -> str:
        size = self.exchange([len(text.encode())])[0, 0] + 1
        return bytes(self.exchange(list(text.encode().ljust(size)[:size]))[0, :-1].tolist()).decode()


def _summed_over_replicas(parts: list[tf.Tensor | None]) -> list[tf.Tensor | None]:
    """The dense ones, by the strategy's all-reduce. That packs tensors together, so each type goes on its own."""
    sums = list(parts)
    for dtype in (tf.float32, tf.float64):
        places = [place for place, part in enumerate(parts) if isinstance(part, tf.Tensor) and part.dtype == dtype]
        if places:
            totals = tf.distribute.get_replica_context().all_reduce("SUM", [parts[place] for place in places])
            for place, total in zip(places, totals):
                sums[place] = total
    return sums


def _dense(part: tf.Tensor | tf.IndexedSlices | None) -> tf.Tensor | None:
    return None if part is None else tf.convert_to_tensor(part)


def _joined(copies: Sequence[tf.Tensor | tf.IndexedSlices | None]) -> tf.Tensor | tf.IndexedSlices | None:
    """The local replicas' sparse gradients as one. Their dense ones have been summed already."""
    if not isinstance(copies[0], tf.IndexedSlices):
        return copies[0]
    values, indices = (tf.concat([getattr(one, part) for one in copies], 0) for part in ("values", "indices"))
    return tf.IndexedSlices(values, indices, copies[0].dense_shape)


def relative_to_all_replicas(weight: tf.Tensor) -> tf.Tensor:
    """A share's weight over the mean of all."""
    return tf.math.divide_no_nan(weight, tf.distribute.get_replica_context().all_reduce("MEAN", weight))


def batch_size_of(batch: Batch) -> tf.Tensor:
    columns = [column for column in tf.nest.flatten(batch) if column is not None and column.shape.rank != 0]
    return tf.shape(columns[0])[0] if columns else tf.constant(1)


def _widely(operation: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], value: Any, weight: tf.Tensor) -> Any:
    """In float32 at least, since a weighted sum of 16-bit numbers would overflow or be rounded."""
    return map_values(lambda x: operation(tf.cast(x, wide(x.dtype)), tf.cast(weight, wide(x.dtype))), value)


def wide(dtype: tf.DType) -> Any:
    return tf.float64 if dtype == tf.float64 else tf.float32


# What has no weight counts for nothing, even if its mean is 0 / 0.
times = functools.partial(_widely, lambda x, weight: tf.math.multiply_no_nan(x, weight))
over = functools.partial(_widely, lambda x, weight: tf.math.divide_no_nan(x, weight))
