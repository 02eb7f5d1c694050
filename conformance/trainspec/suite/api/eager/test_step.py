"""What `create_train_step` and `create_gan_step` do beyond the behaviour tier."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from trainspec.oracle.clipping import adaptive_norms
from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import X, Y, descent, flat, mirrored, network, ones, rows, sgd, step_for
from trainspec.suite.api.helpers import caught_warnings


@requirement("TRAINSTEP-001", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_bad_batch_leaves_no_trace(api, accumulate, jit_compile):
    """A non-finite loss raises, and changes no weight, statistic, optimizer state or accumulated gradient."""
    ends = []
    for is_tried in (False, True):
        model, optimizer = network(stateful=True), tf.keras.optimizers.Adam()
        step = step_for(api, model, optimizer, accumulate=accumulate, jit_compile=jit_compile)
        step((X, Y))
        if is_tried:
            with pytest.raises(tf.errors.InvalidArgumentError, match="The loss is inf or nan"):
                step((X * np.nan, Y))
        step((X, Y))
        ends.append(flat(model, optimizer))
    assert np.array_equal(*ends) and int(optimizer.iterations) == 2 // accumulate


@requirement("TRAINSTEP-002", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("way", ["alone", "in_function", "fit"])
def test_a_bad_gradient_is_named(api, way):
    """A gradient that is not finite is named by its variable, and no variable changes."""
    good, root = tf.Variable(1.0, name="good"), tf.Variable(0.0, name="root")
    step = api.create_train_step(lambda _: good + tf.sqrt(root), sgd(), [good, root], clip_gradients=1.0)
    call = {"alone": step, "in_function": tf.function(step), "fit": lambda _: api.fit(step, rows().batch(4), None)}
    with pytest.raises(tf.errors.InvalidArgumentError, match="The gradient of root is inf or nan"):
        call[way](X)
    assert (good.numpy(), root.numpy()) == (1, 0)


@requirement("TRAINSTEP-003", SAFETY, sources.OURS, quick=None)
def test_a_transform_cannot_hide_an_overflow(api):
    """Under a loss scale, an overflow is skipped even if a transform makes the gradient finite."""
    root = tf.Variable(0.0)
    optimizer = tf.keras.optimizers.LossScaleOptimizer(sgd(), initial_scale=8.0)
    step = api.create_train_step(
        lambda _: tf.sqrt(root), optimizer, [root], lambda pairs: [(tf.clip_by_value(g, -1, 1), v) for g, v in pairs]
    )
    step(X)
    assert (root.numpy(), optimizer.dynamic_scale.numpy()) == (0, 4)


@requirement("TRAINSTEP-004", SAFETY, sources.OURS, quick=None)
def test_one_network_of_a_gan_cannot_be_skipped_for_ever(api):
    """A GAN's network that overflows in every turn raises at last, though the other one is sound."""

    def spoilt(gan):
        return np.nan * tf.reduce_mean(gan.discriminator_gen_outputs)

    step = api.create_gan_step(
        network(inputs=2),
        network(inputs=1),
        sgd(0.0),
        sgd(0.0),
        generator_loss_fn=spoilt,
        noise_dims=2,
        skip_overflows=True,
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="generator_loss is inf or nan, and has been"):
        api.fit(step, rows().map(lambda x, y: y).batch(8), None, 500)


@requirement("TRAINSTEP-005", SAFETY, sources.OURS, quick=None)
def test_endless_overflows_raise(api):
    """With `skip_overflows`, the 201st skip in a row raises, and a finite update starts the count again."""
    step, weight = descent(api, skip_overflows=True)
    for value in [np.inf] * 200 + [1] + [np.nan] * 200:
        step(tf.constant([value], tf.float32))
    assert weight.numpy() == -1
    with pytest.raises(tf.errors.InvalidArgumentError, match="200 skipped updates"):
        api.fit(step, ones(1).map(lambda batch: np.nan * batch), None)


@requirement("TRAINSTEP-006", SAFETY, sources.OURS, quick=None)
def test_the_loss_scale_grows_and_falls_as_keras_own(api):
    """A dynamic loss scale halves at an overflow, and doubles after its number of sound steps."""
    optimizer = tf.keras.optimizers.LossScaleOptimizer(sgd(0.01), 8.0, dynamic_growth_steps=2)
    step, scales = step_for(api, network(), optimizer), []
    for labels in (Y, Y, Y, Y * np.inf, Y, Y):
        step((X, labels))
        scales.append(float(optimizer.dynamic_scale.numpy()))
    assert scales == [8, 16, 16, 8, 8, 16]


@requirement("TRAINSTEP-007", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    "options", [{"optimizer": lambda: sgd(0.01, loss_scale_factor=64.0)}, {"jit_compile": True}], ids=["scale", "xla"]
)
def test_xla_and_a_fixed_scale_change_nothing(api, options):
    """XLA and a fixed loss scale change no weight."""
    plain, other = network(), network()
    api.fit(step_for(api, plain, sgd(0.01), clip_gradients=0.5), rows().batch(4), None)
    options = {**options, "optimizer": options.get("optimizer", lambda: sgd(0.01))()}
    api.fit(step_for(api, other, clip_gradients=0.5, **options), rows().batch(4), None)
    np.testing.assert_allclose(flat(other), flat(plain), atol=1e-6)


@requirement("TRAINSTEP-008", SAFETY, sources.OURS, quick=None)
def test_noise_has_its_scale_and_is_new_for_each_variable_and_step(api):
    """Gradient noise has its scale, and is sampled anew for each variable and each step."""
    first, second = tf.Variable(tf.zeros(4000)), tf.Variable(tf.zeros(4000))
    loss_fn = lambda _: 0 * tf.reduce_sum(first + second)  # noqa: E731
    step = api.create_train_step(loss_fn, sgd(1.0), [first, second], gradient_noise_scale=0.5)
    step(X)
    draws = [first.numpy(), second.numpy()]
    step(X)
    draws.append(first.numpy() - draws[0])
    # A normal that is cut at two deviations has 0.88 of one.
    np.testing.assert_allclose(np.cov(draws), np.eye(3) * 0.44**2, atol=0.02)


@requirement("TRAINSTEP-009", SAFETY, sources.OURS, quick=None)
def test_multipliers_tell_namesakes_apart(api):
    """A multiplier's name that fits two variables is refused, and a `ref()` tells them apart."""
    first, second = tf.Variable(0.0), tf.Variable(0.0)
    make = functools.partial(api.create_train_step, lambda _: first + second, sgd(1.0), [first, second])
    with pytest.raises(ValueError, match="Several variables are called 'Variable'"):
        make(gradient_multipliers={"Variable": 3.0})
    make(transform_grads_fn=lambda pairs: api.multiply_gradients(pairs, {second.ref(): 3.0}))(X)
    assert (first.numpy(), second.numpy()) == (-1, -3)


@requirement("TRAINSTEP-010", SAFETY, sources.OURS, quick=None)
def test_a_module_brings_its_keras_layers(api):
    """A `tf.Module` brings the variables of the Keras layers that it holds."""
    module = tf.Module()
    module.inner, module.shift = network(), tf.Variable(0.0)
    before = flat(module.inner)
    loss_fn = lambda batch: tf.reduce_mean(tf.square(module.inner(batch) + module.shift - 1))  # noqa: E731
    api.create_train_step(loss_fn, sgd(), module)(X)
    assert module.shift.numpy() != 0 and (flat(module.inner) != before).all()


@requirement("TRAINSTEP-011", SAFETY, sources.OURS, quick=None)
def test_a_batch_with_no_weight_counts_for_nothing(api):
    """A batch of weight 0 counts for nothing, and `flush` ends an accumulation cycle once."""
    weight = tf.Variable(0.0)
    loss_fn = lambda mask: (tf.reduce_sum(mask * weight) / tf.reduce_sum(mask), tf.reduce_sum(mask))  # noqa: E731
    step = api.create_train_step(loss_fn, sgd(1.0), [weight], accumulate=3)
    step(tf.ones(2))
    step(tf.zeros(2))
    assert weight.numpy() == 0
    step.flush()
    step.flush()
    assert weight.numpy() == -1


def adding_the_penalties(api, model):
    return api.create_train_step(lambda batch: tf.reduce_mean(model(batch)) + sum(model.losses), sgd(), model)


def in_a_scope(api, model, **options):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        return step_for(api, model or network(), **options)


BAD_STEPS = {
    "the step adds them": lambda api: adding_the_penalties(api, network())(X),
    "one strategy's scope": lambda api: in_a_scope(api, network()),
    "function of one argument": lambda api: api.create_train_step(lambda x, y: x, sgd(), network()),
    "is not built": lambda api: step_for(api, tf.keras.Sequential([tf.keras.layers.Dense(1)])),
    "no variables to train": lambda api: api.create_train_step(tf.reduce_sum, sgd(), []),
    "model must be": lambda api: api.create_train_step(tf.reduce_sum, sgd(), "model"),
    "must be a Keras optimizer": lambda api: step_for(api, network(), tf.compat.v1.train.AdamOptimizer()),
    "in place of the optimizer's": lambda api: step_for(api, network(), sgd(gradient_accumulation_steps=2)),
    "accumulate must be": lambda api: step_for(api, network(), accumulate=0),
    "names no variable": lambda api: step_for(api, network(), gradient_multipliers={"hiden/kernel": 2}),
    "no trainable variable of the model": lambda api: step_for(api, network(), {sgd(): network().trainable_variables}),
    "and not a schedule": lambda api: step_for(
        api,
        network(),
        sgd(tf.keras.optimizers.schedules.CosineDecay(1.0, 5)),
        learning_rate_decay_fn=lambda rate, _: rate,
    ),
    "must be a scalar": lambda api: api.create_train_step(lambda batch: batch, sgd(), network())(X),
    "The loss is None": lambda api: api.create_train_step(lambda batch: None, sgd(), network())(X),
    "gradient for none": lambda api: api.create_train_step(tf.reduce_sum, sgd(), [tf.Variable(0.0)])(X),
    "called eagerly": lambda api: tf.function(lambda: api.create_train_step(tf.reduce_sum, sgd(), []))(),
    "accumulate must be a whole": lambda api: descent(api, accumulate=2.0),
    "decay_by must be": lambda api: descent(api, decay_by="batch"),
    "clip_gradients is 0": lambda api: descent(api, clip_gradients=0),
    "gradient_noise_scale must be": lambda api: descent(api, gradient_noise_scale=-0.5),
    "XLA compiles for one device": lambda api: in_a_scope(api, None, jit_compile=True),
    "weight must be a scalar": lambda api: api.create_train_step(lambda b: (1.0, b), sgd(), network())(X),
    "generator_train_steps must be": lambda api: linear_gan(api, train_steps=(0, 1)),
    "noise_dims must be": lambda api: linear_gan(api, noise_dims=0),
    "gradient_penalty_weight must be": lambda api: linear_gan(api, gradient_penalty_weight=-0.5),
    "generator_loss_fn must be": lambda api: linear_gan(api, generator_loss_fn=lambda: 0.0),
    "give noise_dims": lambda api: linear_gan(api)[0](Y),
    "A batch must be": lambda api: linear_gan(api)[0]((Y, Y, Y)),
    "with no labels": lambda api: linear_gan(api, noise_dims=1)[0]((Y, Y)),
}


@requirement("TRAINSTEP-012", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("cause", BAD_STEPS, ids=lambda cause: cause.replace(" ", "_"))
def test_bad_input_names_its_cause(api, cause):
    """A step refuses bad input with an error that names the cause."""
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        BAD_STEPS[cause](api)


def linear_gan(api, **options):
    """G(z) = g * z and D(x) = d * x, from g = 2 and d = 3."""
    keras = tf.keras
    layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(n)) for n in (2, 3)]
    networks = [keras.Sequential([keras.Input((1,)), layer]) for layer in layers]
    return api.create_gan_step(*networks, sgd(), sgd(), **options), lambda: flat(*networks).tolist()


@requirement("TRAINSTEP-013", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("options", "after_each"),
    [
        ({}, [[2, 4.5], [4.25, 4.5], [4.25, 4.875]]),
        ({"joint": True}, [[3.5, 4.5], [5.75, 5.25]]),
        ({"joint": True, "train_steps": (1, 2)}, [[3.5, 4.5], [3.5, 5.25], [6.125, 6]]),
        ({"gradient_penalty_weight": 0.25}, [[2, 4]]),
    ],
    ids=["apart", "joint", "joint_1_2", "penalty"],
)
def test_a_gan_takes_its_turns(api, options, after_each):
    """A GAN's networks take the turns of `train_steps`, apart or jointly, with the discriminator's first.

    With z = 1 and x = 5, the losses are d * (g - 5) + weight * (d - 1)² and -d * g.
    """
    step, weights = linear_gan(api, **options)
    for expected in after_each:
        losses = step((np.ones((2, 1), np.float32), np.full((2, 1), 5, np.float32)))
        assert weights() == pytest.approx(expected) and set(losses) == {"discriminator_loss", "generator_loss"}


@requirement("TRAINSTEP-014", SAFETY, sources.OURS)
def test_gan_losses_work_eagerly(api):
    """The GAN losses work eagerly, under a tape."""
    wargs, scale = api.losses.wargs, tf.Variable(3.0)
    with tf.GradientTape() as tape:
        penalty = wargs.wasserstein_gradient_penalty(Y, -Y, None, lambda x, _: scale * x, None, add_summaries=True)
    assert (penalty.numpy(), tape.gradient(penalty, scale).numpy()) == pytest.approx((4, 4))
    assert wargs.wasserstein_discriminator_loss(tf.ones(2), tf.zeros(2)).numpy() == -1
    assert wargs.least_squares_generator_loss(tf.fill([2], 3.0)).numpy() == 2


@requirement("TRAINSTEP-015", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_step_returns_its_loss(api, dtype):
    """A step returns the batch's loss from before the update, in its type, and a large loss is no fault."""
    weight, large = tf.Variable(3.0, dtype=dtype), float(np.finfo(dtype).max) / 2
    step = api.create_train_step(lambda batch: weight + batch, sgd(1.0), [weight], accumulate=2)
    losses = [step(tf.constant(batch, dtype)) for batch in (0, 10, 0, large)]
    assert [loss.numpy() for loss in losses] == [3, 13, 2, large] and losses[0].dtype == dtype
    assert weight.numpy() == 1


@requirement("TRAINSTEP-016", SAFETY, sources.OURS, quick=None)
def test_a_gan_step_returns_the_loss_of_its_turn(api):
    """A GAN's step returns each network's loss by name, and NaN for one that had no turn."""
    step, _ = linear_gan(api)
    losses = [step((np.ones((2, 1), np.float32), np.full((2, 1), 5, np.float32))) for _ in range(2)]
    by_name = [[each[name].numpy() for each in losses] for name in ("discriminator_loss", "generator_loss")]
    np.testing.assert_array_equal(by_name, [[-9, np.nan], [np.nan, -9]])


@requirement("TRAINSTEP-017", SAFETY, sources.OURS)
def test_float16_without_a_loss_scale_warns(api):
    """A model that computes in float16 draws a warning, unless its optimizer has a loss scale."""
    for dtype, scale, warns in [("mixed_float16", None, 1), ("mixed_float16", 8.0, 0), ("float32", None, 0)]:
        model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1, dtype=dtype)])
        with caught_warnings() as caught:
            step_for(api, model, sgd(loss_scale_factor=scale))
        assert sum("float16" in str(text) for text in caught) == warns


@requirement("TRAINSTEP-018", SAFETY, sources.OURS, quick=None)
def test_a_gans_network_trains_only_for_its_own_loss(api):
    """A GAN's network changes its state in its own updates alone. There the discriminator gets two batches apart."""

    class Counter(tf.keras.layers.Layer):
        def build(self, shape):
            self.counts = self.add_weight((2,), "zeros", trainable=False)

        def call(self, inputs, training=False):
            if training:
                self.counts.assign_add([1.0, tf.cast(tf.shape(inputs)[0], tf.float32)])
            return inputs

    counters = [Counter(), Counter()]
    networks = [tf.keras.Sequential([tf.keras.Input((1,)), one, tf.keras.layers.Dense(1)]) for one in counters]
    step = api.create_gan_step(*networks, sgd(), sgd(), gradient_penalty_weight=1.0, noise_dims=1)
    for calls_and_rows in ([0, 0, 2, 6], [1, 3, 2, 6]):
        step(Y[:3])
        assert flat(*counters).tolist() == calls_and_rows


@requirement("TRAINSTEP-023", SAFETY, sources.OURS, quick=None)
def test_a_penalty_has_the_plain_gradient_under_spectral_normalization(api):
    """A gradient penalty moves a spectrally normalized kernel as it does in a plain call of the discriminator."""
    keras = tf.keras
    inner = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    critic = keras.Sequential([keras.Input((1,)), keras.layers.SpectralNormalization(inner)])
    critic.add(keras.layers.Rescaling(3.0))
    maker = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    options = {"discriminator_loss_fn": lambda gan: 0 * tf.reduce_sum(gan.discriminator_gen_outputs), "noise_dims": 1}
    api.create_gan_step(maker, critic, sgd(), sgd(0.125), gradient_penalty_weight=1.0, **options)(Y[:3])
    # The penalty is (3w - 1)², with a slope of 12 at w = 1.
    np.testing.assert_allclose(inner.kernel.numpy(), [[1 - 0.125 * 12]], rtol=1e-5)


@requirement("TRAINSTEP-019", SAFETY, sources.OURS, quick=None)
def test_a_shared_layers_penalty_counts_once(api):
    """A layer that two of a step's models share is trained once, and its regularization loss counts once."""
    keras = tf.keras
    shared = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1)
    )
    models = [keras.Sequential([keras.Input((1,)), shared]) for _ in range(2)]
    step = api.create_train_step(lambda x: tf.reduce_sum(models[0](x) + models[1](x)), sgd(0.125), models)
    assert step(tf.ones([1, 1])).numpy() == 3 and flat(shared).tolist() == [0.5]


@requirement("TRAINSTEP-020", SAFETY, sources.OURS, quick=None)
def test_noise_follows_the_global_seed(api):
    """Gradient noise is the same for one global seed, and differs for another."""

    def draw(seed):
        tf.keras.utils.set_random_seed(seed)
        step, weight = descent(api, gradient_noise_scale=1.0)
        step(tf.zeros(1))
        return weight.numpy()

    assert draw(1) == draw(1) != draw(2)


@requirement("TRAINSTEP-021", SAFETY, sources.OURS, quick=None)
def test_adaptive_clipping_is_that_of_graph_mode(api):
    """In a step, `adaptive_clipping_fn` follows the formula that it follows in a graph, from the first update on."""
    norms, weight, moves = [1.0, 1.5, 3.0, 40.0, 0.5, 6.0], tf.Variable(0.0), []
    step = api.create_train_step(lambda b: tf.reduce_sum(weight * b), sgd(1.0), [weight], api.adaptive_clipping_fn())
    for norm in norms:
        weight.assign(0.0)
        step(tf.constant([norm]))
        moves.append(-weight.numpy())
    np.testing.assert_allclose(moves, [clipped for clipped, _ in adaptive_norms(norms)], rtol=1e-5)


@requirement("TRAINSTEP-022", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("replicas", [1, 2])
def test_both_losses_of_a_gan_see_the_same_networks(api, replicas):
    """Both of a GAN's losses get batch norm on each batch's own statistics, and dropout with a new mask each time."""
    keras, seen = tf.keras, []

    def loss_fn(gan):
        outputs = [gan.generated_data, gan.discriminator_real_outputs, gan.discriminator_gen_outputs]
        tf.numpy_function(lambda *arrays: seen.extend(arrays) or [], outputs, [])
        return tf.reduce_mean(gan.discriminator_gen_outputs)

    def build():
        layers = [keras.layers.Dense(16), keras.layers.Dropout(0.5), keras.layers.BatchNormalization()]
        return keras.Sequential([keras.Input((16,)), *layers])

    with (mirrored(2) if replicas > 1 else tf.distribute.get_strategy()).scope():
        step = api.create_gan_step(build(), build(), sgd(0.0), sgd(0.0), loss_fn, loss_fn)
    for _ in range(2):
        step((tf.ones([16, 16]), tf.fill([16, 16], 5.0)))
    np.testing.assert_allclose(np.mean(seen, 1), 0, atol=1e-4)
    assert len({each.tobytes() for each in seen}) == len(seen) == 6 * replicas
