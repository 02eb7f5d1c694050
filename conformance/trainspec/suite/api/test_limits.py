"""The ends of the range of each number that graph mode's own additions take."""

import functools

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.helpers import stop_at
from trainspec.suite.api.limits import FROM_ONE, FROM_ZERO, NOT_NEGATIVE, POSITIVE, Range, assert_limits


def each(names, limits):
    return dict.fromkeys(names.split(), limits)


@requirement("LIMIT-001", SAFETY, sources.OURS, quick=None)
def test_validation(api):
    """`train` validates at least every step and at least once a round, and names an option that asks for less."""
    assert api.Handler

    def train(**options):
        with tf.Graph().as_default():
            options.update(save_checkpoint_secs=None, save_summaries_steps=None, validation={"score": tf.constant(1.0)})
            api.train(tf.train.create_global_step().assign_add(1), None, hooks=[stop_at(1)], **options)

    assert_limits(train, **each("validation_every_n validation_max_iter", FROM_ONE))


@requirement("LIMIT-002", SAFETY, sources.OURS)
def test_early_stopping(api):
    """`EarlyStopping` takes a `patience` from 1 and a `min_delta` from 0, and names one that is less."""
    assert_limits(api.EarlyStopping, patience=FROM_ONE, min_delta=NOT_NEGATIVE)


@requirement("LIMIT-003", SAFETY, sources.OURS)
def test_driver(api):
    """The driver's counts are whole numbers from 0, and it names one that is not."""
    counts = "initial_iter final_iter validation_every_n validation_max_iter save_every_n tensorboard_every_n"
    assert_limits(functools.partial(api.ApplicationDriver, api.Application()), **each(counts, FROM_ZERO))


@requirement("LIMIT-004", SAFETY, sources.OURS, quick=None)
def test_model_trainer(api):
    """`ModelTrainer` takes each of its numbers up to the end of its range, and names one that is beyond it."""
    data = {"x": np.ones([2, 1], np.float32)}

    def loss_fn(batch, is_training):
        return tf.reduce_sum(batch["x"] * tf.get_variable("weight", []))

    def build(**options):
        with tf.Graph().as_default():
            api.ModelTrainer([api.Tower(loss_fn, data)], data, optimizer=tf.train.GradientDescentOptimizer, **options)

    counts = each("epochs decay_every_epochs seed metrics_every_n gradient_summaries_every_n trace_every_n", FROM_ZERO)
    assert_limits(build, batch_size=FROM_ONE, learning_rate=NOT_NEGATIVE, clip_value=POSITIVE, **counts)


@requirement("LIMIT-005", SAFETY, sources.OURS)
def test_decay(api):
    """The decay functions take each of their numbers up to the end of its range, and name one that is beyond it."""
    assert_limits(functools.partial(api.with_warmup, None), steps=FROM_ONE)
    usual = {"decay_type": "exponential_decay", "decay_steps": 2, "decay_rate": 0.5}
    from_zero = each("decay_rate start_decay_at stop_decay_at min_learning_rate", NOT_NEGATIVE)
    create = functools.partial(api.create_learning_rate_decay_fn, **usual)
    assert_limits(create, decay_steps=Range(POSITIVE.inside, [*POSITIVE.outside, np.inf]), **from_zero)
