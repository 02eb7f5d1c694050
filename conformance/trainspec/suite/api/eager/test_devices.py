"""What replicas sample, where their gradients are summed, and what a GPU's ops are taken for."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import mirrored, ones, sgd


@requirement("FIT-060", SAFETY, sources.OURS, quick=None)
def test_each_replica_draws_its_own_numbers(api):
    """Each replica has its own random numbers in each step, from Keras' generators, TensorFlow's, and seeded ops."""
    drawn, keras = [], tf.keras
    with mirrored(2).scope():
        weight, inside = tf.Variable(0.0), tf.random.Generator.from_seed(1)
        seeds, layer = keras.random.SeedGenerator(2), keras.layers.GaussianNoise(1.0, seed=3)
        layer.build((None, 1))
        nested = tf.function(lambda: tf.random.normal([], seed=5))

        def loss_fn(batch):
            by_keras = [keras.random.normal((), seed=seeds), layer(0 * batch, training=True)[0, 0]]
            by_tensorflow = [inside.normal([]), tf.random.normal([], seed=4), nested()]
            tf.numpy_function(lambda numbers: drawn.extend(numbers) or [], [by_keras + by_tensorflow], [])
            return weight + 0

        step = api.create_train_step(loss_fn, sgd(), [weight, layer])
    api.fit(step, ones(4).batch(2), None)
    assert len(set(drawn)) == len(drawn) == 20


@requirement("FIT-061", SAFETY, sources.OURS, quick=None)
def test_gradients_go_through_the_strategys_all_reduce(api):
    """Replicas' gradients are summed by the strategy's `cross_device_ops`, onto each replica's device."""
    summed = []

    class Listening(tf.distribute.ReductionToOneDevice):
        def batch_reduce_implementation(self, operation, pairs, options):
            summed.extend((value.values[0].shape, len(destinations.values)) for value, destinations in pairs)
            return super().batch_reduce_implementation(operation, pairs, options)

    with tf.distribute.MirroredStrategy(mirrored(2).extended.worker_devices, Listening()).scope():
        weight = tf.Variable(tf.zeros(7))
        step = api.create_train_step(lambda batch: tf.reduce_sum(weight) * tf.reduce_mean(batch), sgd(1.0), [weight])
    step(tf.constant([1.0, 3.0]))
    assert ([7], 2) in summed and np.all(weight.numpy() == -2)


@requirement("FIT-062", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_cudnn_is_random_only_with_dropout(api, dropout, tmp_path):
    """cuDNN's recurrent ops, which Keras' LSTM and GRU run on a GPU, draw a warning only if their dropout is on."""
    weight = tf.Variable(tf.zeros(16))

    def loss_fn(batch):
        zeros = tf.zeros([1, 1, 1])
        inputs = {"input": zeros, "input_h": zeros, "input_c": zeros, "params": weight, "sequence_lengths": [1]}
        return tf.reduce_sum(tf.raw_ops.CudnnRNNV3(**inputs, dropout=dropout)[0])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        api.fit(api.create_train_step(loss_fn, sgd(), [weight]), ones(1), tmp_path, steps=0)  # It is only traced.
    assert any("CudnnRNN" in str(one.message) for one in caught) == bool(dropout)


@requirement("FIT-063", SAFETY, sources.OURS, quick=None)
def test_a_process_may_use_several_strategies(api):
    """Steps of other sizes, each under a new `MirroredStrategy`, train one after the other in one process."""
    for size in (3, 5):
        with tf.distribute.MirroredStrategy(mirrored(2).extended.worker_devices).scope():
            weight = tf.Variable(tf.zeros(size))
            step = api.create_train_step(lambda _, weight=weight: tf.reduce_sum(weight), sgd(1.0), [weight])
        step(tf.ones(2))
        assert np.all(weight.numpy() == -1)
