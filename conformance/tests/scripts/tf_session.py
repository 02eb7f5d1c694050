"""A sound script in graph mode. Each argument switches on a fault, or another loop."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

on = set(sys.argv[1:])
tf.disable_eager_execution()
tf.set_random_seed(0)
x = np.random.RandomState(0).normal(size=(240, 8)).astype("float32")
y = x[:, :3].argmax(1)

inputs, labels = tf.placeholder(tf.float32, [None, 8]), tf.placeholder(tf.int64, [None])
if "trainlib" in on:
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(16).repeat()
    inputs, labels = tf.data.make_one_shot_iterator(dataset).get_next()
dropped = tf.placeholder_with_default(0.2, [])
hidden = tf.matmul(inputs, tf.get_variable("hidden", [8, 16], regularizer=lambda w: 1e-3 * tf.nn.l2_loss(w)))
mean = tf.get_variable("moving_mean", [16], initializer=tf.zeros_initializer(), trainable=False)
tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(mean, 0.9 * mean + 0.1 * tf.reduce_mean(hidden, 0)))
head = tf.get_variable("head", [16, 3])
logits = tf.matmul(tf.nn.dropout(tf.nn.relu(hidden), rate=dropped), head)
logits = tf.nn.softmax(logits) if "softmax" in on else logits
loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
if "broadcast" in on:
    loss = tf.reduce_mean((logits[:, :1] - tf.cast(labels, tf.float32)) ** 2)
loss += 0.0 if "no_penalty" in on else tf.losses.get_regularization_loss()
step = tf.train.get_or_create_global_step()
epsilon = 1.0001e-8 if "other_epsilon" in on else 1e-8
optimizer = tf.train.AdamOptimizer(tf.train.exponential_decay(0.01, step, 10, 0.5), epsilon=epsilon)

if "trainlib" in on:
    import trainlib

    trainlib.train(trainlib.create_train_op(loss, optimizer), "logs", hooks=[tf.train.StopAtStepHook(last_step=50)])
    sys.exit()

variables = [one for one in tf.trainable_variables() if one is not head or "no_head" not in on]
with tf.control_dependencies([] if "no_updates" in on else tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    train_op = optimizer.minimize(loss, None if "no_step" in on else step, variables)
saver = tf.train.Saver([*tf.trainable_variables(), mean, step] if "weights_only" in on else None)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    if tf.train.latest_checkpoint("saved"):
        saver.restore(session, tf.train.latest_checkpoint("saved"))
    for index in range(session.run(step), 30):
        start = 0 if "restarted" in on else index % 10 * 16
        rate = {dropped: 0.0} if "no_dropout" in on else {}
        session.run(train_op, {inputs: x[start : start + 16], labels: y[start : start + 16], **rate})
        if "growing" in on:
            session.run(tf.reduce_sum(head))
        if index % 10 == 9:
            print(session.run(loss, {inputs: x[160:], labels: y[160:], dropped: 0.2 if "no_eval" in on else 0.0}))
            saver.save(session, "saved/model", index)
    print("weights", float(session.run(head).sum()).hex())
