"""What running a train op does."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import initialized_session, pause, sgd, state_of, summary_values, variable
from trainspec.suite.api.updates import (
    ENTRIES,
    HEAD_START_SECS,
    RecordingOptimizer,
    racing_session,
    state_after,
    train_op_by,
)


@requirement("TRAINOP-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("entry", ENTRIES)
def test_one_update_a_run(api, entry, resource):
    """Running a train op applies one update, adds one to the global step and returns the loss."""
    w = variable("w", [4, 8], resource)
    train_op = train_op_by(api, entry, tf.reduce_sum(tf.square(w * [1, 0.5])), sgd(0.25))
    with initialized_session() as session:
        assert_close([session.run(train_op) for _ in range(2)], [32, 16.25], "the losses")
        assert_close(state_of(session), {"w": [1, 6.125], "global_step": 2}, "after two steps")


@requirement("TRAINOP-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(("counter", "counts"), [("default", [1, 0]), ("none", [0, 0]), ("own", [0, 1])])
def test_global_step_argument(api, counter, counts):
    """`create_train_op` counts in the graph's global step, in the given variable, or with None not at all."""
    tf.train.create_global_step()
    own = variable("own", 0, trainable=False, dtype=np.int32)
    options = {"default": {}, "none": {"global_step": None}, "own": {"global_step": own}}[counter]
    state = state_after(api.create_train_op(3 * variable("w", 0), sgd(), **options))
    assert [state["global_step"], state["own"], state["w"]] == [*counts, -3]


@requirement("TRAINOP-003", CORE, sources.TF_CONTRIB)
def test_train_op_joins_the_collection(api):
    """`create_train_op` creates a missing global step, and adds its result to the TRAIN_OP collection."""
    train_op = api.create_train_op(3 * variable("w", 0), sgd())
    assert any(item is train_op for item in tf.get_collection(tf.GraphKeys.TRAIN_OP))
    assert state_after(train_op)["global_step"] == 1


@requirement("TRAINOP-004", CORE, sources.TF_CONTRIB)
def test_transform_decides_the_gradients(api):
    """`transform_grads_fn` gets the (gradient, variable) pairs of the trained variables, and its result is applied."""
    a, b, c = (variable(name, 0) for name in "abc")

    def swap(pairs):
        (first, first_variable), (second, second_variable) = pairs
        return [(second, first_variable), (first, second_variable)]

    state = state_after(api.create_train_op(a + 2 * b + c, sgd(), variables_to_train=[a, b], transform_grads_fn=swap))
    assert [state[name] for name in "abc"] == [-2, -1, 0]


@requirement("TRAINOP-005", CORE, sources.TF_CONTRIB)
def test_gradient_summaries(api):
    """`summarize_gradients` adds summaries of the transformed gradients, and fetching them trains nothing."""
    loss = tf.reduce_sum(variable("w", [0, 0]) * [3, 4])
    api.create_train_op(loss, sgd())
    assert tf.summary.merge_all() is None
    api.create_train_op(
        loss, sgd(), transform_grads_fn=lambda ps: [(2 * g, v) for g, v in ps], summarize_gradients=True
    )
    with initialized_session() as session:
        found = summary_values(session.run(tf.summary.merge_all()))
        assert_close(found, {"summarize_grads/w_gradient": 14, "summarize_grads/w_gradient_norm": 10}, "the summaries")
        assert_close(state_of(session), {"w": [0, 0], "global_step": 0}, "the variables")


@requirement("TRAINOP-006", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(
    ("entry", "option", "value"),
    [
        ("create_train_op", "gate_gradients", tf.train.Optimizer.GATE_GRAPH),
        ("create_train_op", "aggregation_method", tf.AggregationMethod.EXPERIMENTAL_TREE),
        ("create_train_op", "colocate_gradients_with_ops", True),
        ("optimize_loss", "colocate_gradients_with_ops", True),
    ],
)
def test_gradient_options_reach_the_optimizer(api, entry, option, value):
    """The options for computing gradients reach the optimizer, and the others keep their defaults."""
    optimizer = RecordingOptimizer(1.0)
    train_op_by(api, entry, 3 * variable("w", 0), optimizer, **{option: value})
    defaults = {"gate_gradients": optimizer.GATE_OP, "aggregation_method": None, "colocate_gradients_with_ops": False}
    assert optimizer.options == {**defaults, option: value}


@requirement("TRAINOP-007", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("fault", ["no_variables", "not_trainable", "no_gradient"])
def test_nothing_to_train_is_refused(api, fault):
    """`create_train_op` refuses a graph with no trainable variable, a frozen variable, or a loss that uses none."""
    create_train_op, frozen = api.create_train_op, variable("frozen", 1, trainable=False)
    chosen = {
        "no_variables": lambda: None,
        "not_trainable": lambda: [frozen],
        "no_gradient": lambda: [variable("w", 0)],
    }
    with pytest.raises((ValueError, AssertionError)):
        create_train_op(3 * frozen, sgd(), variables_to_train=chosen[fault]())


@requirement("TRAINOP-008", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("entry", ENTRIES)
def test_unused_variable_is_left_alone(api, entry):
    """A trainable variable that the loss does not use is left alone."""
    variable("unused", 5)
    state = state_after(train_op_by(api, entry, 3 * variable("w", 0)))
    assert [state["unused"], state["w"]] == [5, -3]


@requirement("TRAINOP-009", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("entry", ENTRIES)
def test_loss_is_from_before_the_update(api, entry, resource):
    """The returned loss is from before the update, even if the gradient is ready long before the loss."""
    w = variable("w", 5, resource)
    with tf.control_dependencies([pause(HEAD_START_SECS)]):
        loss = tf.negative(w)
    train_op = train_op_by(api, entry, loss)
    with racing_session() as session:
        assert [session.run(train_op), session.run(w)] == [-5, 6]


@requirement("TRAINOP-010", SAFETY, sources.OURS)
def test_loss_that_is_a_variable(api):
    """The returned loss is from before the update, even if it shares its memory with a ref variable."""
    train_op = api.create_train_op(tf.identity(variable("w", 5, resource=False)), sgd())
    with initialized_session() as session:
        assert session.run(train_op) == 5


@requirement("TRAINOP-011", SAFETY, sources.OURS)
@pytest.mark.parametrize("form", ["twice", "generator"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_variables_in_any_form(api, entry, form):
    """The variables to train may come from a generator, and one that is listed twice is updated once."""
    w, other = variable("w", 0), variable("other", 0)
    chosen = [w, w] if form == "twice" else (item for item in [w])
    train_op = train_op_by(api, entry, 3 * w + other, tf.train.GradientDescentOptimizer(1.0, use_locking=True), chosen)
    state = state_after(train_op)
    assert [state["w"], state["other"]] == [-3, 0]


@requirement("TRAINOP-012", SAFETY, sources.OURS)
@pytest.mark.parametrize("fault", ["optimizer_class", "optimizer_name", "tensor_as_variable"])
def test_wrong_types_are_refused(api, fault):
    """`create_train_op` answers an argument of the wrong type with a `TypeError` or `ValueError` that shows it."""
    create_train_op, w = api.create_train_op, variable("w", 0)
    optimizer, variables, shown = {
        "optimizer_class": (tf.train.AdamOptimizer, None, "AdamOptimizer"),
        "optimizer_name": ("Adam", None, "Adam"),
        "tensor_as_variable": (sgd(), [tf.identity(w, "copy")], "copy"),
    }[fault]
    with pytest.raises((TypeError, ValueError), match=shown):
        create_train_op(3 * w, optimizer, variables_to_train=variables)


@requirement("TRAINOP-013", CORE, sources.TF_CONTRIB)
def test_optimizer_may_make_variables_as_it_applies(api):
    """An optimizer may make variables in `apply_gradients`, and initialising them needs no batch."""

    class Counting(tf.train.GradientDescentOptimizer):
        def apply_gradients(self, *args, **kwargs):
            self.count = tf.Variable(tf.zeros([]), trainable=False)
            return tf.group(tf.assign_add(self.count, 1.0), super().apply_gradients(*args, **kwargs))

    fed, optimizer = tf.placeholder(tf.float32, []), Counting(1.0)
    train_op = api.create_train_op(fed * variable("w", 0), optimizer)
    with initialized_session() as session:
        session.run(train_op, {fed: 1})
        assert session.run(optimizer.count) == 1


@requirement("TRAINOP-014", CORE, sources.TF_CONTRIB)
def test_a_variable_that_the_collection_makes_trainable(api):
    """A variable counts as trainable if it is in the TRAINABLE_VARIABLES collection, however it was made."""
    w = variable("w", 0, resource=False, trainable=False)
    tf.add_to_collection(tf.GraphKeys.TRAINABLE_VARIABLES, w)
    assert state_after(api.create_train_op(3 * w, sgd(), variables_to_train=[w]))["w"] == -3


@requirement("TRAINOP-015", SAFETY, sources.OURS)
def test_one_variable_in_place_of_a_list(api):
    """The variables to train may be one variable, or lists within a list."""
    a, b = variable("a", 0), variable("b", 0)
    alone = api.create_train_op(a + b, sgd(), variables_to_train=a)
    nested = api.create_train_op(a + 3 * b, sgd(), None, variables_to_train=[[b]])
    assert state_after([alone, nested]) == {"a": -1, "b": -3, "global_step": 1}
