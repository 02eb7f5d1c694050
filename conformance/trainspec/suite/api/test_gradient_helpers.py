"""The functions on (gradient, variable) pairs."""

import contextlib

import hypothesis.extra.numpy as npst
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st

from trainspec.oracle.clipping import adaptive_norms
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import initialized_session, summary_values, variable
from trainspec.suite.api.updates import ENTRIES, state_after, train_op_by
from trainspec.suite.drawing import briefly

# Eighths, so that no sample is so small that its square underflows.
ARRAYS = npst.arrays(np.int64, (3, 2), elements=st.integers(-80, 80)).map(lambda eighths: eighths / 8)


def rows_of(table, rows, values):
    return tf.IndexedSlices(tf.constant(values, table.dtype.base_dtype), tf.constant(rows), tf.shape(table))


def step_with_multipliers(api, entry, loss, multipliers, **options):
    if entry == "optimize_loss":
        return train_op_by(api, entry, loss, gradient_multipliers=multipliers, **options)
    return train_op_by(
        api, entry, loss, transform_grads_fn=lambda pairs: api.multiply_gradients(pairs, multipliers), **options
    )


def step_with_clipping(api, clip, loss, limit):
    if clip == "optimize_loss":
        return train_op_by(api, "optimize_loss", loss, clip_gradients=limit)
    return train_op_by(api, "create_train_op", loss, transform_grads_fn=api.clip_gradient_norms_fn(limit))


@requirement("GRADIENT-001", CORE, sources.TF_CONTRIB, quick=None)
@briefly(8)
@given(first=ARRAYS, second=ARRAYS, factor=st.integers(-40, 40).map(lambda eighths: eighths / 8))
def test_multiply_gradients(api, evaluate, first, second, factor):
    """`multiply_gradients` scales the gradients that it is told to, and keeps the others and the order."""
    with tf.Graph().as_default():
        a, b = variable("a", first), variable("b", second)
        pairs = api.multiply_gradients([(tf.identity(a), a), (tf.identity(b), b)], {b: factor})
        assert [owner.name for _, owner in pairs] == ["a:0", "b:0"]
        assert_close(evaluate([gradient for gradient, _ in pairs]), [first, second * factor], "the gradients")


@requirement("GRADIENT-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("function", ["multiply_gradients", "clip_gradient_norms"])
def test_sparse_gradients_stay_sparse(api, evaluate, function):
    """A sparse gradient stays sparse through multiplying and clipping, and None stays None."""
    table, unused = variable("table", np.zeros((3, 2))), variable("unused", 0)
    argument = {table: 0.5} if function == "multiply_gradients" else 2.5
    (gradient, _), (nothing, _) = getattr(api, function)(
        [(rows_of(table, [2], [[3, 4]]), table), (None, unused)], argument
    )
    assert isinstance(gradient, tf.IndexedSlices) and nothing is None
    assert_close(evaluate(tf.convert_to_tensor(gradient)), [[0, 0], [0, 0], [1.5, 2]], "the gradient")


@requirement("GRADIENT-003", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("fault", ["not_pairs", "not_a_dict", "empty", "no_gradient"])
def test_multiply_gradients_refuses(api, fault):
    """`multiply_gradients` raises `ValueError` for malformed arguments, and for a multiplier on a missing gradient."""
    multiply_gradients, w, gradient = api.multiply_gradients, variable("w", 0), tf.constant(1.0)
    arguments = {
        "not_pairs": ((gradient, w), {w: 2.0}),
        "not_a_dict": ([(gradient, w)], 3),
        "empty": ([(gradient, w)], {}),
        "no_gradient": ([(None, w)], {w: 2.0}),
    }
    with pytest.raises(ValueError):
        multiply_gradients(*arguments[fault])


@requirement("GRADIENT-004", SAFETY, sources.OURS)
@pytest.mark.parametrize("key", ["scope/w", "scope/w:0"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_multiplier_keys_by_name(api, entry, key):
    """A multiplier's key may be the variable's name, with or without ":0"."""
    w, longer = variable("scope/w", 0), variable("scope/w2", 0)
    state = state_after(step_with_multipliers(api, entry, w + longer, {key: 3.0}))
    assert [state["scope/w"], state["scope/w2"]] == [-3, -1]


@requirement("GRADIENT-005", SAFETY, sources.OURS)
@pytest.mark.parametrize("fault", ["typo", "twice"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_bad_multiplier_keys(api, entry, fault):
    """A key that names no variable is a `ValueError` with the near matches, as is a variable named twice."""
    loss = variable("dense/kernel", 0) + variable("dense/bias", 0)
    multipliers = {"dense/kernal": 2.0} if fault == "typo" else {"dense/kernel": 2.0, "dense/kernel:0": 3.0}
    with pytest.raises(ValueError, match="dense/kernel"):
        step_with_multipliers(api, entry, loss, multipliers)


@requirement("GRADIENT-006", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("entry", ENTRIES)
def test_multiplier_outside_the_subset(api, entry):
    """A multiplier may be a tensor, and may name a variable that is not being trained."""
    w, frozen = variable("w", 0), variable("frozen", 0)
    train_op = step_with_multipliers(api, entry, w + frozen, {w: tf.constant(3.0), frozen: 2.0}, variables=[w])
    state = state_after(train_op)
    assert [state["w"], state["frozen"]] == [-3, 0]


@requirement("GRADIENT-007", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@briefly(8)
@given(first=ARRAYS, second=ARRAYS, limit=st.integers(1, 160).map(lambda eighths: eighths / 8))
def test_clip_gradient_norms(api, evaluate, dtype, first, second, limit):
    """`clip_gradient_norms` gives g · limit / max(limit, norm of g) for each gradient on its own."""
    with tf.Graph().as_default():
        owners = [variable("a", first, dtype=dtype), variable("b", second, dtype=dtype)]
        pairs = api.clip_gradient_norms([(tf.identity(owner), owner) for owner in owners], limit)
        for gradient, value in zip(evaluate([gradient for gradient, _ in pairs]), [first, second]):
            assert gradient.dtype == dtype
            assert_close(gradient, value * limit / max(limit, np.linalg.norm(value)), "the clipped gradient")


@requirement("GRADIENT-008", SAFETY, sources.OURS)
@pytest.mark.parametrize("clip", ENTRIES)
def test_one_row_many_times(api, clip):
    """One embedding row that is looked up 100 times, and clipped to 1, moves by 1."""
    table = variable("table", np.zeros((2, 1)))
    train_op = step_with_clipping(api, clip, tf.reduce_sum(tf.gather(table, [1] * 100)), 1.0)
    assert_close(state_after(train_op)["table"], [[0], [-1]], "the table")


@requirement("GRADIENT-009", SAFETY, sources.OURS)
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e20), ("float32", 8e37), ("float64", 1e200)])
@pytest.mark.parametrize("clip", ENTRIES)
def test_huge_gradients_clip(api, clip, dtype, size):
    """A finite gradient whose squares overflow is still clipped to the limit, in its own direction."""
    w = variable("w", [0, 0], dtype=dtype)
    train_op = step_with_clipping(api, clip, tf.reduce_sum(w * np.array([3 * size, 4 * size], dtype)), 1.0)
    assert_close(state_after(train_op)["w"], [-0.6, -0.8], "w")


@requirement("GRADIENT-010", SAFETY, sources.OURS)
@pytest.mark.parametrize("limit", [-1.0, float("nan")])
@pytest.mark.parametrize("function", ["clip_gradient_norms", "clip_gradient_norms_fn", "optimize_loss"])
def test_bad_clip_is_refused(api, function, limit):
    """A clipping limit that is negative or NaN is a `ValueError`."""
    w = variable("w", 0)
    calls = {
        "clip_gradient_norms": lambda: api.clip_gradient_norms([(tf.constant(1.0), w)], limit),
        "clip_gradient_norms_fn": lambda: api.clip_gradient_norms_fn(limit),
        "optimize_loss": lambda: step_with_clipping(api, "optimize_loss", 3 * w, limit),
    }
    with pytest.raises(ValueError):
        calls[function]()


@requirement("GRADIENT-011", CORE, sources.TF_CONTRIB)
def test_add_gradients_summaries(api, evaluate):
    """`add_gradients_summaries` returns a histogram and a norm for each gradient, dense or sparse, but not for None."""
    w, table, unused = variable("w", [0, 0]), variable("table", np.zeros((3, 2))), variable("unused", 0)
    pairs = [(tf.constant([3.0, 4.0]), w), (None, unused), (rows_of(table, [1], [[5, 12]]), table)]
    found = summary_values(evaluate(tf.summary.merge(api.add_gradients_summaries(pairs))))
    assert_close(
        found, {"w_gradient": 7, "w_gradient_norm": 5, "table_gradient": 17, "table_gradient_norm": 13}, "the summaries"
    )


ADAPTIVE = {
    "defaults": {},
    "std_factor": {"std_factor": 6.0},
    "decay": {"decay": 0.5},
    "static_max_norm": {"static_max_norm": 1.25},
    "global_step": {"decay": 0.75, "std_factor": 0.5, "global_step": True},
    "epsilon": {"epsilon": 2.0},
}


@requirement("GRADIENT-012", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", ADAPTIVE)
def test_adaptive_clipping(api, case):
    """`adaptive_clipping_fn` scales an unusually large global norm down to the moving geometric mean."""
    norms, options = [1.0, 1.5, 3.0, 40.0, 0.5, 6.0], dict(ADAPTIVE[case])
    a, b, norm, step = variable("a", 0), variable("b", 0), tf.placeholder(tf.float32, []), tf.placeholder(tf.int64, [])
    if "global_step" in options:
        options["global_step"] = step
    (first, _), (second, _) = api.adaptive_clipping_fn(**options)([(0.6 * norm, a), (0.8 * norm, b)])
    assert tf.summary.merge_all() is None
    with initialized_session() as session:
        for number, (expected, _) in enumerate(adaptive_norms(norms, **ADAPTIVE[case])):
            clipped = session.run([first, second], {norm: norms[number], step: number})
            assert_close(clipped, [0.6 * expected, 0.8 * expected], f"the gradients of step {number + 1}")


@requirement("GRADIENT-013", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(("name", "scope"), [(None, "AdaptiveMaxNorm"), ("limit", "limit")])
def test_adaptive_clipping_state(api, evaluate, name, scope):
    """Adaptive clipping keeps its averages in saved, untrained variables under `name`, and can report its limit."""
    api.adaptive_clipping_fn(report_summary=True, name=name)([(tf.constant(3.0), variable("w", 0))])
    assert {v.op.name for v in tf.global_variables()} == {"w", f"{scope}/mean", f"{scope}/sq_mean"}
    assert len(tf.trainable_variables()) == 1
    ((_, limit),) = adaptive_norms([3.0])
    found = summary_values(evaluate(tf.summary.merge_all()))
    assert_close(found, {"global_norm/adaptive_max_gradient_norm": limit}, "the summaries")


@requirement("GRADIENT-014", SAFETY, sources.OURS)
@pytest.mark.parametrize("form", ["each", "global", "adaptive", "tensor"])
def test_clip_limit_of_zero(api, form):
    """A clipping limit of 0 is refused, or means no clipping. It does not silently stop all learning."""
    w, optimize_loss = variable("w", 0), api.optimize_loss
    clip = {
        "each": lambda: api.clip_gradient_norms_fn(0.0),
        "global": lambda: 0.0,
        "adaptive": lambda: api.adaptive_clipping_fn(std_factor=100.0, static_max_norm=0.0),
        "tensor": lambda: api.clip_gradient_norms_fn(tf.placeholder_with_default(0.0, [])),
    }[form]
    with contextlib.suppress(ValueError, tf.errors.InvalidArgumentError):
        train_op = optimize_loss(2 * w, None, 1.0, "SGD", clip_gradients=clip())
        assert state_after(train_op)["w"] == -2
