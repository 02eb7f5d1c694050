"""Large gradients are checked through a sum, which must neither miss an entry nor overflow."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow.compat.v1")

import trainlib  # noqa: E402


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_only_non_finite_entries_trip_the_guard(dtype):
    huge = np.full(5001, np.finfo(dtype).max, dtype)
    with tf.Graph().as_default(), tf.Session() as session:
        weights, gradient = tf.Variable(np.zeros_like(huge), name="weights"), tf.placeholder(dtype, huge.shape)
        train_op = trainlib.create_train_op(
            tf.reduce_sum(weights),
            tf.train.GradientDescentOptimizer(1.0),
            transform_grads_fn=lambda _: [(gradient, weights)],
        )
        session.run(tf.global_variables_initializer())
        for position, value in [(0, np.nan), (2500, np.inf), (5000, -np.inf)]:
            spoiled = huge.copy()
            spoiled[position] = value
            with pytest.raises(tf.errors.InvalidArgumentError, match="gradient of weights"):
                session.run(train_op, {gradient: spoiled})
        session.run(train_op, {gradient: huge})
        assert np.array_equal(session.run(weights), -huge)
