"""Train a GAN to draw points from a tilted Gaussian, and plot its samples beside the real ones.

    python examples/train_gan.py runs/gan

The picture goes to samples.png in that folder, and needs matplotlib.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from matplotlib.figure import Figure

import trainlib
import trainlib.gan as tfgan

MEAN = np.array([2.0, -1.0], np.float32)
COVARIANCE = np.array([[1.0, 0.6], [0.6, 0.5]], np.float32)
BATCH_SIZE = 256


def dense(inputs: Any, units: int, name: str) -> Any:
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [inputs.shape[1], units])
        return tf.matmul(inputs, kernel) + tf.get_variable("bias", [units], initializer=tf.zeros_initializer())


def generator(noise: Any) -> Any:
    return dense(noise, 2, "output")


def discriminator(points: Any, _noise: Any) -> Any:
    return dense(tf.nn.leaky_relu(dense(points, 64, "hidden")), 1, "output")


def noise(count: int) -> Any:
    return tf.random_normal([count, 4])


def real_points(count: int) -> Any:
    return MEAN + tf.matmul(tf.random_normal([count, 2]), np.linalg.cholesky(COVARIANCE).T)


def build(iterations: int = 4000) -> tfgan.GANTrainOps:
    tf.set_random_seed(0)
    model = tfgan.gan_model(generator, discriminator, real_points(BATCH_SIZE), noise(BATCH_SIZE))
    loss = tfgan.gan_loss(
        model, tfgan.losses.least_squares_generator_loss, tfgan.losses.least_squares_discriminator_loss
    )
    # At a constant learning rate the two networks circle each other for ever.
    step = tf.train.get_or_create_global_step()
    learning_rate = tf.train.polynomial_decay(0.01, step, iterations, end_learning_rate=1e-4)
    return tfgan.gan_train_ops(model, loss, *(tf.train.AdamOptimizer(learning_rate, beta1=0.5) for _ in range(2)))


def sample(logdir: str, count: int = 4000) -> tuple[Any, Any]:
    """Real points, and points from the saved generator."""
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(1)
        with tf.variable_scope("Generator"):
            generated = generator(noise(count))
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(logdir))
        return session.run((real_points(count), generated))


def plot(real: Any, generated: Any, path: str) -> None:
    figure = Figure(figsize=(8, 3.6), tight_layout=True)
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, title, points in zip(panels, ("Real", "Generated"), (real, generated)):
        axes.scatter(*points.T, s=4, alpha=0.3, linewidths=0)
        axes.set(title=title, xlabel="x", ylabel="y", aspect="equal")
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logdir", help="where checkpoints, summaries and the picture go")
    parser.add_argument("--iterations", type=int, default=4000)
    options = parser.parse_args(arguments)

    with tf.Graph().as_default():
        tfgan.gan_train(
            build(options.iterations),
            options.logdir,
            get_hooks_fn=tfgan.get_sequential_train_hooks(tfgan.GANTrainSteps(1, 3)),
            hooks=[tf.train.StopAtStepHook(last_step=options.iterations), trainlib.ProgressHook()],
        )
    real, generated = sample(options.logdir)
    for name, mean, covariance in [("wanted", MEAN, COVARIANCE), ("got", generated.mean(0), np.cov(generated.T))]:
        mean, covariance = (np.round(value.astype(float), 2).tolist() for value in (mean, covariance))
        print(f"{name}: mean {mean}, covariance {covariance}")
    picture = os.path.join(options.logdir, "samples.png")
    plot(real, generated, picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
