"""Each network's whole loss: the adversarial term, the penalties and its own regularization losses."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Scalar, as_dtype, check_non_negative, graph_mode_only
from trainlib.gan import losses
from trainlib.gan.losses import Loss, wargs
from trainlib.gan.scopes import network, split_by_owner
from trainlib.gan.tuples import ACGANModel, CycleGANLoss, CycleGANModel, GANLoss, InfoGANModel, StarGANModel

_STARGAN_GENERATOR_LOSS = losses.stargan_generator_loss_wrapper(wargs.wasserstein_generator_loss)
_STARGAN_DISCRIMINATOR_LOSS = losses.stargan_discriminator_loss_wrapper(wargs.wasserstein_discriminator_loss)


def _in_use(name: str, weight: Scalar) -> bool:
    if weight is None:
        return False
    check_non_negative(name, weight)
    return bool(tf.is_tensor(weight) or weight > 0)


def _plus(loss: tf.Tensor, term: tf.Tensor, weight: Any = 1.0) -> tf.Tensor:
    if tf.is_tensor(weight):
        with tf.control_dependencies([tf.assert_non_negative(weight, message="A loss weight is negative.")]):
            weight = tf.identity(weight)
    return loss + as_dtype(weight, loss.dtype) * tf.cast(term, loss.dtype)


def _call(loss_fn: Loss, model: Any, **optional: Any) -> tf.Tensor:
    """Pass a loss function those of the optional keywords that it takes."""
    parameters = inspect.signature(loss_fn).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return tf.convert_to_tensor(loss_fn(model, **{k: v for k, v in optional.items() if takes_any or k in parameters}))


def _regularized(model: Any, generator_loss: tf.Tensor, discriminator_loss: tf.Tensor) -> GANLoss:
    totals = [generator_loss, discriminator_loss]
    owned, _ = split_by_owner(tf.losses.get_regularization_losses(), [model.generator_scope, model.discriminator_scope])
    for index, regularizers in enumerate(owned):
        for regularizer in regularizers:
            totals[index] = _plus(totals[index], tf.convert_to_tensor(regularizer))
    return GANLoss(*totals)


def _with_pooled_data(model: Any, tensor_pool_fn: Callable[[Any], Any]) -> Any:
    """The model as the discriminator's loss sees it: on generated data from the pool."""
    if isinstance(model, InfoGANModel):
        inputs, data, structured = tensor_pool_fn(
            (model.generator_inputs, model.generated_data, model.structured_generator_inputs)
        )
        with network(model.discriminator_scope, reuse=True):
            outputs, distributions = model.discriminator_and_aux_fn(data, inputs)
        model = model._replace(structured_generator_inputs=structured, predicted_distributions=distributions)
    else:
        inputs, data = tensor_pool_fn((model.generator_inputs, model.generated_data))
        with network(model.discriminator_scope, reuse=True):
            outputs = model.discriminator_fn(data, inputs)
        if isinstance(model, ACGANModel):
            outputs, classes = outputs
            model = model._replace(discriminator_gen_classification_logits=classes)
    return model._replace(generator_inputs=inputs, generated_data=data, discriminator_gen_outputs=outputs)


@graph_mode_only
def gan_loss(
    model: Any,
    generator_loss_fn: Loss = losses.wasserstein_generator_loss,
    discriminator_loss_fn: Loss = losses.wasserstein_discriminator_loss,
    gradient_penalty_weight: Scalar | None = None,
    gradient_penalty_epsilon: float = 1e-10,
    gradient_penalty_target: Scalar = 1.0,
    gradient_penalty_one_sided: bool = False,
    mutual_information_penalty_weight: Scalar | None = None,
    aux_cond_generator_weight: Scalar | None = None,
    aux_cond_discriminator_weight: Scalar | None = None,
    tensor_pool_fn: Callable[[Any], Any] | None = None,
    reduction: str = wargs.MEAN,
    add_summaries: bool = True,
) -> GANLoss:
    """Return the losses of a `GANModel`, an `InfoGANModel` or an `ACGANModel`.

    A loss function takes the model, and `reduction` and `add_summaries` if it has those parameters. The gradient
    penalty goes to the discriminator, the mutual information penalty (InfoGAN) to both networks, and the
    `aux_cond` classification losses (ACGAN) to the one named. With `tensor_pool_fn`, such as
    `features.tensor_pool`, the discriminator is trained on pooled data.
    """
    penalize = _in_use("gradient_penalty_weight", gradient_penalty_weight)
    inform = _in_use("mutual_information_penalty_weight", mutual_information_penalty_weight)
    classify_generated = _in_use("aux_cond_generator_weight", aux_cond_generator_weight)
    classify_both = _in_use("aux_cond_discriminator_weight", aux_cond_discriminator_weight)
    if inform and not isinstance(model, InfoGANModel):
        raise ValueError(f"mutual_information_penalty_weight needs an InfoGANModel, not a {type(model).__name__}.")
    if (classify_generated or classify_both) and not isinstance(model, ACGANModel):
        raise ValueError(f"The aux_cond weights need an ACGANModel, not a {type(model).__name__}.")

    options: dict[str, Any] = {"reduction": reduction, "add_summaries": add_summaries}
    pooled = model if tensor_pool_fn is None else _with_pooled_data(model, tensor_pool_fn)
    generator = _call(generator_loss_fn, model, **options)
    discriminator = _call(discriminator_loss_fn, pooled, **options)
    if penalize:
        penalty = losses.wasserstein_gradient_penalty(
            pooled,
            epsilon=gradient_penalty_epsilon,
            target=gradient_penalty_target,
            one_sided=gradient_penalty_one_sided,
            **options,
        )
        discriminator = _plus(discriminator, penalty, gradient_penalty_weight)
    if inform:
        penalty = losses.mutual_information_penalty(model, **options)
        generator = _plus(generator, penalty, mutual_information_penalty_weight)
        if pooled is not model:
            penalty = losses.mutual_information_penalty(pooled, **options)
        discriminator = _plus(discriminator, penalty, mutual_information_penalty_weight)
    if classify_generated:
        generator = _plus(generator, losses.acgan_generator_loss(model, **options), aux_cond_generator_weight)
    if classify_both:
        classification = losses.acgan_discriminator_loss(pooled, **options)
        discriminator = _plus(discriminator, classification, aux_cond_discriminator_weight)
    return _regularized(model, generator, discriminator)


@graph_mode_only
def cyclegan_loss(
    model: CycleGANModel,
    generator_loss_fn: Loss = losses.least_squares_generator_loss,
    discriminator_loss_fn: Loss = losses.least_squares_discriminator_loss,
    cycle_consistency_loss_fn: Loss = losses.cycle_consistency_loss,
    cycle_consistency_loss_weight: Scalar = 10.0,
    **kwargs: Any,
) -> CycleGANLoss:
    """Return each direction's `gan_loss`, which gets `kwargs`, with the cycle loss added to both generators'."""
    if not isinstance(model, CycleGANModel):
        raise ValueError(f"cyclegan_loss needs a CycleGANModel, not a {type(model).__name__}.")
    check_non_negative("cycle_consistency_loss_weight", cycle_consistency_loss_weight)
    cycle = _call(cycle_consistency_loss_fn, model, add_summaries=kwargs.get("add_summaries", True))

    def direction(name: str, half: Any) -> GANLoss:
        with tf.name_scope(name):
            loss = gan_loss(half, generator_loss_fn, discriminator_loss_fn, **kwargs)
            return loss._replace(generator_loss=_plus(loss.generator_loss, cycle, cycle_consistency_loss_weight))

    return CycleGANLoss(
        direction("cyclegan_loss_x2y", model.model_x2y), direction("cyclegan_loss_y2x", model.model_y2x)
    )


@graph_mode_only
def stargan_loss(
    model: StarGANModel,
    generator_loss_fn: Loss = _STARGAN_GENERATOR_LOSS,
    discriminator_loss_fn: Loss = _STARGAN_DISCRIMINATOR_LOSS,
    gradient_penalty_weight: Scalar = 10.0,
    gradient_penalty_epsilon: float = 1e-10,
    gradient_penalty_target: Scalar = 1.0,
    gradient_penalty_one_sided: bool = False,
    reconstruction_loss_fn: Loss = tf.losses.absolute_difference,
    reconstruction_loss_weight: Scalar = 10.0,
    classification_loss_fn: Loss = tf.losses.softmax_cross_entropy,
    classification_loss_weight: Scalar = 1.0,
    classification_one_hot: bool = True,
    add_summaries: bool = True,
) -> GANLoss:
    """Return a StarGAN's losses.

    The generator also pays for its round trip, and for outputs that are not classified as their target domain.
    The discriminator also pays the gradient penalty, and for inputs that it misclassifies. Labels that are not
    one-hot need `classification_one_hot=False` and a `classification_loss_fn` that gives a loss for each example
    and domain, which is summed over the domains.
    """
    if not isinstance(model, StarGANModel):
        raise ValueError(f"stargan_loss needs a StarGANModel, not a {type(model).__name__}.")
    check_non_negative("reconstruction_loss_weight", reconstruction_loss_weight)
    check_non_negative("classification_loss_weight", classification_loss_weight)

    def summarized(tag: str, loss: tf.Tensor) -> tf.Tensor:
        if add_summaries:
            tf.summary.scalar(tag, loss)
        return loss

    def classification(name: str, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(name):
            if "onehot_labels" in inspect.signature(classification_loss_fn).parameters:
                loss = classification_loss_fn(onehot_labels=labels, logits=logits)
            else:
                loss = classification_loss_fn(labels, logits)
            if not classification_one_hot:
                if loss.shape.ndims != 2:
                    raise ValueError(
                        "classification_one_hot=False needs a classification_loss_fn that gives one loss for each "
                        f"example and domain, not the shape {loss.shape}."
                    )
                loss = tf.reduce_sum(loss, axis=1)
            return summarized(name, tf.reduce_mean(loss))

    generator = _call(generator_loss_fn, model, add_summaries=add_summaries)
    discriminator = _call(discriminator_loss_fn, model, add_summaries=add_summaries)
    if _in_use("gradient_penalty_weight", gradient_penalty_weight):
        penalty = losses.stargan_gradient_penalty_wrapper(wargs.wasserstein_gradient_penalty)(
            model,
            epsilon=gradient_penalty_epsilon,
            target=gradient_penalty_target,
            one_sided=gradient_penalty_one_sided,
            add_summaries=add_summaries,
        )
        discriminator = _plus(discriminator, penalty, gradient_penalty_weight)
    round_trip = summarized("reconstruction_loss", reconstruction_loss_fn(model.input_data, model.reconstructed_data))
    on_generated = classification(
        "generator_classification_loss",
        model.generated_data_domain_target,
        model.discriminator_generated_data_domain_predication,
    )
    on_inputs = classification(
        "discriminator_classification_loss",
        model.input_data_domain_label,
        model.discriminator_input_data_domain_predication,
    )
    generator = _plus(generator, round_trip, reconstruction_loss_weight)
    generator = _plus(generator, on_generated, classification_loss_weight)
    return _regularized(model, generator, _plus(discriminator, on_inputs, classification_loss_weight))
