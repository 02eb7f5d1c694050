"""Small models for the audit's tests: sound ones that look suspicious, and broken ones."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import trainlib

X = np.random.RandomState(0).standard_normal((8, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
SOUND, BROKEN = {}, {}
_builds, _sessions = itertools.count(), itertools.count()


def sound(build):
    SOUND[build.__name__] = build
    return build


def broken(*findings):
    """Each finding is a kind and a pattern for its subject. The audit must report these and no others."""

    def register(build):
        BROKEN[build.__name__] = build, findings
        return build

    return register


def dense(x, width, name, **options):
    kernel = tf.get_variable(f"{name}/kernel", [int(x.shape[-1]), width], **options)
    return tf.matmul(x, kernel) + tf.get_variable(f"{name}/bias", [width], initializer=tf.zeros_initializer())


def batch_norm(x, training=True, decay=0.9, updates=tf.GraphKeys.UPDATE_OPS, **options):
    with tf.variable_scope("norm", reuse=tf.AUTO_REUSE):
        ones = np.ones(int(x.shape[-1]), "float32")
        moving = [
            tf.get_variable(name, initializer=start, trainable=False, **options)
            for name, start in [("moving_mean", 0 * ones), ("moving_variance", ones)]
        ]
        mean, variance = tf.nn.moments(x, [0]) if training else moving
        for average, value in zip(moving, (mean, variance)) if training and updates else ():
            tf.add_to_collection(updates, tf.assign_sub(average, (1 - decay) * (average - value)))
        return (x - mean) * tf.rsqrt(variance + 1e-3) * tf.get_variable("gamma", initializer=ones)


def loss_of(x=X, between=tf.tanh, **options):
    hidden = between(dense(tf.convert_to_tensor(x), 3, "hidden", **options))
    return tf.nn.l2_loss(dense(hidden, 1, "output", **options) - Y) / 8


def sgd(rate=0.02):
    return tf.train.GradientDescentOptimizer(rate)


def step():
    return tf.train.get_or_create_global_step()


def minimize(loss, rate=0.02, **options):
    return sgd(rate).minimize(loss, step(), **options)


def local(name, value):
    return tf.get_variable(name, initializer=value, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])


def keras_3():
    return pytest.importorskip("keras", minversion="3").layers


@sound
def wasserstein_gan(critic_rate=0.1):
    model = trainlib.gan_model(
        lambda noise: dense(noise, 4, "layer"),
        lambda data, _: dense(data, 1, "score"),
        tf.constant(X),
        tf.random_normal([8, 2]),
    )
    loss = trainlib.gan_loss(model, add_summaries=False)
    return trainlib.gan_train_ops(model, loss, sgd(), sgd(critic_rate))


@sound
def dropout_on_random_inputs():
    def twice(x):
        return tf.nn.dropout(tf.nn.dropout(x, rate=0.3, seed=1), rate=0.3)

    return minimize(loss_of(tf.random_normal([8, 4]), twice))


@sound
def dropout_seeded_by_the_step_on_fixed_draws():
    def drop(x):
        return x * tf.cast(tf.random.stateless_uniform([8, 3], tf.stack([step(), 1])) > 0.3, tf.float32)

    return minimize(loss_of(tf.random.stateless_uniform([8, 4], [1, 2]), drop))


@sound
def dropout_in_a_conditional():
    training = tf.placeholder(tf.bool, [])
    loss = loss_of(between=lambda x: tf.cond(training, lambda: tf.nn.dropout(x, rate=0.5), lambda: x))
    return minimize(loss), {training: True}


@sound
def random_feeds():
    x = tf.placeholder(tf.float32, [None, 4])
    return minimize(loss_of(x)), lambda _: {x.name: np.random.standard_normal((8, 4))}


@sound
def unseeded_numpy_data():
    return minimize(loss_of(np.random.standard_normal((8, 4)).astype("float32")))


@sound
def batches_from_python():
    x = tf.py_func(lambda: np.random.standard_normal((8, 4)).astype("float32"), [], tf.float32)
    return minimize(loss_of(tf.reshape(x, [8, 4])))


@sound
def random_python_inside_the_model():
    def jitter(x):
        return x + tf.reshape(tf.py_func(lambda x: x * np.float32(np.random.rand()), [x], tf.float32), x.shape)

    return minimize(loss_of(between=jitter))


@sound
def a_coin_flip_for_each_session():
    """As a race would: the second build alone, which is the first to resume, goes its own way."""
    rate = np.float32(0.01 if next(_sessions) % 4 == 1 else 0.02)
    return minimize(loss_of(), tf.reshape(tf.py_func(lambda: rate, [], tf.float32), []))


@sound
def one_shot_iterator_that_ends():
    dataset = tf.data.Dataset.from_tensor_slices(X).repeat(4).shuffle(32).batch(8)
    return minimize(loss_of(tf.data.make_one_shot_iterator(dataset).get_next()))


@sound
def table_and_sparse_embedding():
    words = tf.placeholder(tf.string, [None])
    iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(words).repeat().batch(8))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b", "c"], [3, 1500, 7]), 0)
    rows = tf.nn.embedding_lookup(tf.get_variable("table", [2000, 4]), table.lookup(iterator.get_next()))
    return tf.train.AdamOptimizer().minimize(loss_of(rows), step()), {words: ["a", "b", "c"]}


@sound
def queue_runners():
    row = tf.train.slice_input_producer([X], num_epochs=100)
    return minimize(loss_of(tf.train.batch(row, 8)))


@sound
def bias_before_batch_norm():
    return trainlib.optimize_loss(loss_of(between=batch_norm), step(), 0.1, "Adam", clip_gradients=1.0)


@sound
def inference_only_batch_norm():
    return minimize(loss_of(between=lambda x: batch_norm(x, training=False)))


@sound
def second_tower_without_its_updates():
    loss = loss_of(between=batch_norm)
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    batch_norm(tf.constant(X[:, :3]))
    return trainlib.create_train_op(loss, sgd(), update_ops=updates)


@sound
def zero_output_layer_waiting_for_a_warm_up():
    hidden = tf.nn.relu(dense(tf.constant(X), 8, "hidden"))
    loss = tf.reduce_mean(tf.square(dense(hidden, 1, "output", initializer=tf.zeros_initializer()) - Y))
    return minimize(loss, 0.1 * tf.cast(step() // 100, tf.float32))


@sound
def fed_warm_up():
    rate = tf.placeholder(tf.float32, [])
    return minimize(loss_of(), rate), lambda finished: {rate: finished // 100}


@sound
def metrics_and_state_for_the_outer_loop():
    loss = loss_of(use_resource=False)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.metrics.mean(loss)[1])
    for name in ("best", "best_validation"):
        best = tf.get_variable(name, initializer=np.inf, trainable=False)
        update = tf.assign(best, tf.minimum(best, loss))
        if name == "best":
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    tf.assign_add(tf.get_variable("epoch", initializer=0, trainable=False), 1)
    return trainlib.create_train_op(loss, sgd())


@sound
def by_hand_with_averages_and_no_global_step():
    loss, variables = loss_of(), tf.trainable_variables()
    gradients = tf.gradients(loss, variables)
    with tf.control_dependencies(gradients):
        updates = [tf.assign(v, v - 0.1 * gradient) for v, gradient in zip(variables, gradients)]
    with tf.control_dependencies(updates):
        return tf.train.ExponentialMovingAverage(0.9).apply(variables)


@sound
def updates_every_tenth_step_in_a_function():
    tf.get_variable_scope().set_use_resource(True)
    loss, variables = loss_of(), tf.trainable_variables()
    gradients = tf.gradients(loss, variables)

    @tf.function(autograph=False)
    def apply():
        return [v.assign_sub(gradient) for v, gradient in zip(variables, gradients)] and tf.constant(True)

    with tf.control_dependencies([tf.cond(tf.equal(step() % 10, 9), apply, lambda: tf.constant(False))]):
        return tf.assign_add(step(), 1)


@sound
def statistics_held_until_a_later_step():
    loss = loss_of(between=lambda x: batch_norm(x, updates=None))
    mean, variance = (v for v in tf.global_variables() if "moving" in v.name)
    update = tf.cond(
        step() > 100, lambda: [mean.assign_add([1.0] * 3), variance.assign_add([1.0] * 3)], lambda: [tf.zeros(3)] * 2
    )
    return trainlib.create_train_op(loss, sgd(), update_ops=update)


@sound
def warm_start_by_scaffold():
    train_op = minimize(loss_of(initializer=tf.zeros_initializer()))
    load = tf.assign(tf.trainable_variables()[0], X[:4, :3])
    return train_op, tf.train.Scaffold(init_fn=lambda _, session: session.run(load))


@sound
def keras_layers_through_a_function():
    layers = keras_3()
    norm, drop = layers.BatchNormalization(name="norm"), layers.Dropout(0.5)
    norm.build((8, 3))
    call = tf.function(lambda x: drop(norm(x, training=True), training=True), autograph=False)
    return minimize(loss_of(between=call))


@sound
def keras_layers_in_inference_mode():
    layers = keras_3()
    return minimize(loss_of(between=lambda x: layers.Dropout(0.5)(layers.BatchNormalization(name="norm")(x))))


@broken(("untrained", "spare"))
def unused_variable():
    tf.get_variable("spare", [2])
    return minimize(loss_of())


@broken(("untrained", "hidden/kernel"), ("untrained", "hidden/bias"))
def stopped_gradient():
    return minimize(loss_of(between=tf.stop_gradient))


@broken(("untrained", "output/bias"))
def zero_multiplier():
    return trainlib.optimize_loss(loss_of(), step(), 0.1, "Adam", gradient_multipliers={"output/bias": 0.0})


@broken(("untrained", "hidden/kernel"), ("untrained", "hidden/bias"), ("untrained", "output/kernel"))
def all_layers_start_at_zero():
    return minimize(loss_of(initializer=tf.zeros_initializer()))


@broken(("untrained", "hidden/kernel"), ("untrained", "hidden/bias"), ("untrained", "output/kernel"))
def dead_relus():
    return minimize(loss_of(between=lambda x: tf.nn.relu(x - 100)))


@broken(("untrained", "Discriminator/score/kernel"), ("untrained", "Discriminator/score/bias"))
def critic_with_a_rate_of_zero():
    return wasserstein_gan(critic_rate=0.0)


@broken(
    ("update-op", "norm/AssignSub*"),
    ("update-op", "norm/AssignSub*_1"),
    ("statistics", "norm/moving_mean"),
    ("statistics", "norm/moving_variance"),
)
def update_ops_left_out():
    return minimize(loss_of(between=batch_norm))


@broken(("statistics", "norm/moving_mean"), ("statistics", "norm/moving_variance"))
def statistics_without_an_update():
    return minimize(loss_of(between=lambda x: batch_norm(x, updates=None)))


@broken(("statistics", "norm/moving_mean"), ("statistics", "norm/moving_variance"))
def statistics_with_a_decay_of_one():
    return trainlib.create_train_op(loss_of(between=lambda x: batch_norm(x, decay=1.0)), sgd())


@broken(("statistics", "output/bias/ExponentialMovingAverage"))
def average_never_applied():
    train_op = minimize(loss_of())
    tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables()[-1:])
    return train_op


@broken(("statistics", "norm/moving_mean"), ("statistics", "norm/moving_variance"))
def keras_batch_norm():
    layers = keras_3()
    return minimize(loss_of(between=lambda x: layers.BatchNormalization(name="norm")(x, training=True)))


@broken(("dropout", "*/seed_generator_state"))
def keras_dropout():
    layers = keras_3()
    return minimize(loss_of(between=lambda x: layers.Dropout(0.5)(x, training=True)))


@broken(("dropout", "mask*"))
def dropout_with_a_constant_seed():
    keep = tf.random.stateless_uniform([8, 3], [1, 2], name="mask") > 0.3
    return minimize(loss_of(between=lambda x: x * tf.cast(keep, tf.float32)))


@broken(("global-step", "global_step"))
def step_stands_still():
    step()
    return sgd().minimize(loss_of())


@broken(("global-step", "global_step"))
def step_jumps_at_the_start():
    with tf.control_dependencies([sgd().minimize(loss_of())]):
        return tf.assign(step(), tf.maximum(step() + 1, 100))


@broken(("global-step", "global_step"))
def step_counted_twice():
    with tf.control_dependencies([minimize(loss_of())]):
        return tf.assign_add(step(), 1)


@broken(("unsaved", "output/bias/Momentum"))
def saver_made_before_the_optimizer():
    loss = tf.square(tf.get_variable("output/bias", initializer=1.0))
    counter = step()
    tf.add_to_collection(tf.GraphKeys.SAVERS, tf.train.Saver())
    return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, counter)


@broken(("unsaved", "norm/moving_mean"), ("unsaved", "norm/moving_variance"))
def statistics_in_no_collection():
    return trainlib.create_train_op(loss_of(between=lambda x: batch_norm(x, collections=["other"])), sgd())


@broken(("unsaved", "schedule"))
def schedule_in_a_local_variable():
    loss = loss_of()
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.metrics.mean(loss)[1])
    return trainlib.create_train_op(loss, sgd(0.1 / tf.assign_add(local("schedule", 0.0), 1.0)))


@broken(("unsaved", "projection"))
def random_local_variable():
    return minimize(loss_of(tf.matmul(X, local("projection", tf.random_normal([4, 4])))))


@broken(("names", "scale_*"))
def name_from_a_counter():
    return minimize(loss_of() * tf.get_variable(f"scale_{next(_builds)}", initializer=1.0))


@broken(("names", "dense*/kernel"))
def keras_layer_without_a_name():
    return minimize(loss_of(between=keras_3().Dense(3, use_bias=False)))


@broken(("resume", "hidden/kernel"))
def schedule_counted_in_python():
    calls = itertools.count(1)
    rate = tf.py_func(lambda: np.float32(0.1 / next(calls)), [], tf.float32)
    return minimize(loss_of(), tf.reshape(rate, []))


@broken(("resume", "hidden/kernel"))
def weights_drawn_by_numpy_into_a_constant():
    return minimize(loss_of(tf.matmul(X, np.random.standard_normal((4, 4)).astype("float32"))))


@broken(("resume", "*"))
def local_initializer_resets_the_step():
    tf.add_to_collection(tf.GraphKeys.LOCAL_INIT_OP, step().initializer)
    return minimize(loss_of())


@broken(("non-finite", "weight"))
def nan_gradient():
    return minimize(tf.sqrt(tf.square(tf.get_variable("weight", initializer=0.0))))


@broken(("non-finite", "train_op/CheckNumerics*"))
def nan_stopped_by_check_numerics():
    return trainlib.create_train_op(tf.log(-loss_of()), sgd())


@broken(("non-finite", "the loss"))
def late_infinite_loss():
    return trainlib.create_train_op(loss_of() + tf.where(step() < 3, 0.0, np.inf), sgd(), check_numerics=False)


@broken(("non-finite", "the loss"))
def infinite_loss():
    return trainlib.create_train_op(loss_of() + np.inf, sgd(), check_numerics=False)


def classifier_loss(squash=tf.identity, classes=3):
    logits = dense(tf.constant(X), classes, "output", regularizer=lambda kernel: 1e-3 * tf.nn.l2_loss(kernel))
    labels = np.arange(8) % classes
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=squash(logits)))


@sound
def classifier_with_its_penalty():
    return minimize(classifier_loss() + tf.losses.get_regularization_loss())


@broken(("softmax", "softmax_cross_entropy"))
def softmax_twice():
    return minimize(classifier_loss(tf.nn.softmax) + tf.losses.get_regularization_loss())


@broken(("penalty", "output/kernel/Regularizer*"))
def penalty_left_out():
    return minimize(classifier_loss())


@broken(("penalty", "decay*"))
def penalty_added_twice():
    loss = loss_of()
    tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, tf.nn.l2_loss(tf.trainable_variables()[0], name="decay"))
    tf.losses.add_loss(loss)
    return minimize(tf.losses.get_total_loss() + tf.losses.get_regularization_loss())


@broken(("broadcast", "Sub"))
def column_against_a_vector():
    return minimize(tf.reduce_mean((dense(tf.constant(X), 1, "output") - Y[:, 0]) ** 2))
