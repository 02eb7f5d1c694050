"""Calls from the wrong mode, on a target that has both."""

from operator import attrgetter

import pytest
import tensorflow as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.helpers import call_with_none

GRAPH_HELPERS = (
    "evaluate_once evaluate_repeatedly bucket_by_sequence_length features.compute_spectral_norm "
    "slim.learning.create_train_op slim.learning.add_gradients_summaries "
    "slim.evaluation.evaluate_once slim.evaluation.evaluation_loop"
)


def assert_names_the_mode(function):
    with pytest.raises(Exception, match="eager"):
        call_with_none(function)


@requirement("EAGER-002", SAFETY, sources.OURS, time_limit=30)
@pytest.mark.parametrize("name", GRAPH_HELPERS.split())
def test_eager_call_of_a_helper_says_so(api, name):
    """The graph functions for evaluation, buckets, slim's train op and spectral norms refuse an eager call as such."""
    assert_names_the_mode(attrgetter(name)(api))


@requirement("EAGER-003", SAFETY, sources.OURS)
@pytest.mark.parametrize("name", ["create_train_step", "create_gan_step", "fit", "warm_start"])
def test_call_in_a_graph_says_so(api, name):
    """A function of TensorFlow 2 mode that is called in a graph says so, before it looks at its arguments."""
    function = getattr(api, name)
    with tf.Graph().as_default():
        assert_names_the_mode(function)


@requirement("EAGER-004", SAFETY, sources.OURS)
def test_an_old_tensorflow_is_named(api, monkeypatch):
    """A function of TensorFlow 2 mode refuses a TensorFlow before 2.16 by its version, and takes any from there on."""
    for version in ("2.16.0", "2.100.0", "3.0.0"):
        monkeypatch.setattr(tf.compat.v1, "__version__", version)
        with pytest.raises(TypeError, match="step must come from"):
            call_with_none(api.fit)
    for version in ("1.15.5", "2.9.0", "2.15.1"):
        monkeypatch.setattr(tf.compat.v1, "__version__", version)
        with pytest.raises(RuntimeError, match=f"fit needs TensorFlow 2.16 or later, not {version}"):
            call_with_none(api.fit)


@requirement("EAGER-005", SAFETY, sources.OURS)
@pytest.mark.parametrize("method", ["train", "infer"])
def test_eager_call_of_a_driver_says_so(api, method):
    """A driver that was made in a graph refuses to train or infer eagerly, and says why."""
    with tf.Graph().as_default():
        driver = api.ApplicationDriver(api.Application())
    with pytest.raises(Exception, match=f"{method} .*eager"):
        getattr(driver, method)()
