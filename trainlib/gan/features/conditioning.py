"""Conditioning a layer's output on a label or on another tensor."""

from __future__ import annotations

import tensorflow.compat.v1 as tf


def condition_tensor(tensor: tf.Tensor, conditioning: tf.Tensor) -> tf.Tensor:
    """Add a learnt linear map of `conditioning`. Both have the batch on their first axis, and known other axes."""
    width, depth = _example_size(tensor), _example_size(conditioning)
    if conditioning.shape.ndims < 2:
        raise ValueError(f"conditioning needs a row for each example, so at least 2D, unlike {conditioning.shape}.")
    # Named and numbered as one of tf.layers' dense layers, without needing Keras 2.
    with tf.variable_scope(None, "dense"):
        kernel = tf.get_variable("kernel", [depth, width], conditioning.dtype, tf.glorot_uniform_initializer())
        bias = tf.get_variable("bias", [width], conditioning.dtype, tf.zeros_initializer())
        mapped = tf.matmul(tf.reshape(conditioning, [-1, depth]), kernel) + bias
    if conditioning.shape.as_list()[0] != 1 and not tensor.shape[:1].is_compatible_with(conditioning.shape[:1]):
        raise ValueError(f"tensor and conditioning differ in their batch size: {tensor.shape}, {conditioning.shape}.")
    return tensor + tf.reshape(mapped, [-1, *tensor.shape.as_list()[1:]])


def condition_tensor_from_onehot(tensor: tf.Tensor, one_hot_labels: tf.Tensor, embedding_size: int = 256) -> tf.Tensor:
    """`condition_tensor`, on a learnt embedding of the labels, which have the shape [batch, classes]."""
    one_hot_labels.shape.assert_has_rank(2)
    table = tf.get_variable("embedding", [_example_size(one_hot_labels), embedding_size])
    return condition_tensor(tensor, tf.nn.embedding_lookup(table, tf.argmax(one_hot_labels, 1)))


def _example_size(tensor: tf.Tensor) -> int:
    tensor.shape[1:].assert_is_fully_defined()
    return int(tensor.shape[1:].num_elements())
