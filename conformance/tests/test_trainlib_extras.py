"""trainlib in settings that the suite cannot give every target: more devices, more servers, and its own fast paths."""

import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

import trainlib
from trainlib.eager import calls, fused
from trainspec.loading import load_target
from trainspec.suite.api.cluster_support import Job, play
from trainspec.suite.api.helpers import stored_in, summaries_in

needs_keras_3 = pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="fit needs Keras 3")
THREE_REPLICAS = """
import numpy as np, tensorflow as tf, trainlib
from tensorflow import keras

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
ends, x = [], np.random.RandomState(0).normal(size=(2, 4)).astype("float32")
for strategy in (tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])):
    with strategy.scope():
        keras.utils.set_random_seed(0)
        norm = keras.layers.BatchNormalization(synchronized=True, momentum=0.5)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), norm, keras.layers.Dense(1)])
        loss_fn = lambda x: tf.reduce_mean((model(x, training=True) - x[:, :1]) ** 2)
        trainlib.create_train_step(loss_fn, keras.optimizers.SGD(0.1), model)(x)
    ends.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
np.testing.assert_allclose(*ends, atol=1e-4)
"""


@needs_keras_3
def test_a_batch_with_fewer_examples_than_replicas_gives_the_update_of_one_device():
    done = subprocess.run([sys.executable, "-c", THREE_REPLICAS], capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr[-2000:]


def one_of_two_servers_is_killed(stage, job):
    servers, held = [stage.server(0), stage.server(1)], job._replace(hold_at=3)
    workers = stage.both(held, held)
    for worker in workers:
        worker.expect("held")
    servers[1].end()
    stage.server(1)
    for worker in workers:
        worker.release()
    return workers[0].finish("raised")


@pytest.mark.parametrize("backups", [0, 1])
def test_a_chief_does_not_go_back_to_a_checkpoint_with_later_gradients_on_a_server(tmp_path, backups):
    error = play(load_target("trainlib"), tmp_path, one_of_two_servers_is_killed, Job(9, servers=2, backups=backups))
    assert error.startswith("FailedPreconditionError") and "Restart" in error, error
    assert stored_in(tmp_path / "worker0")["global_step"] == 0


@needs_keras_3
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.1, "clipnorm": 0.5}]
)
def test_a_large_step_gives_the_bits_of_keras_own_sgd(options):
    class Unfused(tf.keras.optimizers.SGD):
        pass

    ends, kinds = [], []
    ids = np.random.RandomState(0).randint(9, size=(4, 3))
    for kind in (tf.keras.optimizers.SGD, Unfused):
        tf.keras.utils.set_random_seed(0)
        layers = [tf.keras.layers.Embedding(9, 300), tf.keras.layers.Dense(201, "tanh")]
        model = tf.keras.Sequential([tf.keras.Input((3,), dtype="int32"), *layers])
        step = trainlib.create_train_step(lambda x: tf.reduce_sum(model(x) ** 2), kind(0.03, **options), model)  # noqa: B023
        trainlib.fit(step, tf.data.Dataset.from_tensors(ids).repeat(), None, 5)
        ends.append([variable.numpy().tobytes() for variable in step.variables.values()])
        kinds.append("ResourceApply" in str(tf.function(step).get_concrete_function(ids).graph.as_graph_def()))
    assert ends[0] == ends[1] and kinds == [fused._rounds_as_keras(), False]


@needs_keras_3
def test_the_steps_before_a_loss_of_nan_are_logged(tmp_path):
    weight = tf.keras.Variable(1.0)
    step = trainlib.create_train_step(lambda x: weight * x, tf.keras.optimizers.SGD(0.0), [weight])
    values = tf.data.Dataset.from_tensor_slices([*range(1, 42), np.nan])
    with pytest.raises(tf.errors.InvalidArgumentError):
        trainlib.fit(step, values, tmp_path, log_every=2)
    assert summaries_in(tmp_path)["loss"] == {step: step - 0.5 for step in range(2, 41, 2)}


@needs_keras_3
def test_the_end_of_an_epoch_of_unknown_length_neither_lengthens_a_call_nor_hides_the_loss(monkeypatch):
    limits, losses, call = [], [], calls.Training.__call__
    monkeypatch.setattr(calls.Training, "__call__", lambda *args: limits.append(args[2]) or call(*args))

    class Noting(trainlib.Handler):
        def after_epoch(self, message):
            losses.append(message.output_for(trainlib.CONSOLE)["loss"])

    def slow(x):
        return tf.ensure_shape(tf.numpy_function(lambda x: time.sleep(0.25) or x, [x], x.dtype), [])

    weight = tf.keras.Variable(1.0)
    step = trainlib.create_train_step(lambda x: weight * slow(x), tf.keras.optimizers.SGD(0.0), [weight])
    values = tf.data.Dataset.from_tensor_slices([1.0, 2.0]).filter(lambda x: x > 0)
    trainlib.fit(step, values, None, epochs=2, handlers=[Noting()])
    assert set(limits) == {1} and losses == [2.0, 2.0]
