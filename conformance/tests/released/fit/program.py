"""The program that commit 9e5917c ran, on TensorFlow 2.16, to write `logdir` and `expected.json` beside it."""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import trainlib

X = np.random.RandomState(0).randn(20, 3).astype(np.float32)
STOPPED_AT, LAST_STEP = 4, 9


def build():
    layers = [keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *layers])


def train(logdir, steps, **options):
    """Step 4 is in the middle of an epoch. The first validation is the best, and the others halve the learning rate."""
    keras.utils.set_random_seed(0)
    model, noise = build(), tf.random.Generator.from_seed(1)

    def loss_fn(x):
        return tf.reduce_mean((model(x + 0.1 * noise.normal([3]), training=True) - x[:, :1]) ** 2)

    step = trainlib.create_train_step(loss_fn, keras.optimizers.SGD(0.1, momentum=0.5), model, accumulate=2)
    dataset = tf.data.Dataset.from_tensor_slices(X).shuffle(20, seed=2).batch(4)
    handlers = [trainlib.BestCheckpoint(), trainlib.ReduceRateOnPlateau(patience=1)]
    trainlib.fit(step, dataset, logdir, steps, None, lambda: {"loss": 1.0}, handlers, validate_every=2, **options)
    return weights_of(model)


def weights_of(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()]).tolist()


if __name__ == "__main__":
    import tempfile

    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        expected = {"best": train(f"{scratch}/best", 2), "last": train(f"{scratch}/last", LAST_STEP)}
    expected["stopped"] = train(here / "logdir", STOPPED_AT, keep_checkpoints=1)
    (here / "expected.json").write_text(json.dumps(expected) + "\n")
