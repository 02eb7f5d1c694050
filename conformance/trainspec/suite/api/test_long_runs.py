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


def in_for(start):
    body = tf.function(lambda index, total: total + sample(1, 2), autograph=False)
    body = body.get_concrete_function(tf.TensorSpec([], tf.int32), tf.TensorSpec([1]))
    return tf.raw_ops.For(start=0, limit=2, delta=1, input=[start], body=body)[0]


def fetched_in_a_run(api, fetch):
    watch = EveryStep(fetch)
    api.train(tf.assign_add(tf.train.get_or_create_global_step(), 1), hooks=[watch, stop_at(STEPS)], **NO_FILES)
    return watch.results


SAMPLES = {
    "graph": lambda start: start + sample(1, 2),
    "function": lambda start: in_function(lambda: start + sample(1, 2)),
    "first_seed_alone": lambda start: in_function(lambda: start + sample(1, 0)),
    "second_seed_alone": lambda start: in_function(lambda: start + sample(0, 2)),
    "nested_function": lambda start: in_function(lambda: in_function(lambda: start + sample(1, 2))),
    "for": in_for,
}


@requirement("LOOP-044", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("where", SAMPLES)
def test_seeded_ops_go_on(api, where):
    """A seeded random op gives a plain session's samples, in a function too, however long the run."""
    samples = SAMPLES[where](tf.identity(variable("start", [0.0])))
    with initialized_session() as session:
        expected = [session.run(samples) for _ in range(STEPS)]
    np.testing.assert_array_equal(fetched_in_a_run(api, samples), expected)


@requirement("LOOP-045", CORE, sources.TF_CONTRIB, quick=None)
def test_a_seed_that_is_picked_once_stays(api):
    """A deterministic `fractional_max_pool` without a seed keeps the regions that it picked, however long the run."""
    image = variable("image", np.arange(900.0).reshape(1, 30, 30, 1))
    pooled = tf.raw_ops.FractionalMaxPool(value=image, pooling_ratio=[1, 1.4, 1.4, 1], deterministic=True).output
    first, *later = fetched_in_a_run(api, pooled)
    np.testing.assert_array_equal(later, [first] * (STEPS - 1))
