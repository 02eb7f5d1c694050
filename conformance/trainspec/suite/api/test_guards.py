"""Losses and gradients that are not finite."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.tolerances import EXACT
from trainspec.suite.api.helpers import initialized_session, pause, sgd, state_of, variable
from trainspec.suite.api.updates import ENTRIES, HEAD_START_SECS, racing_session, state_after, train_op_by


def loss_with_nan_gradient(sparse=False, resource=True):
    """A finite loss. The gradient of "culprit", a norm at 0, is NaN; that of "bystander" is fine."""
    bystander, culprit = variable("bystander", [[1], [2]], resource), variable("culprit", [[0], [0]], resource)
    rows = [tf.gather(table, [1]) if sparse else table for table in (bystander, culprit)]
    return tf.reduce_sum(tf.square(rows[0])) + tf.sqrt(tf.reduce_sum(tf.square(rows[1])))


def assert_raises_untouched(train_op, names="", prepare=()):
    with racing_session() as session:
        session.run(prepare)
        before = state_of(session)
        with pytest.raises(tf.errors.OpError) as raised:
            session.run(train_op)
        assert names in raised.value.message, f"The error does not name {names}: {raised.value.message:.300}"
        assert_close(state_of(session), before, "after the failed step", EXACT)


@requirement("GUARD-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_loss_raises(api, evaluate, value):
    """A train op from `create_train_op` raises an `OpError` when the loss is not finite."""
    train_op = api.create_train_op(variable("w", 1) + value, sgd())
    with pytest.raises(tf.errors.OpError):
        evaluate(train_op)


@requirement("GUARD-002", CORE, sources.TF_CONTRIB)
def test_guard_can_be_turned_off(api):
    """With `check_numerics=False`, `create_train_op` trains on through a NaN loss and NaN gradients."""
    train_op = api.create_train_op(variable("w", 1) * np.nan, sgd(), check_numerics=False)
    with initialized_session() as session:
        assert np.isnan(session.run(train_op))
        assert_close(state_of(session), {"w": np.nan, "global_step": 1}, "the variables")


@requirement("GUARD-003", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("gradient", ["dense", "sparse"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_nan_loss_changes_nothing(api, entry, gradient):
    """When the loss is NaN, the op raises with weights, optimizer state and step untouched."""
    w = variable("w", [[1], [2]])
    with tf.control_dependencies([pause(HEAD_START_SECS)]):
        late_nan = tf.identity(np.float32("nan"))
    loss = tf.reduce_sum(tf.gather(w, [1]) if gradient == "sparse" else w) + late_nan
    assert_raises_untouched(train_op_by(api, entry, loss, tf.train.AdamOptimizer()))


@requirement("GUARD-004", SAFETY, sources.OURS)
@pytest.mark.parametrize("gradient", ["dense", "sparse"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_nan_gradient_changes_nothing(api, entry, gradient, resource):
    """At a NaN gradient the op raises, names the variable, and changes no weight, optimizer state or step."""
    loss = loss_with_nan_gradient(gradient == "sparse", resource)
    optimizer = tf.train.AdamOptimizer()
    train_op = train_op_by(api, entry, loss, optimizer)
    # Optimizer state that is not zero, so that its decay would show.
    fill_slots = [tf.assign_add(slot, tf.ones_like(slot)) for slot in optimizer.variables() if slot.shape.ndims]
    assert_raises_untouched(train_op, names="culprit", prepare=fill_slots)


@requirement("GUARD-005", SAFETY, sources.OURS)
@pytest.mark.parametrize("clip", ["global", "each", "adaptive"])
def test_clipping_does_not_hide_the_culprit(api, clip):
    """With clipping on, the error still names the variable whose gradient is NaN."""
    clips = {
        "global": lambda: 1.0,
        "each": lambda: api.clip_gradient_norms_fn(1.0),
        "adaptive": lambda: api.adaptive_clipping_fn(),
    }
    train_op = train_op_by(api, "optimize_loss", loss_with_nan_gradient(), clip_gradients=clips[clip]())
    assert_raises_untouched(train_op, names="culprit")


@requirement("GUARD-006", SAFETY, sources.OURS)
def test_optimize_loss_guard_can_be_turned_off(api):
    """With `check_numerics=False`, `optimize_loss` trains on through NaN, gradient summaries and all."""
    train_op = train_op_by(
        api, "optimize_loss", variable("w", 1) * np.nan, check_numerics=False, summaries=["gradients"]
    )
    assert_close(state_after([train_op, tf.summary.merge_all()]), {"w": np.nan, "global_step": 1}, "the variables")


@requirement("GUARD-007", CORE, sources.TF_CONTRIB)
def test_transform_may_repair_gradients(api):
    """A `transform_grads_fn` that replaces NaN gradients keeps the run going."""

    def repair(pairs):
        return [(tf.where(tf.is_nan(gradient), tf.zeros_like(gradient), gradient), owner) for gradient, owner in pairs]

    train_op = api.create_train_op(loss_with_nan_gradient(), sgd(), transform_grads_fn=repair)
    assert_close(
        state_after(train_op), {"bystander": [[-1], [-2]], "culprit": [[0], [0]], "global_step": 1}, "the variables"
    )


@requirement("GUARD-008", SAFETY, sources.OURS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_fixed_loss_scale_keeps_the_guard(api, entry):
    """A fixed loss scale skips no step, so under it a NaN gradient still raises and changes nothing."""
    optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(sgd(), 128.0)
    assert_raises_untouched(train_op_by(api, entry, loss_with_nan_gradient(), optimizer), names="culprit")


@requirement("GUARD-009", SAFETY, sources.OURS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_large_gradient(api, dtype):
    """One entry that is not finite stops a large gradient, wherever it stands. The largest finite numbers do not."""
    huge = np.full(5001, np.finfo(dtype).max, dtype)
    weights, gradient = variable("weights", np.zeros_like(huge), dtype=dtype), tf.placeholder(dtype, huge.shape)
    train_op = api.create_train_op(weights[1], sgd(), transform_grads_fn=lambda _: [(gradient, weights)])
    with initialized_session() as session:
        for position, value in [(0, np.nan), (2500, np.inf), (5000, -np.inf)]:
            spoiled = huge.copy()
            spoiled[position] = value
            with pytest.raises(tf.errors.OpError):
                session.run(train_op, {gradient: spoiled})
        session.run(train_op, {gradient: huge})
        assert np.array_equal(session.run(weights), -huge)


@requirement("GUARD-010", CORE, sources.TF_CONTRIB)
def test_dynamic_loss_scale_may_overflow(api):
    """Under a dynamic loss scale, an overflow is no error: the scale falls, and training goes on."""
    optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(sgd(0.25), "dynamic")
    train_op = api.create_train_op(tf.cast(tf.square(tf.cast(variable("w", 4), tf.float16)), tf.float32), optimizer)
    with initialized_session() as session:
        losses = [session.run(train_op) for _ in range(20)]
    assert losses[1] == 16 and losses[-1] < 1e-3
