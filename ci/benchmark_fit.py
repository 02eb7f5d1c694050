"""Times `trainlib.fit` against Keras' `fit`. `benchmark.py` runs these."""

from __future__ import annotations

import tempfile
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow as tf

import trainlib


class Work(NamedTuple):
    """`targets` are the speed-ups over Keras' default, and over steps_per_execution=100."""

    name: str
    widths: tuple[int, ...]
    batch_size: int
    steps: int
    targets: tuple[float, float]


WORKS = {
    "fit_unit": Work("One unit, batch 16", (4, 1), 16, 10_000, (8.0, 2.0)),
    "fit_mlp": Work("MLP 784-256-128-10, batch 64", (784, 256, 128, 10), 64, 1_500, (1.5, 1.0)),
}


def has_keras_3() -> bool:
    return hasattr(tf.keras, "ops")


def build(work: Work) -> tuple[Any, Any, Any, Any]:
    """The model, its loss, its optimizer and its batches."""
    keras, (inputs, *hidden, outputs) = tf.keras, work.widths
    keras.utils.set_random_seed(0)
    layers = [*(keras.layers.Dense(units, "relu") for units in hidden), keras.layers.Dense(outputs)]
    model = keras.Sequential([keras.Input((inputs,)), *layers])
    rows = 8 * work.batch_size
    labels = (np.arange(rows) % 2)[:, None].astype(np.float32) if outputs == 1 else np.arange(rows) % outputs
    table = np.random.RandomState(0).rand(rows, inputs).astype(np.float32), labels
    kind = keras.losses.BinaryCrossentropy if outputs == 1 else keras.losses.SparseCategoricalCrossentropy
    dataset = tf.data.Dataset.from_tensor_slices(table).batch(work.batch_size, drop_remainder=True).cache().repeat()
    return model, kind(from_logits=True), keras.optimizers.SGD(0.01), dataset


def time_trainlib(work: Work, clock: Callable[[], float]) -> float:
    model, loss, optimizer, dataset = build(work)
    with tempfile.TemporaryDirectory() as logdir:
        started = clock()
        step = trainlib.create_train_step(
            lambda batch: loss(batch[1], model(batch[0], training=True)), optimizer, model
        )
        trainlib.fit(step, dataset, logdir, steps=work.steps, progress=False)
        return _checked(work, optimizer, clock() - started)


def time_by_tensors(tensors: int, clock: Callable[[], float]) -> float:
    """A kernel and a bias for each layer. Most of this time is tracing."""
    return time_trainlib(Work("", (*[4] * (tensors // 2), 1), 16, 100, (0, 0)), clock)


def time_keras(work: Work, steps_per_execution: int, clock: Callable[[], float]) -> float:
    model, loss, optimizer, dataset = build(work)
    started = clock()
    model.compile(optimizer, loss, steps_per_execution=steps_per_execution)
    model.fit(dataset, steps_per_epoch=work.steps, shuffle=False, verbose=0)
    return _checked(work, optimizer, clock() - started)


def _checked(work: Work, optimizer: Any, seconds: float) -> float:
    if int(optimizer.iterations) != work.steps:
        raise RuntimeError(f"{int(optimizer.iterations)} steps were taken, and not {work.steps}.")
    return seconds
