"""GAN losses on tensors. Below, r and g are the discriminator's outputs on real and on generated data.

After its own arguments, each loss under `@_loss` takes the `scope`, `loss_collection` and `reduction` of
`tf.compat.v1.losses`, and `add_summaries`. `help` shows the whole signature.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, List, Sequence, Tuple

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Scalar, as_dtype
from trainlib.gan.losses.combining import combine_adversarial_loss as combine_adversarial_loss
from trainlib.gan.scopes import Scope, network

LOSSES = tf.GraphKeys.LOSSES
MEAN = tf.losses.Reduction.SUM_BY_NONZERO_WEIGHTS
_OPTIONS = {"scope": None, "loss_collection": LOSSES, "reduction": MEAN, "add_summaries": False}
Loss = Callable[..., tf.Tensor]
# Elementwise losses with their weights. Of two, the first is on real data and the second on generated data.
Terms = List[Tuple[tf.Tensor, Scalar]]


def _loss(name: str, tag: str, in_scope: bool = True, combine: Loss = tf.add) -> Callable[[Callable[..., Terms]], Loss]:
    """Make a loss of a formula, with TF-GAN's name scope and its summary tag, which may lie outside that scope."""
    tags = [tag]
    if tag.startswith("discriminator"):
        tags += [tag.replace("_", "_real_", 1), tag.replace("_", "_gen_", 1)]

    def decorate(formula: Callable[..., Terms]) -> Loss:
        own = list(inspect.signature(formula).parameters.values())
        shared = [inspect.Parameter(option, own[0].kind, default=value) for option, value in _OPTIONS.items()]
        signature = inspect.Signature(sorted(own + shared, key=lambda parameter: parameter.kind))

        @functools.wraps(formula)
        def loss_fn(*args: Any, **kwargs: Any) -> tf.Tensor:
            given = signature.bind(*args, **kwargs).arguments
            scope, collection, reduction, add_summaries = (given.pop(*option) for option in _OPTIONS.items())
            with contextlib.ExitStack() as stack:
                stack.enter_context(tf.name_scope(scope, name))
                terms = [tf.losses.compute_weighted_loss(*term, None, None, reduction) for term in formula(**given)]
                loss = functools.reduce(combine, terms)
                if not in_scope:
                    stack.close()
                if add_summaries:
                    _summarize(**dict(zip(tags, [loss, *terms])))
            tf.losses.add_loss(loss, collection)
            return loss

        vars(loss_fn)["__signature__"] = signature
        return loss_fn

    return decorate


def _summarize(**losses: tf.Tensor) -> None:
    for tag, loss in losses.items():
        tf.summary.scalar(tag, tf.reduce_mean(loss))


def _log_loss(logits: tf.Tensor, label: float) -> tf.Tensor:
    logits = tf.convert_to_tensor(logits)
    return tf.nn.sigmoid_cross_entropy_with_logits(labels=tf.ones_like(logits) * label, logits=logits)


def _class_loss(logits: tf.Tensor, one_hot_labels: tf.Tensor, smoothing: float = 0.0) -> tf.Tensor:
    logits = tf.convert_to_tensor(logits)
    labels = as_dtype(one_hot_labels, logits.dtype)
    labels = labels * (1 - smoothing) + smoothing / tf.cast(tf.shape(labels)[-1], labels.dtype)
    return tf.nn.softmax_cross_entropy_with_logits_v2(tf.stop_gradient(labels), logits)


@_loss("generator_wasserstein_loss", "generator_wass_loss")
def wasserstein_generator_loss(discriminator_gen_outputs: tf.Tensor, weights: Scalar = 1.0) -> Terms:
    """-g (arXiv:1701.07875)."""
    return [(tf.negative(discriminator_gen_outputs), weights)]


wasserstein_hinge_generator_loss = wasserstein_generator_loss


@_loss("discriminator_wasserstein_loss", "discriminator_wass_loss", combine=lambda r, g: g - r)
def wasserstein_discriminator_loss(
    discriminator_real_outputs: tf.Tensor,
    discriminator_gen_outputs: tf.Tensor,
    real_weights: Scalar = 1.0,
    generated_weights: Scalar = 1.0,
) -> Terms:
    """g - r."""
    return [(discriminator_real_outputs, real_weights), (discriminator_gen_outputs, generated_weights)]


@_loss("discriminator_wasserstein_hinge_loss", "discriminator_wass_hinge_loss")
def wasserstein_hinge_discriminator_loss(
    discriminator_real_outputs: tf.Tensor,
    discriminator_gen_outputs: tf.Tensor,
    real_weights: Scalar = 1.0,
    generated_weights: Scalar = 1.0,
    real_hinge: float = 1.0,
    generated_hinge: float = 1.0,
) -> Terms:
    """max(0, real_hinge - r) + max(0, generated_hinge + g)."""
    real = tf.nn.relu(real_hinge - discriminator_real_outputs)
    generated = tf.nn.relu(generated_hinge + discriminator_gen_outputs)
    return [(real, real_weights), (generated, generated_weights)]


@_loss("discriminator_minimax_loss", "discriminator_minimax_loss")
def minimax_discriminator_loss(
    discriminator_real_outputs: tf.Tensor,
    discriminator_gen_outputs: tf.Tensor,
    label_smoothing: float = 0.25,
    real_weights: Scalar = 1.0,
    generated_weights: Scalar = 1.0,
) -> Terms:
    """Log loss of r against the label 1 - label_smoothing / 2, plus that of g against 0 (arXiv:1406.2661)."""
    real = _log_loss(discriminator_real_outputs, 1 - label_smoothing / 2)
    generated = _log_loss(discriminator_gen_outputs, 0)
    return [(real, real_weights), (generated, generated_weights)]


@_loss("generator_minimax_loss", "generator_minimax_loss", in_scope=False, combine=lambda r, g: -(r + g))
def minimax_generator_loss(
    discriminator_gen_outputs: tf.Tensor, label_smoothing: float = 0.0, weights: Scalar = 1.0
) -> Terms:
    """Minus the discriminator's loss, with r held at 1: log(1 - sigmoid(g)), up to a constant."""
    real = _log_loss(tf.ones_like(discriminator_gen_outputs), 1 - label_smoothing / 2)
    return [(real, weights), (_log_loss(discriminator_gen_outputs, 0), weights)]


_minimax_terms = inspect.unwrap(minimax_discriminator_loss)
modified_discriminator_loss = _loss("discriminator_modified_loss", "discriminator_minimax_loss")(_minimax_terms)
modified_discriminator_loss.__name__ = modified_discriminator_loss.__qualname__ = "modified_discriminator_loss"


@_loss("generator_modified_loss", "generator_modified_loss")
def modified_generator_loss(
    discriminator_gen_outputs: tf.Tensor, label_smoothing: float = 0.0, weights: Scalar = 1.0
) -> Terms:
    """Log loss of g against the label 1 - label_smoothing / 2. Unlike minimax, it does not saturate."""
    return [(_log_loss(discriminator_gen_outputs, 1 - label_smoothing / 2), weights)]


@_loss("lsq_generator_loss", "generator_lsq_loss", in_scope=False)
def least_squares_generator_loss(
    discriminator_gen_outputs: tf.Tensor, real_label: float = 1, weights: Scalar = 1.0
) -> Terms:
    """(g - real_label)² / 2 (arXiv:1611.04076)."""
    return [(tf.square(discriminator_gen_outputs - real_label) / 2, weights)]


@_loss("lsq_discriminator_loss", "discriminator_lsq_loss", in_scope=False)
def least_squares_discriminator_loss(
    discriminator_real_outputs: tf.Tensor,
    discriminator_gen_outputs: tf.Tensor,
    real_label: float = 1,
    fake_label: float = 0,
    real_weights: Scalar = 1.0,
    generated_weights: Scalar = 1.0,
) -> Terms:
    """(r - real_label)² / 2 + (g - fake_label)² / 2."""
    real = tf.square(discriminator_real_outputs - real_label) / 2
    generated = tf.square(discriminator_gen_outputs - fake_label) / 2
    return [(real, real_weights), (generated, generated_weights)]


def _relativistic(favoured: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    above = _log_loss(favoured - tf.reduce_mean(other), 1)
    below = _log_loss(other - tf.reduce_mean(favoured), 0)
    return tf.reduce_mean(above) + tf.reduce_mean(below)


def relativistic_discriminator_loss(
    discriminator_real_outputs: tf.Tensor, discriminator_gen_outputs: tf.Tensor, scope: str | None = None
) -> tf.Tensor:
    """Log loss of r - mean(g) against 1, plus that of g - mean(r) against 0 (arXiv:1807.00734)."""
    with tf.name_scope(scope, "relativistic_discriminator_loss"):
        return _relativistic(discriminator_real_outputs, discriminator_gen_outputs)


def relativistic_generator_loss(
    discriminator_real_outputs: tf.Tensor, discriminator_gen_outputs: tf.Tensor, scope: str | None = None
) -> tf.Tensor:
    """The discriminator's loss with r and g swapped."""
    with tf.name_scope(scope, "relativistic_generator_loss"):
        return _relativistic(discriminator_gen_outputs, discriminator_real_outputs)


@_loss("acgan_discriminator_loss", "discriminator_ac_loss")
def acgan_discriminator_loss(
    discriminator_real_classification_logits: tf.Tensor,
    discriminator_gen_classification_logits: tf.Tensor,
    one_hot_labels: tf.Tensor,
    label_smoothing: float = 0.0,
    real_weights: Scalar = 1.0,
    generated_weights: Scalar = 1.0,
) -> Terms:
    """Cross-entropy of the class logits on real data, with smoothed labels, plus that on generated data."""
    real = _class_loss(discriminator_real_classification_logits, one_hot_labels, label_smoothing)
    generated = _class_loss(discriminator_gen_classification_logits, one_hot_labels)
    return [(real, real_weights), (generated, generated_weights)]


@_loss("acgan_generator_loss", "generator_ac_loss")
def acgan_generator_loss(
    discriminator_gen_classification_logits: tf.Tensor, one_hot_labels: tf.Tensor, weights: Scalar = 1.0
) -> Terms:
    """Cross-entropy of the class logits on generated data."""
    return [(_class_loss(discriminator_gen_classification_logits, one_hot_labels), weights)]


@_loss("wasserstein_gradient_penalty", "gradient_penalty_loss")
def wasserstein_gradient_penalty(
    real_data: Any,
    generated_data: Any,
    generator_inputs: Any,
    discriminator_fn: Callable[..., Any],
    discriminator_scope: Scope,
    epsilon: float = 1e-10,
    target: Scalar = 1.0,
    one_sided: bool = False,
    weights: Scalar = 1.0,
    *,
    rng: tf.random.Generator | None = None,
) -> Terms:
    """(slope / target - 1)², at a random point between each real and generated example (arXiv:1704.00028).

    The slope is sqrt(|dD/dx|² + epsilon). With `one_sided`, only slopes above the target count. In TensorFlow 2
    mode the scope is None, and the points come from `rng`, a `tf.random.Generator`, if it is given.
    """
    real, generated = tf.convert_to_tensor(real_data), tf.convert_to_tensor(generated_data)
    if real.shape.ndims is None:
        raise ValueError("The gradient penalty needs to know the rank of real_data.")
    example_axes = list(range(1, real.shape.ndims))
    sample = rng.uniform if rng else tf.random_uniform
    between = real + sample([tf.shape(real)[0]] + [1] * len(example_axes), dtype=real.dtype) * (generated - real)

    def judged() -> tf.Tensor:
        outputs = discriminator_fn(between, generator_inputs)
        return outputs[0] if isinstance(outputs, (list, tuple)) else outputs

    if discriminator_scope is None or tf.executing_eagerly():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(between)
            outputs = judged()
        gradient = tape.gradient(outputs, between)
    else:
        with tf.name_scope(None), network(discriminator_scope):
            outputs = judged()
        (gradient,) = tf.gradients(outputs, between)
    slopes = tf.sqrt(tf.reduce_sum(tf.square(gradient), example_axes) + epsilon)
    excess = slopes / as_dtype(target, slopes.dtype) - 1
    return [(tf.square(tf.nn.relu(excess) if one_sided else excess), weights)]


@_loss("mutual_information_loss", "mutual_information_penalty")
def mutual_information_penalty(
    structured_generator_inputs: Sequence[Any], predicted_distributions: Sequence[Any], weights: Scalar = 1.0
) -> Terms:
    """Minus the mean log probability of each structured input, averaged over the inputs."""
    if len(structured_generator_inputs) != len(predicted_distributions):
        raise ValueError("There must be one predicted distribution for each structured input.")
    for predicted in predicted_distributions:
        if not hasattr(predicted, "log_prob"):
            raise ValueError(f"A predicted distribution needs a log_prob method, which {predicted!r} lacks.")
    pairs = zip(predicted_distributions, structured_generator_inputs)
    log_probabilities = tf.stack([tf.reduce_mean(predicted.log_prob(value)) for predicted, value in pairs])
    return [(-log_probabilities, weights)]


def cycle_consistency_loss(
    data_x: tf.Tensor,
    reconstructed_data_x: tf.Tensor,
    data_y: tf.Tensor,
    reconstructed_data_y: tf.Tensor,
    scope: str | None = None,
    add_summaries: bool = False,
) -> tf.Tensor:
    """The mean absolute error of a round trip, averaged over the two domains."""
    with tf.name_scope(scope, "cycle_consistency_loss"):
        x2x = tf.reduce_mean(tf.abs(data_x - reconstructed_data_x))
        y2y = tf.reduce_mean(tf.abs(data_y - reconstructed_data_y))
        loss = (x2x + y2y) / 2
        tf.losses.add_loss(x2x)
        tf.losses.add_loss(y2y)
        if add_summaries:
            _summarize(cycle_consistency_loss_x2x=x2x, cycle_consistency_loss_y2y=y2y, cycle_consistency_loss=loss)
        return loss
