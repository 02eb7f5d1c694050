"""What `create_train_step` and `create_gan_step` do beyond the behaviour tier."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

from trainspec.oracle.clipping import adaptive_norms
from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import X, Y, descent, flat, mirrored, network, ones, rows, sgd, step_for
from trainspec.suite.api.helpers import caught_warnings
from trainspec.suite.api.tables import table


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


def with_groups(api, groups_of):
    model = network()
    return step_for(api, model, groups_of(model.trainable_variables))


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
    "discriminator_loss_fn must be": lambda api: linear_gan(api, discriminator_loss_fn=lambda: 0.0),
    "loss_fn must return a scalar": lambda api: api.create_train_step(lambda b: (1.0,) * 3, sgd(), network())(X),
    "place of a MultiOptimizer": lambda api: descent(api, type("MultiOptimizer", (tf.keras.optimizers.SGD,), {})()),
    "has two optimizers": lambda api: with_groups(api, lambda weights: {sgd(): weights, sgd(): weights[:1]}),
    "There are no variables": lambda api: with_groups(api, lambda weights: {sgd(): weights, sgd(): []}),
    "in place of the": lambda api: with_groups(
        api, lambda weights: {sgd(): weights[:1], sgd(gradient_accumulation_steps=2): weights[1:]}
    ),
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


@requirement("TRAINSTEP-024", SAFETY, sources.OURS, quick=None)
@table(
    "loss_fn batches expected",
    [
        ("pair_as_list", lambda w, b: [w * b[0], b[1]], [(2.0, 1.0), (6.0, 3.0)], -5),
        ("weight_as_number", lambda w, b: (w * tf.reduce_mean(b), 2), [[2.0], [6.0] * 3], -4),
        ("rows_after_a_scalar", lambda w, b: w * b[0], [(2.0, [0.0]), (6.0, [0.0] * 3)], -5),
        ("rows_after_none", lambda w, b: w * b[2], [(None, [0.0], 2.0), (None, [0.0] * 3, 6.0)], -5),
        ("first_column", lambda w, b: w * b[2], [([0.0], [0.0] * 2, 2.0), ([0.0] * 3, [0.0] * 2, 6.0)], -5),
        ("scalar_is_one_row", lambda w, b: w * tf.reduce_mean(b), [2.0, [6.0] * 3], -5),
    ],
)
def test_a_batchs_weight(api, loss_fn, batches, expected):
    """A batch counts by the weight that `loss_fn` gives, or else by the rows of its first tensor that has any."""
    weight = tf.Variable(0.0)
    step = api.create_train_step(lambda batch: loss_fn(weight, batch), sgd(1.0), [weight], accumulate=2)
    for batch in batches:
        is_tuple = isinstance(batch, tuple)
        step(tuple(part and tf.constant(part) for part in batch) if is_tuple else tf.constant(batch))
    assert weight.numpy() == expected


@requirement("TRAINSTEP-025", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("rows", [3, 100_000], ids=["small", "large"])
def test_a_cycle_with_sparse_and_missing_gradients(api, rows):
    """In a model of any size, a cycle sums sparse gradients, passes over an unused variable, and refuses a NaN."""
    embeddings, unused = tf.Variable(tf.zeros(rows)), tf.Variable(1.0)

    def loss_fn(batch):
        return batch[1] * tf.reduce_sum(tf.gather(embeddings, batch[0]))

    step = api.create_train_step(loss_fn, sgd(1.0, weight_decay=0.5), [unused, embeddings], accumulate=2)
    step((tf.constant([0, 0]), tf.constant(1.0)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is inf or nan\. No variable"):
        step((tf.constant([0, 1]), tf.constant(np.nan)))
    assert not embeddings.numpy().any()
    step((tf.constant([0, 2]), tf.constant(4.0)))
    assert embeddings.numpy()[:3].tolist() == [-3, 0, -2] and unused.numpy() == 1


@requirement("TRAINSTEP-026", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("way", ["flush", "epoch_end"])
def test_a_short_cycle_is_guarded_too(api, way):
    """The update of an unfinished cycle is guarded as any other is, in `flush` and at an epoch's end."""
    step, weight = descent(api, accumulate=2, transform_grads_fn=lambda pairs: [(g / 0, v) for g, v in pairs])
    if way == "flush":
        step(tf.ones(1))
    with pytest.raises(tf.errors.InvalidArgumentError, match="The gradient of weight"):
        step.flush() if way == "flush" else api.fit(step, ones(1), None)
    assert weight.numpy() == 0


@requirement("TRAINSTEP-027", SAFETY, sources.OURS, quick=None)
def test_the_first_bad_gradient_is_named(api):
    """Of several gradients that are not finite, the error names that of the first variable."""
    variables = [tf.Variable(value, name=name) for name, value in [("good", 1.0), ("first", 0.0), ("second", 0.0)]]
    step = api.create_train_step(lambda _: sum(map(tf.sqrt, variables)), sgd(), variables)
    with pytest.raises(tf.errors.InvalidArgumentError, match="The gradient of first"):
        step(X)


@requirement("TRAINSTEP-028", SAFETY, sources.OURS, quick=None)
def test_the_loss_scale_stays_finite(api):
    """A dynamic loss scale does not double past float32's range, where no halving would bring it back."""
    optimizer = tf.keras.optimizers.LossScaleOptimizer(sgd(1.0), 2.0**126, dynamic_growth_steps=1)
    step, weight = descent(api, optimizer)
    for _ in range(3):
        step(tf.constant([0.25]))
    assert optimizer.dynamic_scale.numpy() == 2.0**127 and weight.numpy() == -0.75


@requirement("TRAINSTEP-029", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("has_penalty", [False, True])
def test_an_activity_penalty_is_a_mean_and_is_added_once(api, has_penalty):
    """An activity regularizer counts by its mean over the examples. `loss_fn` may read `losses` only if it is empty."""
    penalty = tf.keras.regularizers.L2(1) if has_penalty else None
    layer = tf.keras.layers.Dense(1, kernel_initializer="ones", activity_regularizer=penalty)
    model, batch = tf.keras.Sequential([tf.keras.Input((1,)), layer]), tf.constant([[1.0], [3.0]])
    step = api.create_train_step(lambda x: tf.reduce_mean(model(x)), sgd(0.0), model)
    assert step(batch).numpy() == 2 + 5 * has_penalty
    with pytest.raises(ValueError, match="the step adds them") if has_penalty else contextlib.nullcontext():
        assert adding_the_penalties(api, model)(batch).numpy() == 2
    assert layer.activity_regularizer is penalty


@requirement("TRAINSTEP-030", SAFETY, sources.OURS, quick=None)
def test_a_batch_that_is_shared_out_already(api):
    """Under a strategy, a step also takes a batch that has been shared out already, and weights each share by size."""
    strategy, shares = mirrored(2), [tf.constant([2.0]), tf.constant([6.0] * 3)]
    with strategy.scope():
        step, weight = descent(api)
    step(strategy.experimental_distribute_values_from_function(lambda own: shares[own.replica_id_in_sync_group]))
    assert weight.numpy() == -5


@requirement("TRAINSTEP-031", SAFETY, sources.OURS, quick=None)
def test_what_a_gans_loss_is_given(api):
    """A GAN's loss gets each network, its variables, and for each real example `noise_dims` standard normals."""
    generator, critic, seen, noise = network(inputs=50), network(inputs=1), [], []

    def loss_fn(gan):
        seen.append(gan)
        tf.numpy_function(lambda inputs: noise.append(inputs) or [], [gan.generator_inputs], [])
        return tf.reduce_mean(gan.discriminator_fn(gan.generated_data))

    api.create_gan_step(generator, critic, sgd(), sgd(), discriminator_loss_fn=loss_fn, noise_dims=50)(Y)
    assert seen[0].generator_fn is generator
    assert list(map(id, seen[0].generator_variables)) == list(map(id, generator.trainable_variables))
    assert list(map(id, seen[0].discriminator_variables)) == list(map(id, critic.trainable_variables))
    assert noise[0].shape == (len(Y), 50) and abs(noise[0].mean()) < 0.2 and 0.8 < noise[0].std() < 1.2


@requirement("TRAINSTEP-032", SAFETY, sources.OURS, quick=None)
def test_adaptive_clipping_forgets_an_overflow(api):
    """An update that is skipped leaves the averages of `adaptive_clipping_fn` as they were."""
    norms, moves = [1.0, 40.0, 6.0], []
    step, weight = descent(api, transform_grads_fn=api.adaptive_clipping_fn(), skip_overflows=True)
    for norm in norms:
        step(tf.constant([np.inf]))
        weight.assign(0.0)
        step(tf.constant([norm]))
        moves.append(-weight.numpy())
    np.testing.assert_allclose(moves, [clipped for clipped, _ in adaptive_norms(norms)], rtol=1e-5)


@requirement("TRAINSTEP-033", SAFETY, sources.OURS, quick=None)
def test_a_network_that_is_not_trained_sees_its_own_updates(api):
    """In the other's turn, a GAN's network computes with what it assigns, as spectral normalization does."""

    class Doubling(tf.keras.layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight((), "ones")

        def call(self, inputs, training=False):
            if training:
                self.factor.assign(2 * self.factor)
            return self.factor * inputs

    maker = tf.keras.Sequential([tf.keras.Input((1,)), Doubling()])
    critic = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1, kernel_initializer="ones")])
    losses = api.create_gan_step(maker, critic, sgd(), sgd())((tf.fill([1, 1], 3.0), tf.zeros([1, 1])))
    assert losses["discriminator_loss"].numpy() == 6 and flat(maker).tolist() == [1]


@requirement("TRAINSTEP-034", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_backward_pass_is_scaled(api, replicas):
    """On each replica the backward pass starts from the loss scale, times the share's size over the mean share's."""
    upstream = []

    @tf.custom_gradient
    def noting(value):
        def gradient(given):
            tf.numpy_function(lambda number: upstream.append(number) or [], [given], [])
            return given

        return value + 0, gradient

    with (mirrored(2) if replicas > 1 else tf.distribute.get_strategy()).scope():
        weight = tf.Variable(0.0)
        step = api.create_train_step(lambda _: noting(weight + 0), sgd(1.0, loss_scale_factor=24.0), [weight])
    step(tf.ones(3))
    assert sorted(upstream) == pytest.approx([16, 32] if replicas > 1 else [24]) and weight.numpy() == pytest.approx(-1)


@requirement("TRAINSTEP-035", SAFETY, sources.OURS, quick=None)
def test_a_gan_in_float64(api):
    """A GAN of float64 networks takes its turns too, on real data of another type."""
    keras, options = tf.keras, {"use_bias": False, "kernel_initializer": "ones", "dtype": "float64"}
    networks = [
        keras.Sequential([keras.Input((1,), dtype="float64"), keras.layers.Dense(1, **options)]) for _ in range(2)
    ]
    step, batch = api.create_gan_step(*networks, sgd(), sgd()), (tf.ones([1, 1], tf.float64), tf.fill([1, 1], 5))
    assert [step(batch)[name].numpy() for name in ("discriminator_loss", "generator_loss")] == [-4, -3]
    assert flat(*networks).tolist() == [2.5, 3]
