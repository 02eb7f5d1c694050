"""Weight clipping, conditioning, spectral normalisation, and instance, group and virtual batch norm."""

import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.api.gan_support import need_parameter
from trainspec.suite.api.helpers import initialized_session, sgd, state_of, variable
from trainspec.suite.api.tables import table

FLOAT32 = TOLERANCES["float32"]
_draws = np.random.RandomState(0)
IMAGES, OTHERS = (_draws.normal(1, 2, shape).astype("float32") for shape in [(3, 4, 6, 4), (2, 4, 6, 4)])
# Its first singular value stands well above the second, so that the power iteration settles soon.
KERNEL = (_draws.normal(size=(2, 3, 4)) + 2).astype("float32")
LARGEST = np.linalg.svd(KERNEL.reshape(6, 4), compute_uv=False)[0]
AFFINE = {"beta": tf.constant_initializer([1, 2, 3, 4]), "gamma": tf.constant_initializer([4, 3, 2, 1])}


@pytest.fixture
def features(api):
    return api.features


def shapes_by_name():
    return {one.op.name: one.shape.as_list() for one in tf.global_variables()}


def standardised(values, axes, epsilon):
    return (values - values.mean(axes, keepdims=True)) / np.sqrt(values.var(axes, keepdims=True) + epsilon)


def after_one_step(optimizer, loss):
    train_op = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    with initialized_session() as session:
        session.run(train_op)
        return state_of(session)


@requirement("FEATURE-001", CORE, sources.TF_GAN)
@pytest.mark.parametrize("form", ["variables", "model"])
def test_weight_clipping(features, form, resource):
    """After an update, each entry of the chosen variables is within the limit, and other variables are not clipped."""
    clipped, free = (variable(name, [0.1, 0, -2], resource) for name in ("clipped", "free"))
    if form == "model":
        optimizer = features.clip_discriminator_weights(
            sgd(), types.SimpleNamespace(discriminator_variables=[clipped]), 0.5
        )
    else:
        optimizer = features.clip_variables(sgd(), [clipped], 0.5)
    state = after_one_step(optimizer, tf.reduce_sum((clipped + free) * [0.3, -3, 1]))
    assert_close(state, {"clipped": [-0.2, 0.5, -0.5], "free": [-0.2, 3, -3], "global_step": 1})


@requirement("FEATURE-002", CORE, sources.TF_GAN)
@table(
    "rows expected",
    [("dense", None, [[0.6, 0.8], [0.1, 0], [0, -1]]), ("sparse", [0, 1], [[0.6, 0.8], [0.1, 0], [0, -4]])],
)
def test_norm_clipping(features, rows, expected, resource):
    """`VariableClippingOptimizer` limits the norm over the given axes, for a sparse gradient in its own rows alone."""
    weight = variable("weight", [[4, 5], [1.1, 1], [0, -4]], resource)
    loss = tf.reduce_sum(weight * [[1], [1], [0]] if rows is None else tf.gather(weight, rows))
    optimizer = features.VariableClippingOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), {weight: [1]}, 1.0)
    assert_close(after_one_step(optimizer, loss)["weight"], expected, tolerance=FLOAT32)
    assert optimizer.get_slot_names() == ["momentum"] and optimizer.get_slot(weight, "momentum") is not None


@requirement("FEATURE-003", SAFETY, sources.OURS)
def test_repeated_row_is_clipped_once(features):
    """A row that a batch looks up twice ends at the limit, and not beyond it."""
    weight = variable("weight", [[5], [0]])
    optimizer = features.clip_variables(sgd(), [weight], 1.0)
    assert_close(after_one_step(optimizer, tf.reduce_sum(tf.gather(weight, [0, 0])))["weight"], [[1], [0]])


@requirement("FEATURE-004", CORE, sources.TF_GAN)
@pytest.mark.parametrize("form", ["tensor", "onehot"])
def test_conditioning(features, form):
    """Conditioning adds an affine map of the flattened condition, or of the label's embedding, for any batch size."""
    images = tf.placeholder_with_default(IMAGES, [None, 4, 6, 4])
    if form == "tensor":
        condition, outputs = IMAGES[:, 0, :2], features.condition_tensor(images, tf.constant(IMAGES[:, 0, :2]))
    else:
        outputs = features.condition_tensor_from_onehot(images, tf.one_hot([2, 0, 2], 5), embedding_size=7)
    with initialized_session() as session:
        bias = next(one for one in tf.trainable_variables() if one.shape.ndims == 1)
        session.run(bias.assign(np.arange(96)))
        values = {tuple(value.shape): value for value in state_of(session).values()}
        condition = condition.reshape(3, 8) if form == "tensor" else values[5, 7][[2, 0, 2]]
        mapped = condition @ values[condition.shape[1], 96] + np.arange(96)
        assert_close(session.run(outputs), IMAGES + mapped.reshape(IMAGES.shape), tolerance=FLOAT32)
    # TF-GAN's names, or tf.contrib's.
    layers = [{"dense/kernel", "dense/bias"}, {"fully_connected/weights", "fully_connected/biases"}]
    assert set(shapes_by_name()) - {"embedding"} in layers and ("embedding" in shapes_by_name()) == (form == "onehot")


@requirement("FEATURE-005", CORE, sources.TF_GAN, quick=None)
def test_spectral_norm(features):
    """With enough rounds the estimate is the largest singular value, and its gradient that of the value."""
    kernel = tf.constant(KERNEL)
    norm = features.compute_spectral_norm(kernel, power_iteration_rounds=30, name="own")
    left, _, right = np.linalg.svd(KERNEL.reshape(6, 4))
    with initialized_session() as session:
        value, (gradient,) = session.run([norm, tf.gradients(norm, kernel)])
    assert_close(value, LARGEST, tolerance=FLOAT32)
    assert_close(gradient.reshape(6, 4), np.outer(left[:, 0], right[0]), tolerance=FLOAT32)
    assert shapes_by_name() == {"own/spectral_norm_u": [6, 1]} and not tf.trainable_variables()


def spectral(features, way, **options):
    """An estimate of the largest singular value."""
    if way == "getter":
        with tf.variable_scope("layer", custom_getter=features.spectral_normalization_custom_getter(**options)):
            return KERNEL[0, 0, 0] / variable("kernel", KERNEL)[0, 0, 0]
    if way == "regularizer":
        return 2 * features.spectral_norm_regularizer(0.5, **options)(tf.constant(KERNEL))
    if way == "normalize":
        return KERNEL[0, 0, 0] / features.spectral_normalize(tf.constant(KERNEL), **options)[0, 0, 0]
    return features.compute_spectral_norm(tf.constant(KERNEL), **options)


WAYS = ["norm", "normalize", "regularizer", "getter"]


def from_a_poor_start(estimate, times):
    (vector,) = (one for one in tf.global_variables() if one.op.name.endswith("spectral_norm_u"))
    left = np.linalg.svd(KERNEL.reshape(6, 4))[0]
    with initialized_session() as session:
        session.run(vector.assign(left[:, 1:2] + 0.01 * left[:, :1]))
        return [session.run(estimate) for _ in range(times)]


@requirement("FEATURE-006", CORE, sources.TF_GAN)
@pytest.mark.parametrize("way", WAYS)
@table("rounds times", [("over_runs", 1, 12), ("over_rounds", 12, 1)])
def test_power_iteration_goes_on(features, way, rounds, times):
    """The power iteration goes on from run to run as from round to round, in each function that uses it."""
    estimates = from_a_poor_start(spectral(features, way, power_iteration_rounds=rounds), times)
    assert_close(estimates[-1], LARGEST, tolerance=FLOAT32)
    assert times == 1 or estimates[0] < 0.9 * LARGEST


@requirement("FEATURE-007", CORE, sources.TF_GAN)
@pytest.mark.parametrize("way", WAYS)
def test_inference_stores_nothing(features, way):
    """With `training=False` the stored vector does not move."""
    need_parameter(features.compute_spectral_norm, "training")
    assert len(set(from_a_poor_start(spectral(features, way, training=False), 3))) == 1


@requirement("FEATURE-008", CORE, sources.TF_GAN)
@pytest.mark.parametrize("way", ["normalize", "getter"])
def test_inequality(features, way, evaluate):
    """With `equality_constrained=False`, a weight whose norm is below 1 is left as it is."""
    need_parameter(features.spectral_normalize, "equality_constrained")
    small = KERNEL / 100
    if way == "getter":
        getter = features.spectral_normalization_custom_getter(equality_constrained=False)
        with tf.variable_scope("layer", custom_getter=getter):
            weight = variable("kernel", small)
    else:
        weight = features.spectral_normalize(tf.constant(small), equality_constrained=False, name="own")
        assert list(shapes_by_name()) == ["own/spectral_norm/spectral_norm_u"]
    assert_close(evaluate(weight), small)


@requirement("FEATURE-009", CORE, sources.TF_GAN)
@table(
    "options picked",
    [
        ("usual", {}, ["depthwise_weights", "kernel"]),
        ("own", {"name_filter": lambda name: name.endswith("table")}, ["table"]),
    ],
)
def test_getter_picks_by_name(features, options, picked):
    """The getter normalises kernels and weights, or what `name_filter` picks, and keeps a vector named after each."""
    with tf.variable_scope("net", custom_getter=features.spectral_normalization_custom_getter(**options)):
        for name in ("kernel", "depthwise_weights", "table", "kernel_bias"):
            variable(name, KERNEL)
    vectors = sorted(name for name in shapes_by_name() if name.endswith("_u"))
    assert vectors == [f"net/net/{name}/spectral_normalize/spectral_norm/spectral_norm_u" for name in picked]


@requirement("FEATURE-010", CORE, sources.TF_GAN)
def test_regularizer_scale(features):
    """A regularizer's scale of 0.0 turns it off, and an integer or a negative one is refused."""
    assert features.spectral_norm_regularizer(0.0)(tf.constant(KERNEL)) is None
    assert features.spectral_norm_regularizer(0.1, scope="own")(tf.constant(KERNEL)).name.startswith("own")
    for scale in (1, -0.1):
        with pytest.raises(ValueError):
            features.spectral_norm_regularizer(scale)


def normalised(features, kind, **options):
    """The result and the expected one before the affine map, both with the channels last."""
    first = tf.transpose(IMAGES, [0, 3, 1, 2])
    if kind.startswith("instance"):
        expected = standardised(IMAGES, (1, 2), options.get("epsilon", 1e-6))
        if kind == "instance":
            return features.instance_norm(IMAGES, **options), expected
        return tf.transpose(features.instance_norm(first, data_format="NCHW", **options), [0, 2, 3, 1]), expected
    axes = (2, 4) if kind == "group_by_row" else (1, 2, 4)
    expected = standardised(IMAGES.reshape(3, 4, 6, 2, 2), axes, options.get("epsilon", 1e-6)).reshape(IMAGES.shape)
    if kind == "group_channels_first":
        return tf.transpose(features.group_norm(first, 2, 1, (2, 3), **options), [0, 2, 3, 1]), expected
    more = {"group_by_row": {"reduction_axes": [2]}, "group_one_pass": {"mean_close_to_zero": True}}.get(kind, {})
    return features.group_norm(tf.placeholder_with_default(IMAGES, [None, 4, 6, 4]), 2, **more, **options), expected


@requirement("FEATURE-011", CORE, sources.TF_GAN)
@pytest.mark.parametrize(
    "kind", ["instance", "instance_channels_first", "group", "group_channels_first", "group_by_row", "group_one_pass"]
)
def test_norms(features, evaluate, kind):
    """Instance and group norm standardise each example over its own axes, then apply `gamma` and `beta` by channel."""
    outputs, expected = normalised(features, kind, epsilon=0.5, param_initializers=AFFINE)
    assert_close(evaluate(outputs), expected * [4, 3, 2, 1] + [1, 2, 3, 4], tolerance=FLOAT32)
    scope = "InstanceNorm" if kind.startswith("instance") else "GroupNorm"
    assert shapes_by_name() == {f"{scope}/beta": [4], f"{scope}/gamma": [4]} and len(tf.trainable_variables()) == 2


@requirement("FEATURE-012", CORE, sources.TF_GAN)
@pytest.mark.parametrize("kind", ["instance", "group"])
@table("off kept", [("no_center", "center", "gamma"), ("no_scale", "scale", "beta")])
def test_norm_options(features, evaluate, kind, off, kept):
    """A norm's variables can be left out, frozen, named and reused. Its output can be activated and collected."""
    options = {off: False, "scope": "own", "trainable": False, "activation_fn": tf.nn.relu}
    normalised(features, kind, **options)
    outputs, expected = normalised(features, kind, reuse=True, outputs_collections="ends", **options)
    assert_close(evaluate(outputs), np.maximum(expected, 0), tolerance=FLOAT32)
    assert list(shapes_by_name()) == [f"own/{kept}"] and not tf.trainable_variables()
    assert tf.get_collection("ends") == [outputs]


@requirement("FEATURE-013", CORE, sources.TF_GAN)
@table("order", [("channels_last", (0, 1, 2, 3)), ("channels_first", (0, 3, 1, 2)), ("batch_second", (1, 0, 2, 3))])
def test_virtual_batch_norm(features, evaluate, order):
    """`VBN` gives each example what batch norm would give it in the reference batch, with that example added."""
    options = {f"{name}_initializer": value for name, value in AFFINE.items()}
    norm = features.VBN(tf.transpose(IMAGES, order), order.index(3), 0.5, batch_axis=order.index(0), **options)
    outputs = evaluate([norm(tf.transpose(OTHERS, order)), norm.reference_batch_normalization()])
    joined = [standardised(np.concatenate([[row], IMAGES]), (0, 1, 2), 0.5)[0] for row in OTHERS]
    for actual, expected in zip(outputs, [np.array(joined), standardised(IMAGES, (0, 1, 2), 0.5)]):
        assert_close(actual, (expected * [4, 3, 2, 1] + [1, 2, 3, 4]).transpose(order), tolerance=FLOAT32)
    assert shapes_by_name() == {"VBN/beta": [4], "VBN/gamma": [4]}


@requirement("FEATURE-014", CORE, sources.TF_GAN)
@table("off kept", [("no_center", "center", "gamma"), ("no_scale", "scale", "beta")])
def test_virtual_batch_norm_options(features, evaluate, off, kept):
    """`VBN`'s variables can be left out, frozen, named and regularised."""
    penalty = {f"{kept}_regularizer": lambda weight: tf.reduce_sum(weight * 0 + 2)}
    features.VBN(tf.constant(IMAGES), trainable=False, name="own", **{off: False}, **penalty)
    assert list(shapes_by_name()) == [f"own/{kept}"] and not tf.trainable_variables()
    assert evaluate(tf.losses.get_regularization_loss()) == 8


@requirement("FEATURE-015", CORE, sources.TF_GAN)
@table(
    "name arguments",
    [
        ("negative_clip", "clip_variables", lambda: (sgd(), [], -1.0)),
        ("flat_condition", "condition_tensor", lambda: (tf.zeros([2, 3]), tf.zeros([2]))),
        ("flat_labels", "condition_tensor_from_onehot", lambda: (tf.zeros([2, 3]), tf.zeros([2]))),
        ("unknown_channels", "instance_norm", lambda: (tf.placeholder(tf.float32, [2, 3, None]),)),
        ("uneven_groups", "group_norm", lambda: (IMAGES, 3)),
        ("channels_reduced", "group_norm", lambda: (IMAGES, 2, -1, (-1,))),
        ("channels_are_the_batch", "VBN", lambda: (tf.constant(IMAGES), 0)),
        ("other_batch", "condition_tensor", lambda: (tf.zeros([2, 3]), tf.zeros([4, 1]))),
        ("axis_out_of_range", "group_norm", lambda: (IMAGES, 2, 4)),
        ("unknown_rank", "instance_norm", lambda: (tf.placeholder(tf.float32),)),
        ("filter_is_no_function", "spectral_normalization_custom_getter", lambda: ("kernel",)),
    ],
)
def test_refusals(features, name, arguments):
    """A limit, a shape or an axis that makes no sense is a `ValueError`."""
    function = getattr(features, name)
    with pytest.raises(ValueError):
        function(*arguments())


@requirement("FEATURE-016", CORE, sources.TF_GAN)
@table("kind epsilon", [("instance", "instance", 1e-6), ("group", "group", 1e-6), ("virtual", "virtual", 1e-3)])
def test_usual_epsilon(features, evaluate, kind, epsilon):
    """Unless it is given, `epsilon` is 1e-6, and 1e-3 for `VBN`."""
    faint = tf.constant(np.sqrt(epsilon) * np.reshape([1, -1], (1, 2, 1, 1)), tf.float32)
    norms = {
        "instance": lambda: features.instance_norm(faint),
        "group": lambda: features.group_norm(faint, 1),
        "virtual": lambda: features.VBN(faint)(faint),
    }
    assert_close(evaluate(norms[kind]()).ravel(), [0.5**0.5, -(0.5**0.5)], tolerance=FLOAT32)


@requirement("FEATURE-017", CORE, sources.TF_GAN)
def test_one_condition_for_all_rows(features, evaluate):
    """A condition of one example is added to every example of a matrix."""
    rows = evaluate(
        features.condition_tensor(tf.placeholder_with_default(tf.zeros([2, 3]), [None, 3]), tf.ones([1, 4]))
    )
    assert rows.shape == (2, 3) and rows[0].any() and np.array_equal(*rows)


@requirement("FEATURE-018", CORE, sources.TF_GAN)
@table("shape dtype", [("vector", [3], "float32"), ("integers", [3, 3], "int32")])
def test_getter_needs_a_matrix(features, shape, dtype):
    """The spectral getter refuses a variable that its filter picks and that is no matrix of floats."""
    getter = features.spectral_normalization_custom_getter(lambda name: name.endswith("picked"))
    with tf.variable_scope("net", custom_getter=getter), pytest.raises(ValueError):
        tf.get_variable("picked", shape, dtype, tf.ones_initializer())


@requirement("FEATURE-019", CORE, sources.TF_GAN)
def test_unknown_data_format(features):
    """`instance_norm` refuses a `data_format` other than "NHWC" and "NCHW"."""
    instance_norm = features.instance_norm
    with pytest.raises(ValueError, match="data_format"):
        instance_norm(tf.constant(IMAGES), data_format="CHWN")


@requirement("FEATURE-020", CORE, sources.TF_GAN)
def test_default_sizes(features):
    """Unless they are given, a label's embedding has 256 entries, and group norm 32 groups."""
    features.condition_tensor_from_onehot(tf.zeros([2, 3]), tf.one_hot([0, 1], 5))
    assert [5, 256] in shapes_by_name().values()
    channels = np.random.RandomState(0).normal(size=(1, 2, 1, 64)).astype("float32")
    normalised = features.group_norm(tf.constant(channels))
    with initialized_session() as session:
        expected = standardised(channels.reshape(1, 2, 1, 32, 2), (1, 2, 4), 1e-6).reshape(channels.shape)
        assert_close(session.run(normalised), expected, tolerance=FLOAT32)


@requirement("FEATURE-021", SAFETY, sources.OURS)
@pytest.mark.parametrize("kind", ["instance", "group", "group_one_pass", "virtual_batch"])
def test_norms_keep_float64(features, evaluate, kind):
    """A norm of float64 values is computed in float64."""
    values = IMAGES.astype("float64") + 1000  # The variance would drown in float32.
    inputs, grouped = tf.constant(values), values.reshape(3, 4, 6, 2, 2)
    if kind == "instance":
        found, expected = features.instance_norm(inputs, epsilon=0.5), standardised(values, (1, 2), 0.5)
    elif kind == "virtual_batch":
        found = features.VBN(inputs, epsilon=0.5).reference_batch_normalization()
        expected = standardised(values, (0, 1, 2), 0.5)
    else:
        found = features.group_norm(inputs, 2, epsilon=0.5, mean_close_to_zero=kind == "group_one_pass")
        expected = standardised(grouped, (1, 2, 4), 0.5).reshape(values.shape)
    assert_close(evaluate(found), expected, tolerance=TOLERANCES["float64"])


@requirement("FEATURE-022", CORE, sources.TF_GAN)
def test_condition_of_another_batch_size(features):
    """A condition with several examples, but not as many as the tensor, is a `ValueError`, whatever its width."""
    for rows, width in [(1, 1), (1, 4), (3, 1), (3, 4)]:
        with tf.Graph().as_default(), pytest.raises(ValueError):
            features.condition_tensor(tf.zeros([rows, 2]), tf.zeros([2, width]))


@requirement("FEATURE-023", CORE, sources.TF_GAN)
def test_what_clipping_leaves_alone(features):
    """A variable with no gradient is not clipped, nor are the rows that a sparse gradient lacks."""
    table, unused = variable("table", [[5, -5], [5, 5]]), variable("unused", [5])
    optimizer = features.clip_variables(sgd(), [table, unused], 0.25)
    state = after_one_step(optimizer, tf.reduce_sum(tf.gather(table, [0])))
    assert_close(state, {"table": [[0.25, -0.25], [5, 5]], "unused": [5], "global_step": 1})


@requirement("FEATURE-024", SAFETY, sources.OURS)
@table(
    "axis expected",
    [
        ("first", 0, [[0.6, 0], [0.8, 1]]),
        ("first_from_the_end", -2, [[0.6, 0], [0.8, 1]]),
        ("last_from_the_end", -1, [[1, 0], [4, 2]]),
    ],
)
def test_a_norm_over_rows_takes_all_of_them(features, axis, expected):
    """Under a sparse gradient, a norm over the rows takes all of them, however its axis is written."""
    weight = variable("weight", [[4, 1], [4, 2]])
    optimizer = features.VariableClippingOptimizer(sgd(), {weight: [axis]}, tf.constant(1.0))
    assert_close(
        after_one_step(optimizer, tf.reduce_sum(tf.gather(weight, [0])))["weight"], expected, tolerance=FLOAT32
    )


@requirement("FEATURE-025", CORE, sources.TF_GAN)
def test_clipping_is_locked_and_in_place(features):
    """`clip_variables` locks each variable, and computes its clipped value on that variable's device."""
    weight = variable("weight", [[3, 4]], resource=False)
    optimizer = features.clip_variables(sgd(), [weight], 0.5)
    optimizer.apply_gradients([(tf.constant([[1.0, 1.0]]), weight)])
    by_type = {op.type: op for op in tf.get_default_graph().get_operations()}
    assert by_type["AssignSub"].get_attr("use_locking") and b"loc:@weight" in by_type["Maximum"].colocation_groups()


@requirement("FEATURE-026", CORE, sources.TF_GAN)
def test_shapes_of_norms(features):
    """A norm's result keeps its static shape. `VBN` takes any axis from either end, and refuses another shape."""
    images = tf.placeholder(tf.float32, [None, 4, 6, 4])
    for outputs in (features.instance_norm(images), features.group_norm(images, 2)):
        assert outputs.shape.as_list() == [None, 4, 6, 4]
    features.VBN(tf.constant(IMAGES), axis=-4, batch_axis=1)
    assert shapes_by_name()["VBN/beta"] == [3]
    norm = features.VBN(tf.constant(IMAGES))
    for call in (
        lambda: norm(tf.zeros([3, 1, 6, 4])),
        lambda: features.VBN(images, -5),
        lambda: features.VBN(images, 7),
    ):
        with pytest.raises(ValueError):
            call()


@requirement("FEATURE-027", SAFETY, sources.OURS)
def test_counts_of_rounds_and_groups(features):
    """Fewer than one round of the power iteration or one group, or a clipping limit of 0, is a `ValueError`."""
    for call in [
        lambda: features.compute_spectral_norm(tf.constant(KERNEL), 0),
        lambda: features.group_norm(tf.constant(IMAGES), 0),
        lambda: features.group_norm(tf.constant(IMAGES), -2),
        lambda: features.clip_variables(sgd(), [], 0.0),
    ]:
        with pytest.raises(ValueError):
            call()


@requirement("FEATURE-028", CORE, sources.TF_GAN)
def test_getter_refuses_its_own_vector(features):
    """A filter that also picks the power iteration's own vector is a `ValueError`."""
    getter = features.spectral_normalization_custom_getter(lambda name: True)
    with tf.variable_scope("net", custom_getter=getter), pytest.raises(ValueError):
        variable("kernel", KERNEL)


@requirement("FEATURE-029", CORE, sources.TF_GAN, quick=None)
def test_regularizer_of_a_scheduled_scale(features, evaluate):
    """A regularizer's scale may be a tensor."""
    penalty = features.spectral_norm_regularizer(tf.constant(0.5), 30)(tf.constant(KERNEL))
    assert_close(evaluate(penalty), LARGEST / 2, tolerance=FLOAT32)


@requirement("FEATURE-030", SAFETY, sources.OURS)
def test_half_precision_is_summed_in_single(features, evaluate):
    """`VBN` takes float16 values whose squares only fit in that type as a mean."""
    values = np.float16([[300], [-300], *[[0]] * 16])
    outputs = evaluate(features.VBN(tf.constant(values)).reference_batch_normalization())
    np.testing.assert_allclose(outputs, values / 100, atol=0.01)


@requirement("FEATURE-031", SAFETY, sources.OURS)
def test_clipping_hands_on_the_optimizers_variables(features):
    """A clipping optimizer lists the variables of the one that it wraps, so that they can be initialised."""
    weight, inner = variable("weight", [1]), tf.train.MomentumOptimizer(1.0, 0.5)
    optimizer = features.clip_variables(inner, [weight], 0.5)
    optimizer.minimize(tf.reduce_sum(weight))
    assert [one.name for one in optimizer.variables()] == [inner.get_slot(weight, "momentum").name]
