"""A GAN's step in TensorFlow 2 mode."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from trainlib.core._tf import as_variable, functions_traced_afresh
from trainlib.core.arguments import Batch, check_count, check_non_negative, eager_mode_only
from trainlib.eager.objective import Objective, check_takes_one
from trainlib.eager.replicas import Replicas, batch_size_of
from trainlib.eager.step import TrainStep
from trainlib.gan import losses
from trainlib.gan.tuples import GANModel, GANTrainSteps


@eager_mode_only
def create_gan_step(
    generator: tf.keras.Model,
    discriminator: tf.keras.Model,
    generator_optimizer: tf.keras.optimizers.Optimizer,
    discriminator_optimizer: tf.keras.optimizers.Optimizer,
    generator_loss_fn: Callable[[GANModel], tf.Tensor] = losses.wasserstein_generator_loss,
    discriminator_loss_fn: Callable[[GANModel], tf.Tensor] = losses.wasserstein_discriminator_loss,
    train_steps: tuple[int, int] = GANTrainSteps(1, 1),
    joint: bool = False,
    gradient_penalty_weight: float | None = None,
    noise_dims: int | None = None,
    **options: Any,
) -> TrainStep:
    """Return a step for two Keras models. Each update takes a batch of its own, and the discriminator's come first.

    Both networks are in training mode for both losses, and the discriminator gets the real and the generated batch
    apart. A network's moving statistics change only in its own updates.

    Args:
        generator_loss_fn: Takes a `GANModel`, as those of `trainlib.gan.losses` do. So does the next.
        train_steps: The generator's and the discriminator's updates in one cycle.
        joint: Train both at once, from the same weights and batch, as often as both have a step left in the cycle.
        gradient_penalty_weight: That of `wasserstein_gradient_penalty`, in the discriminator's loss.
        noise_dims: With this, a batch is real data, and the step samples the generator's inputs from a standard
            normal. Without it, a batch is (generator_inputs, real_data).
        options: Those of `create_train_step`.
    """
    for name, count in zip(GANTrainSteps._fields, train_steps):
        check_count(name, count, minimum=1)
    check_takes_one("generator_loss_fn", generator_loss_fn, "a GANModel")
    check_takes_one("discriminator_loss_fn", discriminator_loss_fn, "a GANModel")
    check_non_negative("gradient_penalty_weight", gradient_penalty_weight or 0)
    if noise_dims is not None:
        check_count("noise_dims", noise_dims, minimum=1)
    # Unlike TensorFlow's global state, this can be saved, and gives each replica samples of its own.
    rng = tf.random.Generator.from_seed(Replicas().common_seed())

    def gan_on(batch: Batch, trains: tf.keras.Model) -> GANModel:
        if noise_dims is None and not (isinstance(batch, (tuple, list)) and len(batch) == 2):
            raise ValueError("A batch must be (generator_inputs, real_data). For real data alone, give noise_dims.")
        if noise_dims is not None and not tf.is_tensor(batch):
            raise ValueError("With noise_dims, a batch must be one tensor of real data, with no labels.")
        inputs, real = (rng.normal([batch_size_of(batch), noise_dims]), batch) if noise_dims else batch
        generated = generator(inputs, training=True) if trains is generator else _untouched(generator, inputs)
        real = tf.cast(real, generated.dtype)

        def judge(data: tf.Tensor, _: object = None) -> tf.Tensor:
            return _untouched(discriminator, data)

        # Apart, so that batch norm treats the generated batch as it does in the generator's loss.
        on_real, on_generated = (
            discriminator(data, training=True) if trains is discriminator else judge(data) for data in (real, generated)
        )
        own = [network.trainable_variables for network in (generator, discriminator)]
        return GANModel(inputs, generated, own[0], None, generator, real, on_real, on_generated, own[1], None, judge)

    def generator_loss(batch: Batch) -> tf.Tensor:
        return generator_loss_fn(gan_on(batch, generator))

    def discriminator_loss(batch: Batch) -> tf.Tensor:
        gan = gan_on(batch, discriminator)
        loss = discriminator_loss_fn(gan)
        if gradient_penalty_weight:
            loss += gradient_penalty_weight * tf.cast(losses.wasserstein_gradient_penalty(gan, rng=rng), loss.dtype)
        return loss

    critic = Objective("discriminator_loss", discriminator_loss, discriminator_optimizer, discriminator)
    maker = Objective("generator_loss", generator_loss, generator_optimizer, generator)
    both = min(train_steps) if joint else 0
    turns = [[critic, maker]] * both + [[critic]] * (train_steps[1] - both) + [[maker]] * (train_steps[0] - both)
    return TrainStep([generator, discriminator], turns, **options)


def _untouched(network: tf.keras.Model, inputs: tf.Tensor) -> tf.Tensor:
    """Call it in training mode. Its RNG state moves on, and its weights and moving statistics stay as they are."""

    class KeepingFloats(tf.keras.StatelessScope):
        def add_update(self, update: tuple[tf.Variable, tf.Tensor]) -> None:
            variable = as_variable(update[0])
            if variable.dtype.is_floating:
                # As after a real assignment, such as spectral normalization's, the gradient goes to the variable alone.
                value = tf.stop_gradient(update[1]) + (variable - tf.stop_gradient(variable))
                super().add_update((update[0], value))
            else:
                variable.assign(update[1])

    with KeepingFloats(), functions_traced_afresh():
        return network(inputs, training=True)
