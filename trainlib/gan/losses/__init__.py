"""GAN losses on a model tuple. `wargs` has the same losses on tensors, with their formulas and options."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Scalar
from trainlib.gan.losses import wargs
from trainlib.gan.losses.wargs import Loss
from trainlib.gan.tuples import CycleGANModel, GANLoss, StarGANModel


def _on_model(loss_fn: Loss, fields_of: Callable[[Any], dict[str, Any]] = lambda model: model._asdict()) -> Loss:
    """Make a loss take its arguments from the model's fields of the same names."""
    signature = inspect.signature(loss_fn)
    parameters = signature.parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]

    def loss_of_model(gan_model: Any, **kwargs: Any) -> tf.Tensor:
        fields = fields_of(gan_model)
        missing = [name for name in required if name not in fields and name not in kwargs]
        if missing:
            raise ValueError(f"{loss_of_model.__name__} needs {missing}, which a {type(gan_model).__name__} lacks.")
        options = [name for name in signature.parameters if fields.get(name) is not None]
        taken = {name: fields[name] for name in [*required, *options] if name in fields}
        ambiguous = [name for name in taken if name in kwargs]
        if ambiguous:
            raise ValueError(f"{loss_of_model.__name__} takes {ambiguous} from the model, so they cannot be passed.")
        return loss_fn(**taken, **kwargs)

    loss_of_model.__name__ = loss_of_model.__qualname__ = getattr(loss_fn, "__name__", "loss")
    loss_of_model.__doc__ = loss_fn.__doc__
    # gan_loss goes by the signature to tell which options a loss takes.
    options = [p.replace(kind=p.KEYWORD_ONLY) if p.default is not p.empty else p for p in parameters]
    model = inspect.Parameter("gan_model", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(loss_of_model)["__signature__"] = signature.replace(
        parameters=[model, *(p for p in options if p.name not in required)]
    )
    return loss_of_model


acgan_discriminator_loss = _on_model(wargs.acgan_discriminator_loss)
acgan_generator_loss = _on_model(wargs.acgan_generator_loss)
least_squares_discriminator_loss = _on_model(wargs.least_squares_discriminator_loss)
least_squares_generator_loss = _on_model(wargs.least_squares_generator_loss)
minimax_discriminator_loss = _on_model(wargs.minimax_discriminator_loss)
minimax_generator_loss = _on_model(wargs.minimax_generator_loss)
modified_discriminator_loss = _on_model(wargs.modified_discriminator_loss)
modified_generator_loss = _on_model(wargs.modified_generator_loss)
mutual_information_penalty = _on_model(wargs.mutual_information_penalty)
relativistic_discriminator_loss = _on_model(wargs.relativistic_discriminator_loss)
relativistic_generator_loss = _on_model(wargs.relativistic_generator_loss)
wasserstein_discriminator_loss = _on_model(wargs.wasserstein_discriminator_loss)
wasserstein_generator_loss = _on_model(wargs.wasserstein_generator_loss)
wasserstein_gradient_penalty = _on_model(wargs.wasserstein_gradient_penalty)
wasserstein_hinge_discriminator_loss = _on_model(wargs.wasserstein_hinge_discriminator_loss)
wasserstein_hinge_generator_loss = _on_model(wargs.wasserstein_hinge_generator_loss)


def cycle_consistency_loss(cyclegan_model: Any, scope: str | None = None, add_summaries: bool = False) -> tf.Tensor:
    """The mean absolute error of a round trip, averaged over the two domains."""
    if not isinstance(cyclegan_model, CycleGANModel):
        raise ValueError(f"Expected a CycleGANModel, not a {type(cyclegan_model).__name__}.")
    x2y, y2x, reconstructed_x, reconstructed_y = cyclegan_model
    return wargs.cycle_consistency_loss(
        x2y.generator_inputs, reconstructed_x, y2x.generator_inputs, reconstructed_y, scope, add_summaries
    )


def combine_adversarial_loss(
    gan_loss: GANLoss,
    gan_model: Any,
    non_adversarial_loss: tf.Tensor,
    weight_factor: Scalar | None = None,
    gradient_ratio: Scalar | None = None,
    gradient_ratio_epsilon: float = 1e-6,
    scalar_summaries: bool = True,
    gradient_summaries: bool = True,
) -> GANLoss:
    """`gan_loss`, with the generator's loss weighted and added to `non_adversarial_loss`."""
    combined = wargs.combine_adversarial_loss(
        non_adversarial_loss,
        gan_loss.generator_loss,
        weight_factor,
        gradient_ratio,
        gradient_ratio_epsilon,
        gan_model.generator_variables,
        scalar_summaries,
        gradient_summaries,
    )
    return gan_loss._replace(generator_loss=combined)


def _stargan_fields(model: StarGANModel) -> dict[str, Any]:
    return {
        **model._asdict(),
        "real_data": model.input_data,
        "generator_inputs": model.input_data_domain_label.shape.as_list()[-1],
        "discriminator_real_outputs": model.discriminator_input_data_source_predication,
        "discriminator_gen_outputs": model.discriminator_generated_data_source_predication,
    }


def stargan_generator_loss_wrapper(loss_fn: Loss) -> Loss:
    """Make a generator loss on tensors take a `StarGANModel`."""
    return lambda model, **kwargs: loss_fn(model.discriminator_generated_data_source_predication, **kwargs)


def stargan_discriminator_loss_wrapper(loss_fn: Loss) -> Loss:
    """Make a discriminator loss on tensors take a `StarGANModel`."""
    return lambda model, **kwargs: loss_fn(
        model.discriminator_input_data_source_predication,
        model.discriminator_generated_data_source_predication,
        **kwargs,
    )


def stargan_gradient_penalty_wrapper(loss_fn: Loss) -> Loss:
    """Make a gradient penalty on tensors take a `StarGANModel`."""
    return _on_model(loss_fn, _stargan_fields)
