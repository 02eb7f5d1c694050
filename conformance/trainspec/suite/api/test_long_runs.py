"""Ops that remember something in their kernel, in runs so long that a loop may compile its step a second time."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.api.helpers import NO_FILES, EveryStep, initialized_session, stop_at, variable

STEPS = 80


def sample(seed, seed2):
    """A kernel is seeded if either number is not 0."""
    return tf.raw_ops.RandomUniform(shape=tf.constant([1]), dtype=tf.float32, seed=seed, seed2=seed2)


def in_function(function):
    return tf.function(function, autograph=False)()


def in_while(start):
    return tf.while_loop(lambda done, _: done < 2, lambda done, total: (done + 1, total + sample(1, 2)), (0, start))[1]


def in_for(start):
    body = tf.function(lambda _, total: total + sample(1, 2), autograph=False)
    body = body.get_concrete_function(tf.TensorSpec([], tf.int32), tf.TensorSpec([1]))
    return tf.raw_ops.For(start=0, limit=2, delta=1, input=[start], body=body)[0]


def pooled(start):
    """TensorFlow does not mark this op as stateful, though it picks other regions in each run."""
    image = start + tf.reshape(tf.range(100.0), [1, 10, 10, 1])
    options = {"pooling_ratio": [1, 1.4, 1.4, 1], "seed": 1, "seed2": 2, "deterministic": True}
    return tf.raw_ops.FractionalMaxPool(value=image, **options).output


SAMPLES = {
    "graph": lambda start: start + sample(1, 2),
    "function": lambda start: in_function(lambda: start + sample(1, 2)),
    "first_seed_alone": lambda start: in_function(lambda: start + sample(1, 0)),
    "second_seed_alone": lambda start: in_function(lambda: start + sample(0, 2)),
    "nested_function": lambda start: in_function(lambda: in_function(lambda: start + sample(1, 2))),
    "while": lambda start: in_function(lambda: in_while(start)),
    "cond": lambda start: in_function(lambda: tf.cond(start[0] < 1, lambda: sample(1, 2), lambda: start)),
    "for": in_for,
    "pooling": pooled,
}


@requirement("LOOP-044", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("where", SAMPLES)
def test_seeded_ops_go_on(api, where):
    """A seeded random op gives the samples that it gives in a plain session, wherever it is and however long the run."""
    train = api.train
    samples = SAMPLES[where](tf.identity(variable("start", [0.0])))
    step = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    with initialized_session() as session:
        expected = [session.run(samples) for _ in range(STEPS)]
    watch = EveryStep(samples)
    train(step, hooks=[watch, stop_at(STEPS)], **NO_FILES)
    np.testing.assert_array_equal(watch.results, expected)
