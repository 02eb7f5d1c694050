"""The ends of the range of each number that TensorFlow 2 mode takes."""

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import descent, network, ones, sgd
from trainspec.suite.api.limits import FRACTION, FROM_ONE, FROM_ZERO, NOT_NEGATIVE, POSITIVE, assert_limits


@requirement("LIMIT-006", SAFETY, sources.OURS, quick=None)
def test_steps(api):
    """A step takes each of its numbers up to the end of its range, and names one that is beyond it."""
    limits = {"accumulate": FROM_ONE, "clip_gradients": POSITIVE, "gradient_noise_scale": NOT_NEGATIVE}
    assert_limits(lambda **options: descent(api, **options), **limits)
    networks = network(), network(inputs=1)

    def gan_step(generator_train_steps=1, discriminator_train_steps=1, **options):
        turns = generator_train_steps, discriminator_train_steps
        api.create_gan_step(*networks, sgd(), sgd(), train_steps=turns, **options)

    counts = dict.fromkeys(["generator_train_steps", "discriminator_train_steps", "noise_dims"], FROM_ONE)
    assert_limits(gan_step, gradient_penalty_weight=NOT_NEGATIVE, **counts)


@requirement("LIMIT-007", SAFETY, sources.OURS, quick=None)
def test_fit(api):
    """`fit` and `ReduceRateOnPlateau` take each number up to the end of its range, and name one that is beyond it."""
    assert_limits(api.ReduceRateOnPlateau, factor=FRACTION, patience=FROM_ONE, min_delta=NOT_NEGATIVE)
    step, _ = descent(api)
    counts = dict.fromkeys(["steps", "epochs", "keep_checkpoints"], FROM_ZERO)
    assert_limits(lambda **options: api.fit(step, ones(1), None, **options), log_every=FROM_ONE, **counts)
