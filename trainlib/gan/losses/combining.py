"""Adds an adversarial loss to a task's own loss."""

from __future__ import annotations

from typing import Sequence

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Scalar, as_dtype, is_number
from trainlib.core.gradients import global_norm


def _gradient_norm(loss: tf.Tensor, variables: Sequence[tf.Variable]) -> tf.Tensor:
    gradients = [gradient for gradient in tf.gradients(loss, variables) if gradient is not None]
    return tf.cast(global_norm(gradients), loss.dtype) if gradients else tf.zeros([], loss.dtype)


def _mean_per_example(loss: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(loss, list(range(1, loss.shape.ndims)))


def combine_adversarial_loss(
    main_loss: tf.Tensor,
    adversarial_loss: tf.Tensor,
    weight_factor: Scalar | None = None,
    gradient_ratio: Scalar | None = None,
    gradient_ratio_epsilon: float = 1e-6,
    variables: Sequence[tf.Variable] | None = None,
    scalar_summaries: bool = True,
    gradient_summaries: bool = True,
    scope: str | None = None,
) -> tf.Tensor:
    """main_loss + c * adversarial_loss, with no gradient through c.

    c is `weight_factor`, or else it makes the main loss's gradient `gradient_ratio` times as long as the
    adversarial term's, over `variables` (all trainable ones by default). Either option at 0 gives the main loss
    alone. Losses of different shapes are first averaged for each example.
    """
    if (weight_factor is None) == (gradient_ratio is None):
        raise ValueError("Give exactly one of weight_factor and gradient_ratio.")
    with tf.name_scope(scope, "adversarial_loss"):
        if not main_loss.shape.is_compatible_with(adversarial_loss.shape):
            if not main_loss.shape[:1].is_compatible_with(adversarial_loss.shape[:1]):
                raise ValueError(f"The losses differ in batch size: {main_loss.shape} and {adversarial_loss.shape}.")
            main_loss, adversarial_loss = _mean_per_example(main_loss), _mean_per_example(adversarial_loss)
        losses = {"main_loss": main_loss, "adversarial_loss": adversarial_loss}
        variables = tf.trainable_variables() if variables is None else list(variables)
        norms = {}
        for name, loss in losses.items():
            if gradient_summaries or gradient_ratio is not None:
                norms[name] = _gradient_norm(loss, variables)
            if scalar_summaries:
                tf.summary.scalar(name, tf.reduce_mean(loss))
            if gradient_summaries:
                tf.summary.scalar(f"{name}_gradients", norms[name])

        given = gradient_ratio if weight_factor is None else weight_factor
        if is_number(given) and given == 0:
            return main_loss
        coefficient = as_dtype(given, main_loss.dtype)
        if weight_factor is None:
            coefficient = tf.div_no_nan(
                norms["main_loss"], (norms["adversarial_loss"] + gradient_ratio_epsilon) * coefficient
            )
            tf.summary.scalar("adversarial_coefficient", coefficient)
        return main_loss + tf.stop_gradient(coefficient) * adversarial_loss
