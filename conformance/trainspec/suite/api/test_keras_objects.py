"""Keras 3 optimizers and layers, which were not made for graphs."""

import importlib.util

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.outcomes import NotRun
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, initialized_session, sgd, variable

BATCH = np.arange(128, dtype=np.float32).reshape(64, 2) / 64
BUILDERS = ("create_train_op", "optimize_loss", "gan_train_ops", "ModelTrainer")


@pytest.fixture
def keras():
    module = importlib.import_module("keras") if importlib.util.find_spec("keras") else None
    if module is None or int(module.__version__.split(".")[0]) < 3 or module.backend.backend() != "tensorflow":
        raise NotRun("this needs Keras 3 on TensorFlow")
    return module


def build(api, builder, network, optimizer):
    """A train op for `network(BATCH)`. `ModelTrainer` keeps its own."""
    function = getattr(api, builder)

    def outputs(inputs):
        return network(inputs * tf.get_variable("weight", initializer=1.0, use_resource=True))

    if builder == "gan_train_ops":

        def critic(data, _):
            return data * tf.get_variable("scale", initializer=1.0, use_resource=True)

        model = api.gan_model(outputs, critic, tf.constant(BATCH), tf.constant(BATCH))
        return function(model, api.gan_loss(model, add_summaries=False), optimizer, optimizer).generator_train_op
    if builder == "ModelTrainer":
        tower = api.Tower(lambda batch, is_training: tf.nn.l2_loss(outputs(batch["x"])), {"x": BATCH})
        return function([tower], {"x": BATCH}, optimizer=optimizer if callable(optimizer) else lambda rate: optimizer)
    loss = tf.nn.l2_loss(outputs(tf.constant(BATCH)))
    if builder == "optimize_loss":
        return function(loss, tf.train.get_or_create_global_step(), 0.0, optimizer)
    return function(loss, optimizer)


@requirement("KERAS-001", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    ("builder", "form"),
    [*((builder, "instance") for builder in BUILDERS), ("optimize_loss", "class"), ("ModelTrainer", "class")],
)
def test_keras_optimizer_is_refused(api, keras, builder, form):
    """A Keras optimizer is a `TypeError` that points to those of `tf.compat.v1.train`."""
    with pytest.raises(Exception) as raised:
        build(api, builder, tf.identity, keras.optimizers.Adam if form == "class" else keras.optimizers.Adam())
    assert raised.type is TypeError and "compat.v1.train" in str(raised.value), f"The error is {raised.value!r}."


def layer_named(keras, kind):
    return keras.layers.Dropout(0.5, seed=1) if kind == "Dropout" else keras.layers.BatchNormalization(momentum=0.5)


@requirement("KERAS-002", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    ("builder", "kind"), [*((builder, "BatchNormalization") for builder in BUILDERS), ("create_train_op", "Dropout")]
)
def test_stranded_layer_state_draws_a_warning(api, keras, builder, kind):
    """A Keras 3 layer whose statistics or dropout mask would never change draws a warning that gives the remedy."""
    layer = layer_named(keras, kind)
    with caught_warnings() as warnings:
        build(api, builder, lambda inputs: layer(inputs, training=True), sgd())
    assert any(kind in warning and "tf.function" in warning for warning in warnings), f"The warnings: {warnings}."


@requirement("KERAS-003", CORE, sources.TF_SLIM, quick=None)
@pytest.mark.parametrize("built", ["inside", "before"])
@pytest.mark.parametrize("kind", ["BatchNormalization", "Dropout"])
def test_layer_called_through_a_function(api, keras, kind, built):
    """A Keras 3 layer called through `tf.function` advances its state once a step, and draws no warning."""
    layer = layer_named(keras, kind)
    if built == "before":
        layer(tf.constant(BATCH), training=False)
    called = tf.function(lambda inputs: layer(inputs, training=True))
    with caught_warnings() as warnings:
        train_op = build(api, "create_train_op", called, sgd(0.0))
    assert not warnings
    with initialized_session() as session:
        losses = [session.run(train_op) for _ in range(3)]
        if kind == "Dropout":
            assert len(set(losses)) == 3, f"Equal losses mean equal masks: {losses}."
        else:
            assert_close(session.run(layer.moving_mean.value), BATCH.mean(0) * (1 - 0.5**3), "the moving mean")


@requirement("KERAS-004", CORE, sources.TF_SLIM)
@pytest.mark.parametrize("use", ["inference", "weights-assigned", "updates-collected", "own-batch-norm"])
def test_no_false_warning(api, keras, use):
    """A layer that is not meant to advance, or whose updates the user runs, draws no warning."""

    def network(inputs):
        if use == "own-batch-norm":  # For another train op to run.
            mean = variable("moving_mean", [0.0, 0.0], trainable=False)
            tf.assign(mean, 0.5 * mean + 0.5 * tf.reduce_mean(inputs, 0))
            return inputs
        layer = layer_named(keras, "BatchNormalization")
        outputs = layer(inputs, training=use == "updates-collected")
        if use == "weights-assigned":
            layer.moving_mean.assign(np.ones(2, np.float32))
        if use == "updates-collected":
            for op in tf.get_default_graph().get_operations():
                if op.type == "AssignVariableOp" and not op.name.endswith("/Assign"):
                    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, op)
        return outputs

    with caught_warnings() as warnings:
        build(api, "create_train_op", network, sgd())
    assert not warnings
