"""Small models for the requirements of TensorFlow 2 mode."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

from trainspec.harness.tf_data import untuned

_random = np.random.RandomState(0)
X, Y = _random.randn(23, 4).astype(np.float32), _random.randn(23, 1).astype(np.float32)


def rows() -> Any:
    return untuned(tf.data.Dataset.from_tensor_slices((X, Y)))


def ones(batches: int) -> Any:
    return untuned(tf.data.Dataset.from_tensor_slices(np.ones((batches, 1), np.float32)))


def mirrored(replicas: int) -> tf.distribute.Strategy:
    from trainspec.harness import strategies  # TensorFlow 1 cannot import it.

    return strategies.mirrored(replicas)


def sgd(rate: Any = 0.5, **options: Any) -> Any:
    return tf.keras.optimizers.SGD(rate, **options)


def network(stateful: bool = False, seed: int = 0, inputs: int = 4) -> Any:
    keras = tf.keras
    keras.utils.set_random_seed(seed)
    middle = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dropout(0.25)] if stateful else []
    hidden = keras.layers.Dense(5, "tanh", kernel_regularizer="l2", name="hidden")
    return keras.Sequential([keras.Input((inputs,)), hidden, *middle, keras.layers.Dense(1, name="out")], name="net")


def step_for(api: Any, model: Any, optimizer: Any = None, **options: Any) -> Any:
    error = tf.keras.losses.MeanSquaredError()
    optimizer = optimizer or tf.keras.optimizers.Adam(0.01)
    return api.create_train_step(lambda b: error(b[1], model(b[0], training=True)), optimizer, model, **options)


def descent(api: Any, optimizer: Any = None, **options: Any) -> tuple[Any, Any]:
    """A step and its weight, which is the loss and falls from 0 by the learning rate. Validation is best at -2."""
    weight = tf.Variable(0.0, name="weight")

    def loss_fn(batch: Any, training: bool) -> Any:
        return tf.reduce_mean(weight * batch) if training else tf.square(weight + 2)

    return api.create_train_step(loss_fn, optimizer or sgd(1.0), [weight], **options), weight


def flat(*owners: Any) -> np.ndarray:
    return np.concatenate([np.ravel(variable.numpy()) for owner in owners for variable in owner.variables])


def stored(logdir: Any) -> dict[str, Any]:
    """The newest checkpoint, but for the input's state, which NumPy cannot hold."""
    reader = tf.train.load_checkpoint(str(logdir))
    keys = sorted(key for key in reader.get_variable_to_shape_map() if not key.startswith("data/"))
    return {key: np.asarray(reader.get_tensor(key)).tolist() for key in keys}


def saved_steps(logdir: Any) -> list[int]:
    return sorted(int(path.stem.rpartition("-")[2]) for path in logdir.glob("*.index"))


def each(api: Any, function: Callable[[int], Any]) -> Any:
    """A handler that calls a function with the number of each step."""
    handler = api.Handler()
    handler.after_iteration = lambda message: message.is_training and function(message.current_iter)
    return handler
