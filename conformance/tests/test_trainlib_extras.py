"""What trainlib offers beyond what other implementations are held to."""

import pytest
import tensorflow.compat.v1 as tf

import trainlib
from trainspec.suite.api.helpers import summaries_in


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="TensorFlow 1 does not start in eager mode")
def test_eager_call_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"create_train_op .*eagerly.*tf\.Graph\(\)\.as_default\(\)"):
        trainlib.create_train_op(None, None)


def test_warm_start_function_is_an_init_fn(tmp_path):
    for logdir, start in [("first", 7.0), ("second", 0.0)]:
        with tf.Graph().as_default():
            w = tf.get_variable("w", initializer=start)
            init_fn = None if start else trainlib.assign_from_checkpoint_fn(tmp_path / "first" / "model.ckpt-1", [w])
            train_op = trainlib.create_train_op(2 * w, tf.train.GradientDescentOptimizer(1.0))
            hooks = [tf.train.StopAtStepHook(last_step=1)]
            loss = trainlib.train(train_op, tmp_path / logdir, scaffold=tf.train.Scaffold(init_fn=init_fn), hooks=hooks)
    assert loss == 10


def test_summaries_come_at_exact_steps(tmp_path):
    with tf.Graph().as_default():
        increment = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        tf.summary.scalar("step", increment)
        trainlib.train(increment, tmp_path, hooks=[tf.train.StopAtStepHook(last_step=9)], save_summaries_steps=3)
    assert summaries_in(tmp_path)["step"] == {1: 1, 4: 4, 7: 7}


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="Variable.ref is new in TensorFlow 2")
def test_multiplier_key_may_be_a_reference():
    with tf.Graph().as_default(), tf.Session() as session:
        w = tf.get_variable("w", [])
        assert session.run(trainlib.multiply_gradients([(tf.constant(2.0), w)], {w.ref(): 3})[0][0]) == 6
