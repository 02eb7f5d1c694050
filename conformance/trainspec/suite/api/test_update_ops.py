"""Which update ops run, and when."""

import itertools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import cond_v2

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import classic_control_flow, initialized_session, pause, sgd, variable
from trainspec.suite.api.updates import ENTRIES, HEAD_START_SECS, racing_session, state_after, train_op_by


def counter(name, collected=True, resource=True):
    """A variable, and an update op that counts its runs in it."""
    count = variable(name, 0, resource, trainable=False)
    update = tf.assign_add(count, 1.0)
    if collected:
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    return count, update


@requirement("UPDATE-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(("choice", "runs"), [("default", [3, 3, 0]), ("empty", [0, 0, 0]), ("list", [0, 3, 3])])
@pytest.mark.parametrize("entry", ENTRIES)
def test_which_update_ops_run(api, entry, choice, runs):
    """`update_ops=None` means the UPDATE_OPS collection, `[]` none, and a list just those; each runs once a step."""
    _, updates = zip(counter("first"), counter("second", resource=False), counter("outside", collected=False))
    chosen = {"default": None, "empty": [], "list": [updates[1], updates[2], updates[1]]}[choice]
    state = state_after(train_op_by(api, entry, 3 * variable("w", 0), update_ops=chosen), 3)
    assert [state["first"], state["second"], state["outside"]] == runs


@requirement("UPDATE-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("entry", ENTRIES)
def test_update_ops_have_finished(api, entry):
    """An update op keeps its own control dependencies, and has finished when the train op has."""
    first, second = variable("first", 0, trainable=False), variable("second", 0, trainable=False)
    with tf.control_dependencies([pause()]), tf.control_dependencies([tf.assign_add(first, 1.0)]):
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(second, 10 * first.read_value()))
    train_op = train_op_by(api, entry, 3 * variable("w", 0))
    with tf.control_dependencies([train_op]):
        afterwards = second.read_value()
    with racing_session() as session:
        assert [session.run(afterwards) for _ in range(2)] == [10, 20]


@requirement("UPDATE-003", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("entry", ENTRIES)
def test_loss_alone_updates_nothing(api, entry):
    """Evaluating the loss runs no update op and trains nothing."""
    (count, _), w = counter("count"), variable("w", 2)
    loss = 3 * w
    train_op_by(api, entry, loss)
    with initialized_session() as session:
        assert session.run(loss) == 6
        assert session.run([count, w]) == [0, 2]


@requirement("UPDATE-004", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("entry", ENTRIES)
def test_update_ops_come_before_the_optimizer(api, entry, resource):
    """Update ops, however slow, finish before the optimizer changes a variable or the step."""
    w, seen = variable("w", 5, resource), variable("seen", [0, 0], trainable=False)
    step = tf.train.get_or_create_global_step()
    with tf.control_dependencies([pause(HEAD_START_SECS)]):
        snapshot = tf.stack([w.read_value(), tf.cast(step.read_value(), tf.float32)])
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign(seen, snapshot))
    train_op = train_op_by(api, entry, 3 * w)
    with racing_session() as session:
        session.run(train_op)
        assert session.run(seen).tolist() == [5, 0]


@requirement("UPDATE-005", CORE, sources.TF_CONTRIB)
def test_update_ops_run_before_the_guard(api):
    """When the guard raises, the step's update ops have run."""
    with tf.control_dependencies([pause()]):
        count, _ = counter("count")
    train_op = api.create_train_op(variable("w", 1) + np.nan, tf.train.GradientDescentOptimizer(1.0))
    with racing_session() as session:
        with pytest.raises(tf.errors.OpError):
            session.run(train_op)
        assert session.run(count) == 1


@requirement("UPDATE-006", SAFETY, sources.OURS)
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("entry", ENTRIES)
def test_update_op_in_a_branch(api, entry, depth):
    """An update op inside a conditional runs when its branch is taken, and does not block the step when it is not."""
    count, w = variable("count", 0, trainable=False), variable("w", 0)
    conditions = [tf.placeholder(tf.bool, []) for _ in range(depth)]

    def branch(level=0):
        if level < depth:
            return tf.cond(conditions[level], lambda: branch(level + 1), lambda: tf.constant(1.0))
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(count, 1.0))
        return tf.constant(1.0)

    with classic_control_flow():
        train_op = train_op_by(api, entry, branch() * w)
    with initialized_session() as session:
        for taken in itertools.product([False, True], repeat=depth):
            session.run(train_op.op, dict(zip(conditions, taken)))
        assert session.run([w, count]) == [-(2**depth), 1]


@requirement("UPDATE-007", SAFETY, sources.OURS)
@pytest.mark.parametrize("place", ["loop", "conditional"])
def test_update_op_that_cannot_be_run_is_named(api, place):
    """An update op that was made inside a loop or a function, where no train op can run it, is refused by name."""
    create, count = api.create_train_op, variable("count", 0, trainable=False)

    def body(x):
        with tf.name_scope("culprit"):
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(count, 1.0))
        return x + 1

    if place == "loop":
        with classic_control_flow():
            x = tf.while_loop(lambda x: x < 2, body, [0.0])
    else:
        x = cond_v2.cond_v2(tf.placeholder(tf.bool, []), lambda: body(0.0), lambda: 0.0)
    with pytest.raises(ValueError, match="culprit"):
        create(x * variable("w", 0), sgd())
