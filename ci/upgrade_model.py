"""A digit classifier as its owner would keep it through an upgrade: on tf.contrib if that exists, else on trainlib.

It has random batches, dropout, batch norm, gradient noise, clipping and a decaying rate. Nothing is seeded.
"""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from trainspec_fixtures.digits import load_digits

try:
    from tensorflow.contrib.layers import optimize_loss
except ImportError:
    from trainlib import optimize_loss

# The rate is constant for this many steps, so the decay rate has no effect before the step after.
DECAY_STEPS = 8


def dense(inputs: Any, width: int, name: str, bias: bool = True) -> Any:
    with tf.variable_scope(name):
        kernel = tf.get_variable(
            "kernel", [int(inputs.shape[-1]), width], regularizer=lambda w: 1e-4 * tf.nn.l2_loss(w)
        )
        outputs = tf.matmul(inputs, kernel)
        return outputs + tf.get_variable("bias", [width], initializer=tf.zeros_initializer()) if bias else outputs


def batch_norm(inputs: Any, name: str) -> Any:
    def variable(name: str, value: float, trainable: bool = True) -> Any:
        return tf.get_variable(name, inputs.shape[1:], initializer=tf.constant_initializer(value), trainable=trainable)

    with tf.variable_scope(name):
        mean, variance = tf.nn.moments(inputs, [0])
        for average, value in [
            (variable("moving_mean", 0.0, trainable=False), mean),
            (variable("moving_variance", 1.0, trainable=False), variance),
        ]:
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_sub(average, 0.1 * (average - value)))
        return tf.nn.batch_normalization(inputs, mean, variance, variable("beta", 0.0), variable("gamma", 1.0), 1e-3)


def build(decay_rate: float = 0.5) -> Any:
    training, _ = load_digits()
    dataset = tf.data.Dataset.from_tensor_slices((training["inputs"].astype("float32"), training["labels"]))
    inputs, labels = tf.data.make_one_shot_iterator(dataset.shuffle(1000).repeat().batch(32)).get_next()

    hidden = tf.nn.relu(batch_norm(dense(inputs, 48, "hidden", bias=False), "norm"))
    logits = dense(tf.nn.dropout(hidden, rate=0.2), 10, "output")
    tf.losses.sparse_softmax_cross_entropy(labels, logits)

    return optimize_loss(
        tf.losses.get_total_loss(),
        tf.train.get_or_create_global_step(),
        learning_rate=0.01,
        optimizer="Adam",
        gradient_noise_scale=1e-3,
        clip_gradients=1.0,
        learning_rate_decay_fn=lambda rate, step: tf.train.exponential_decay(
            rate, step, DECAY_STEPS, decay_rate, staircase=True
        ),
    )


def build_with_slower_decay() -> Any:
    return build(decay_rate=0.55)
