"""Options in pairs: a GAN's norms and tensor pool."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.gan_support import FLOAT32
from trainspec.suite.api.helpers import initialized_session, sgd, state_of, variable
from trainspec.suite.pairs import covering_rows, in_pairs

_draws = np.random.RandomState(0)
# 64 channels, for the 32 groups of the default.
IMAGES, OTHERS = (_draws.normal(1, 2, [2, 3, 4, 64]).astype("float32") for _ in range(2))
KERNEL = _draws.normal(size=(5, 4)).astype("float32") / 10
INITIALIZERS = {"beta": tf.constant_initializer(0.5), "gamma": tf.constant_initializer(2.0)}
NORM = "center scale epsilon activation_fn param_initializers reuse outputs_collections trainable scope"
# With neither variable, the options for them would have no effect.
NORM_APART = {"center": "scale"}
NO_VARIABLES = ["center scale param_initializers"]


def standardised(values, axes, epsilon):
    values = values.astype("float64")
    return (values - values.mean(axes, keepdims=True)) / np.sqrt(values.var(axes, keepdims=True) + epsilon)


def assert_variables(options, scope):
    names = {f"{scope}/{name}" for name, switch in [("beta", "center"), ("gamma", "scale")] if switch not in options}
    assert {weight.op.name for weight in tf.global_variables()} == names
    assert len(tf.trainable_variables()) == len(names) * ("trainable" not in options)


def assert_norm(norm, evaluate, given, default_scope, inputs, standardise, **own):
    options = given.pick(
        norm,
        center=False,
        scale=False,
        epsilon=0.5,
        activation_fn=tf.nn.softplus,
        param_initializers=INITIALIZERS,
        reuse=True,
        outputs_collections="ends",
        trainable=False,
        scope="own",
        **own,
    )
    if "reuse" in given:
        norm(inputs, **{**options, "reuse": None, "outputs_collections": None})
    outputs = norm(inputs, **options)
    expected = standardise(options.get("epsilon", 1e-6))
    if "param_initializers" in given:
        expected = expected * (1 if "scale" in given else 2) + (0 if "center" in given else 0.5)
    expected = np.logaddexp(0, expected) if "activation_fn" in given else expected
    assert_close(evaluate(outputs), expected, "the outputs", FLOAT32)
    assert_variables(options, options.get("scope", default_scope))
    assert tf.get_collection("ends") == ([outputs] if "outputs_collections" in given else [])


@requirement("PAIR-029", CORE, sources.TF_GAN)
@in_pairs(f"{NORM} data_format", {"reuse": "scope"}, NORM_APART, also=NO_VARIABLES)
def test_instance_norm(api, evaluate, given):
    """Each option of `instance_norm` has its effect, with and without each other one."""

    def standardise(epsilon):
        return standardised(IMAGES, (2, 3) if "data_format" in given else (1, 2), epsilon)

    inputs = tf.constant(IMAGES)
    assert_norm(api.features.instance_norm, evaluate, given, "InstanceNorm", inputs, standardise, data_format="NCHW")


@requirement("PAIR-030", CORE, sources.TF_GAN)
@in_pairs(
    f"{NORM} groups channels_axis reduction_axes mean_close_to_zero",
    {"reuse": "scope", "channels_axis": "reduction_axes"},
    NORM_APART,
    also=NO_VARIABLES,
)
def test_group_norm(api, evaluate, given):
    """Each option of `group_norm` has its effect, with and without each other one."""
    order = (0, 1, 3, 2) if "channels_axis" in given else (0, 1, 2, 3)

    def standardise(epsilon):
        grouped = IMAGES.reshape(2, 3, 4, 2 if "groups" in given else 32, -1)
        axes = (1, 4) if "reduction_axes" in given else (1, 2, 4)
        return standardised(grouped, axes, epsilon).reshape(IMAGES.shape).transpose(order)

    own = {"groups": 2, "channels_axis": 2, "reduction_axes": [1], "mean_close_to_zero": True}
    inputs = tf.constant(IMAGES.transpose(order))
    assert_norm(api.features.group_norm, evaluate, given, "GroupNorm", inputs, standardise, **own)


@requirement("PAIR-031", SAFETY, sources.docs("TF-GAN's VBN"))
@in_pairs(
    "axis epsilon center scale beta_initializer gamma_initializer beta_regularizer gamma_regularizer trainable name "
    "batch_axis",
    apart={"center": "scale beta_initializer beta_regularizer", "scale": "gamma_initializer gamma_regularizer"},
    also=["center scale beta_initializer gamma_initializer beta_regularizer gamma_regularizer"],
)
def test_virtual_batch_norm(api, evaluate, given):
    """Each option of `VBN` has its effect, with and without each other one."""
    options = given.pick(
        api.features.VBN,
        axis=2,
        epsilon=0.5,
        center=False,
        scale=False,
        beta_initializer=INITIALIZERS["beta"],
        gamma_initializer=INITIALIZERS["gamma"],
        beta_regularizer=lambda weight: tf.constant(1.0),
        gamma_regularizer=lambda weight: tf.constant(2.0),
        trainable=False,
        name="own",
        batch_axis=1,
    )
    order = [*((1, 0) if "batch_axis" in given else (0, 1)), *((3, 2) if "axis" in given else (2, 3))]
    outputs = api.features.VBN(tf.constant(IMAGES.transpose(order)), **options)(tf.constant(OTHERS.transpose(order)))
    rows = [standardised(np.concatenate([[row], IMAGES]), (0, 1, 2), options.get("epsilon", 1e-3))[0] for row in OTHERS]
    beta, gamma = (set() if switch in given else given for switch in ("center", "scale"))
    expected = np.array(rows) * (2 if "gamma_initializer" in gamma else 1) + 0.5 * ("beta_initializer" in beta)
    assert_close(evaluate(outputs), expected.transpose(order), "the outputs", FLOAT32)
    assert_variables(options, options.get("name", "VBN"))
    penalty = ("beta_regularizer" in beta) + 2 * ("gamma_regularizer" in gamma)
    assert evaluate(tf.losses.get_regularization_loss()) == penalty


SPECTRAL = {
    "power_iteration_rounds": 3,
    "training": False,
    "equality_constrained": False,
    "name": "own",
    "scope": "own",
    "name_filter": lambda name: name.endswith("table"),
}


def spectral(function, options, kernel):
    """What the kernel is divided by, or the estimate of its norm."""
    if function.__name__ == "spectral_normalization_custom_getter":
        with tf.variable_scope("layer", custom_getter=function(**options)):
            return kernel[0, 0] / variable("table" if "name_filter" in options else "kernel", kernel)[0, 0]
    if function.__name__ == "spectral_norm_regularizer":
        return function(1.0, **options)(tf.constant(kernel))
    found = function(tf.constant(kernel), **options)
    return kernel[0, 0] / found[0, 0] if found.shape.ndims else found


@requirement("PAIR-032", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize(
    "name",
    [
        "compute_spectral_norm",
        "spectral_normalize",
        "spectral_norm_regularizer",
        "spectral_normalization_custom_getter",
    ],
)
def test_spectral(api, name):
    """Each option of the spectral functions has its effect, with and without each other one."""
    function, start = getattr(api.features, name), np.ones([5, 1])
    # Without `equality_constrained`, a norm below 1 hides the other options, and one above 1 hides that option.
    for given, kernel in itertools.product(covering_rows(list(SPECTRAL), {}, {}), [KERNEL, 10 * KERNEL]):
        options, left = given.pick(function, **SPECTRAL), start
        for _ in range(options.get("power_iteration_rounds", 1)):
            right = kernel.T @ left / np.linalg.norm(kernel.T @ left)
            left = kernel @ right / np.linalg.norm(kernel @ right)
        with tf.Graph().as_default() as graph:
            estimate = spectral(function, options, kernel)
            vectors = [one for one in tf.global_variables() if one.op.name.endswith("spectral_norm_u")]
            assert len(vectors) == 1
            with initialized_session() as session:
                session.run(vectors[0].assign(start))
                found, stored = session.run(estimate), session.run(vectors[0])
        norm = np.linalg.norm(kernel @ right)
        assert_close(found, max(norm, 1) if "equality_constrained" in options else norm, name, FLOAT32)
        assert_close(stored, start if "training" in options else left, "the stored vector", FLOAT32)
        assert any(op.name.startswith("own") for op in graph.get_operations()) == bool({"name", "scope"} & {*options})


@requirement("PAIR-033", CORE, sources.TF_GAN)
@in_pairs("pool_size pooling_probability name")
def test_tensor_pool(api, given):
    """Each option of `tensor_pool` has its effect, with and without each other one."""
    options = given.pick(api.features.tensor_pool, pool_size=5, pooling_probability=1.0, name="own")
    value, size = tf.placeholder(tf.int32, []), options.get("pool_size", 50)
    pooled = api.features.tensor_pool(value, **options)
    with initialized_session() as session:
        is_fresh = [session.run(pooled, {value: step}) == step for step in range(size + 45)]
    assert (
        all(is_fresh[:size])
        and not all(is_fresh[size:])
        and any(is_fresh[size:]) == ("pooling_probability" not in given)
    )
    assert pooled.name.startswith("own") == ("name" in given)


@requirement("PAIR-041", CORE, sources.TF_CONTRIB)
@in_pairs("use_locking colocate_clip_ops_with_vars name global_step op_name")
def test_variable_clipping(api, given):
    """Each option of `VariableClippingOptimizer` and its `apply_gradients` has its effect, beside each other one."""
    create, weight = api.features.VariableClippingOptimizer, variable("weight", [[3, 4]], resource=False)
    options = given.pick(create, use_locking=True, colocate_clip_ops_with_vars=True, name="own")
    optimizer, step = create(sgd(), {weight: [1]}, 5.0, **options), tf.train.get_or_create_global_step()
    more = {**given.pick(optimizer.apply_gradients, global_step=step), "name": "op" if "op_name" in given else None}
    train_op = optimizer.apply_gradients([(tf.constant([[-3.0, -4.0]]), weight)], **more)
    with initialized_session() as session:
        session.run(train_op)
        assert_close(
            state_of(session),
            {"weight": [[3, 4]], "global_step": int("global_step" in given)},
            "the variables",
            FLOAT32,
        )
    assert train_op.name.partition("/")[0] == (more["name"] or options.get("name", "VariableClipping"))
    assert optimizer.get_name() == options.get("name", "VariableClipping")
    by_type = {op.type: op for op in tf.get_default_graph().get_operations()}
    assert by_type["AssignSub"].get_attr("use_locking") == ("use_locking" in given)
    assert (b"loc:@weight" in by_type["Sum"].colocation_groups()) == ("colocate_clip_ops_with_vars" in given)
