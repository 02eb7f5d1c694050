"""Train on the handwritten digits with decay, clipping and batch norm. Run it again, and it resumes."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import trainlib
from trainspec_fixtures.digits import load_digits

BATCH_SIZE = 64
TRAINING, HELD_OUT = load_digits()


def dense(name: str, x: Any, units: int) -> Any:
    kernel = tf.get_variable(f"{name}/kernel", [x.shape[1], units], initializer=tf.glorot_uniform_initializer(seed=1))
    return tf.matmul(x, kernel) + tf.get_variable(f"{name}/bias", [units], initializer=tf.zeros_initializer())


def batch_norm(x: Any, is_training: bool) -> Any:
    moving = [
        tf.get_variable(name, initializer=tf.fill(x.shape[1:], start), trainable=False)
        for name, start in [("moving_mean", 0.0), ("moving_variance", 1.0)]
    ]
    statistics = tf.nn.moments(x, [0]) if is_training else moving
    if is_training:
        for average, value in zip(moving, statistics):
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_sub(average, 0.1 * (average - value)))
    return tf.nn.batch_normalization(x, *statistics, offset=None, scale=None, variance_epsilon=1e-3)


def classify(images: Any, is_training: bool) -> Any:
    with tf.variable_scope("digits", reuse=tf.AUTO_REUSE):
        return dense("output", batch_norm(tf.nn.relu(dense("hidden", images, 128)), is_training), 10)


def build() -> Any:
    step = tf.train.get_or_create_global_step()
    # The batch depends on the step alone, so a resumed run sees the same data as an uninterrupted one.
    samples = tf.random.stateless_uniform([BATCH_SIZE], tf.stack([step, 0]))
    indices = tf.cast(samples * len(TRAINING["labels"]), tf.int32)
    logits = classify(tf.gather(TRAINING["inputs"], indices), is_training=True)
    loss = tf.losses.sparse_softmax_cross_entropy(tf.gather(TRAINING["labels"], indices), logits)
    decay = trainlib.create_learning_rate_decay_fn("exponential_decay", 300, 0.5, min_learning_rate=1e-4)
    return trainlib.optimize_loss(loss, step, 0.01, "Adam", clip_gradients=1.0, learning_rate_decay_fn=decay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logdir", default="runs/digits")
    parser.add_argument("--steps", type=int, default=1000, help="how many more steps to train")
    arguments = parser.parse_args()

    with tf.Graph().as_default():
        train_op = build()
        predictions = tf.argmax(classify(tf.constant(HELD_OUT["inputs"]), is_training=False), 1)
        final = tf.train.FinalOpsHook([tf.train.get_global_step(), predictions])
        hooks = [tf.train.StopAtStepHook(num_steps=arguments.steps), trainlib.ProgressHook(), final]
        trainlib.train(train_op, arguments.logdir, hooks=hooks)
    step, predicted = final.final_ops_values
    accuracy = np.mean(predicted == HELD_OUT["labels"])
    print(f"Steps {step - arguments.steps + 1} to {step}: held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
