"""Calls the user's networks, each in its variable scope, and returns the model that they make."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Scalar, graph_mode_only
from trainlib.gan.scopes import Scope, network, variables_of
from trainlib.gan.tuples import ACGANModel, CycleGANModel, GANModel, InfoGANModel, StarGANModel

Network = Callable[..., Any]


def _as_tensors(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [tf.convert_to_tensor(item) for item in value]
    if isinstance(value, dict):
        return {key: tf.convert_to_tensor(item) for key, item in value.items()}
    return tf.convert_to_tensor(value)


def _output_pair(outputs: Any, meaning: str) -> Sequence[Any]:
    if not isinstance(outputs, (list, tuple)) or len(outputs) != 2:
        raise ValueError(f"The discriminator must return a pair, {meaning}, not {outputs!r}.")
    return outputs


def _fields_of(role: str, scope: tf.VariableScope, network_fn: Network) -> dict[str, Any]:
    return {f"{role}_variables": variables_of(scope, network_fn), f"{role}_scope": scope, f"{role}_fn": network_fn}


def _check_same_shape(generated: Any, real: Any) -> None:
    for fake, true in zip(tf.nest.flatten(generated), tf.nest.flatten(real)):
        if not tf.TensorShape(fake.shape).is_compatible_with(true.shape):
            raise ValueError(f"The generator's output has shape {fake.shape}, but the real data has {true.shape}.")


@graph_mode_only
def gan_model(
    generator_fn: Network,
    discriminator_fn: Network,
    real_data: Any,
    generator_inputs: Any,
    generator_scope: Scope = "Generator",
    discriminator_scope: Scope = "Discriminator",
    check_shapes: bool = True,
) -> GANModel:
    """Build a GAN from `generator_fn(inputs)` and `discriminator_fn(data, generator_inputs)`.

    The discriminator is called twice and shares its variables, so it must use `tf.compat.v1.get_variable`
    or own them. `check_shapes` demands that generated and real data have the same shape.
    """
    with network(generator_scope) as generator:
        generator_inputs = _as_tensors(generator_inputs)
        generated = generator_fn(generator_inputs)
    with network(discriminator_scope) as discriminator:
        on_generated = discriminator_fn(generated, generator_inputs)
    with network(discriminator, reuse=True):
        real_data = _as_tensors(real_data)
        on_real = discriminator_fn(real_data, generator_inputs)
    if check_shapes:
        _check_same_shape(generated, real_data)
    return GANModel(
        generator_inputs=generator_inputs,
        generated_data=generated,
        **_fields_of("generator", generator, generator_fn),
        real_data=real_data,
        discriminator_real_outputs=on_real,
        discriminator_gen_outputs=on_generated,
        **_fields_of("discriminator", discriminator, discriminator_fn),
    )


def _split_outputs(model: GANModel, meaning: str) -> tuple[GANModel, Any, Any]:
    """The model with logits alone, then the discriminator's second output on real and on generated data."""
    real, real_extra = _output_pair(model.discriminator_real_outputs, meaning)
    generated, generated_extra = _output_pair(model.discriminator_gen_outputs, meaning)
    plain = model._replace(discriminator_real_outputs=real, discriminator_gen_outputs=generated)
    return plain, real_extra, generated_extra


@graph_mode_only
def infogan_model(
    generator_fn: Network,
    discriminator_fn: Network,
    real_data: Any,
    unstructured_generator_inputs: Sequence[Any],
    structured_generator_inputs: Sequence[Any],
    generator_scope: Scope = "Generator",
    discriminator_scope: Scope = "Discriminator",
) -> InfoGANModel:
    """Build an InfoGAN (arXiv:1606.03657).

    The generator gets both kinds of input in one list. The discriminator returns (logits, distributions): for
    each structured input, any object with `log_prob`.
    """
    structured = _as_tensors(list(structured_generator_inputs))
    inputs = [*unstructured_generator_inputs, *structured]
    model = gan_model(generator_fn, discriminator_fn, real_data, inputs, generator_scope, discriminator_scope)
    plain, _, distributions = _split_outputs(model, "(logits, distributions)")
    if not isinstance(distributions, (list, tuple)) or len(distributions) != len(structured):
        raise ValueError(f"Expected a list of {len(structured)} predicted distributions, not {distributions!r}.")
    plain = plain._replace(discriminator_fn=lambda data, inputs: discriminator_fn(data, inputs)[0])
    return InfoGANModel(*plain, structured, distributions, discriminator_fn)


@graph_mode_only
def acgan_model(
    generator_fn: Network,
    discriminator_fn: Network,
    real_data: Any,
    generator_inputs: Any,
    one_hot_labels: tf.Tensor,
    generator_scope: Scope = "Generator",
    discriminator_scope: Scope = "Discriminator",
    check_shapes: bool = True,
) -> ACGANModel:
    """Build an auxiliary-classifier GAN (arXiv:1610.09585). The discriminator returns (logits, class logits)."""
    model = gan_model(
        generator_fn, discriminator_fn, real_data, generator_inputs, generator_scope, discriminator_scope, check_shapes
    )
    plain, real_classes, generated_classes = _split_outputs(model, "(logits, class logits)")
    return ACGANModel(*plain, one_hot_labels, real_classes, generated_classes)


@graph_mode_only
def cyclegan_model(
    generator_fn: Network,
    discriminator_fn: Network,
    data_x: tf.Tensor,
    data_y: tf.Tensor,
    generator_scope: str = "Generator",
    discriminator_scope: str = "Discriminator",
    model_x2y_scope: Scope = "ModelX2Y",
    model_y2x_scope: Scope = "ModelY2X",
    check_shapes: bool = True,
) -> CycleGANModel:
    """Build a CycleGAN (arXiv:1703.10593): one GAN from x to y and one back, each with its own variables."""

    def direction(scope: Scope, source: Any, target: Scalar) -> GANModel:
        with tf.variable_scope(scope):
            return gan_model(
                generator_fn, discriminator_fn, target, source, generator_scope, discriminator_scope, check_shapes
            )

    def round_trip(there: GANModel, back: GANModel) -> Any:
        with network(back.generator_scope, reuse=True):
            return generator_fn(there.generated_data)

    x2y, y2x = direction(model_x2y_scope, data_x, data_y), direction(model_y2x_scope, data_y, data_x)
    return CycleGANModel(x2y, y2x, round_trip(x2y, y2x), round_trip(y2x, x2y))


@graph_mode_only
def stargan_model(
    generator_fn: Network,
    discriminator_fn: Network,
    input_data: Any,
    input_data_domain_label: Any,
    generator_scope: Scope = "Generator",
    discriminator_scope: Scope = "Discriminator",
) -> StarGANModel:
    """Build a StarGAN (arXiv:1711.09020), which translates each input to a random domain and back.

    The networks are `generator_fn(data, one_hot_domains)` and `discriminator_fn(data, num_domains)`, which
    returns (logits, domain logits). Lists of data and of labels are joined into one batch.
    """
    data, labels = (
        tf.concat(_as_tensors(value), 0) if isinstance(value, (list, tuple)) else _as_tensors(value)
        for value in (input_data, input_data_domain_label)
    )
    if labels.shape.ndims != 2 or labels.shape.as_list()[1] is None:
        raise ValueError(f"input_data_domain_label must have shape (batch, num_domains), not {labels.shape}.")
    batch, domains = labels.shape.as_list()
    with network(generator_scope) as generator:
        sampled = tf.random_uniform([batch or tf.shape(labels)[0]], maxval=domains, dtype=tf.int32)
        targets = tf.one_hot(sampled, domains, dtype=labels.dtype if labels.dtype.is_floating else tf.float32)
        generated = generator_fn(data, targets)
    with network(generator, reuse=True):
        reconstructed = generator_fn(generated, labels)
    with network(discriminator_scope) as discriminator:
        generated_source, generated_domain = _output_pair(
            discriminator_fn(generated, domains), "(logits, domain logits)"
        )
    with network(discriminator, reuse=True):
        input_source, input_domain = discriminator_fn(data, domains)
    return StarGANModel(
        input_data=data,
        input_data_domain_label=labels,
        generated_data=generated,
        generated_data_domain_target=targets,
        reconstructed_data=reconstructed,
        discriminator_input_data_source_predication=input_source,
        discriminator_generated_data_source_predication=generated_source,
        discriminator_input_data_domain_predication=input_domain,
        discriminator_generated_data_domain_predication=generated_domain,
        **_fields_of("generator", generator, generator_fn),
        **_fields_of("discriminator", discriminator, discriminator_fn),
    )
