"""Batches of sequences of like length, from queues. `tf.data` has its own function of this name."""

from __future__ import annotations

import functools
import numbers
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import graph_mode_only

_CLOSED = (tf.errors.OutOfRangeError, tf.errors.CancelledError)


@graph_mode_only
def bucket_by_sequence_length(
    input_length: Any,
    tensors: Any,
    batch_size: Any,
    bucket_boundaries: Sequence[int],
    num_threads: int = 1,
    capacity: int = 32,
    bucket_capacities: Sequence[int] | None = None,
    shapes: Sequence[Any] | None = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    keep_input: Any = True,
    shared_name: str | None = None,
    name: str | None = None,
) -> tuple[tf.Tensor, Any]:
    """Return a batch's lengths and tensors, all from one bucket. Queue runners fill the buckets.

    Args:
        input_length: The length of one example.
        tensors: The example: a list or a dict of tensors, which may be sparse. The result has the same form.
        batch_size: One for all buckets, or a list with one for each.
        bucket_boundaries: Increasing lengths. Each is the least length of another bucket.
        num_threads: How many read examples.
        capacity: The most finished batches to hold, and by default the most examples in a bucket.
        bucket_capacities: The latter, for each bucket.
        shapes: Of the tensors, in the order of a dict's sorted keys. By default, their static ones.
        dynamic_pad: Pad unknown dimensions to the longest in the batch, with zeros or empty strings.
        allow_smaller_final_batch: When the input ends, give what is left in each bucket.
        keep_input: Whether to keep the example.
        shared_name: For queues that several sessions share.
        name: Of the name scope.
    """
    _check_boundaries(bucket_boundaries)
    count = len(bucket_boundaries) + 1
    sizes = _for_each_bucket("batch_size", batch_size, count)
    limits = capacity if bucket_capacities is None else bucket_capacities
    capacities = _for_each_bucket("bucket_capacities", limits, count)
    given = [tensors[key] for key in sorted(tensors)] if isinstance(tensors, dict) else list(tensors)
    with tf.name_scope(name, "bucket_by_sequence_length"):
        length = tf.convert_to_tensor(input_length, tf.int32)
        dense = [tf.serialize_sparse(one) if _is_sparse(one) else tf.convert_to_tensor(one) for one in given]
        example = [length, *dense]
        example_shapes = _shapes(example, shapes, dynamic_pad)
        kind = functools.partial(tf.PaddingFIFOQueue if dynamic_pad else tf.FIFOQueue, shapes=example_shapes)
        dtypes = [tensor.dtype for tensor in example]
        buckets = [
            kind(most, dtypes, shared_name=shared_name and f"{shared_name}_{index}", name=f"bucket_queue_{index}")
            for index, most in enumerate(capacities)
        ]
        batches = tf.FIFOQueue(capacity, dtypes, shared_name=shared_name, name="top_queue")

        chosen = tf.QueueBase.from_list(tf.reduce_sum(tf.cast(length >= list(bucket_boundaries), tf.int32)), buckets)
        sort = tf.cond(tf.convert_to_tensor(keep_input, tf.bool), lambda: chosen.enqueue(example), tf.no_op)
        _add_runner([sort] * num_threads, buckets)
        taken = [(one.dequeue_up_to if allow_smaller_final_batch else one.dequeue_many) for one in buckets]
        _add_runner([batches.enqueue(take(size)) for take, size in zip(taken, sizes)], [batches])
        tf.summary.scalar(f"fraction_of_{capacity}_full", tf.cast(batches.size(), tf.float32) / capacity)

        lengths, *batch = batches.dequeue()
        is_fixed = not allow_smaller_final_batch and not isinstance(batch_size, (list, tuple))
        size_if_known = tf.get_static_value(tf.convert_to_tensor(batch_size)) if is_fixed else None
        for tensor, shape in zip([lengths, *batch], example_shapes):
            tensor.set_shape(tf.TensorShape([size_if_known]).concatenate(shape))
        batch = [
            tf.deserialize_many_sparse(new, old.dtype) if _is_sparse(old) else new for old, new in zip(given, batch)
        ]
    return lengths, dict(zip(sorted(tensors), batch)) if isinstance(tensors, dict) else batch


def _is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, tf.SparseTensor)


def _check_boundaries(boundaries: Any) -> None:
    if not isinstance(boundaries, (list, tuple)) or not all(isinstance(one, numbers.Integral) for one in boundaries):
        raise TypeError(f"bucket_boundaries must be a list of whole numbers, not {boundaries!r}.")
    if not boundaries or sorted(set(boundaries)) != list(boundaries):
        raise ValueError(f"bucket_boundaries must hold at least one length, and increase, unlike {boundaries!r}.")


def _for_each_bucket(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} needs {count} entries, one more than bucket_boundaries, and has {len(values)}.")
    return values


def _shapes(example: list[tf.Tensor], given: Sequence[Any] | None, dynamic_pad: bool) -> list[Any]:
    shapes = [tensor.shape for tensor in example] if given is None else [[], *given]
    if len(shapes) != len(example):
        raise ValueError(f"shapes needs {len(example) - 1} entries, one for each tensor, and has {len(shapes) - 1}.")
    shapes = [tf.TensorShape([] if tensor is example[0] else shape) for tensor, shape in zip(example, shapes)]
    for tensor, shape in zip(example, shapes):
        if shape.ndims is None or not (dynamic_pad or shape.is_fully_defined()):
            raise ValueError(
                f"{tensor.name} has the shape {shape}. Give `shapes`, or for a known rank, dynamic_pad=True."
            )
    return shapes


def _add_runner(fills: list[Any], queues: list[Any]) -> None:
    """It closes the queues when all that fills them has ended."""
    close, cancel = (tf.group([queue.close(cancel) for queue in queues]) for cancel in (False, True))
    tf.train.add_queue_runner(tf.train.QueueRunner(queues[0], fills, close, cancel, _CLOSED))
