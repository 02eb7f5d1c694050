"""`create_learning_rate_decay_fn`."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st

from trainspec.oracle.rates import rate_at
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import Schedule
from trainspec.suite.api.tables import table
from trainspec.suite.drawing import briefly

KINDS = ["exponential_decay", "natural_exp_decay", "inverse_time_decay"]


@requirement("DECAY-001", CORE, sources.SEQ2SEQ)
@pytest.mark.parametrize("kind", [None, ""])
def test_no_type_no_decay(api, kind):
    """A `decay_type` of None or "" gives None."""
    assert api.create_learning_rate_decay_fn(kind, 10, 0.9) is None


@requirement("DECAY-002", CORE, sources.SEQ2SEQ)
@table(
    "floor step rate",
    [
        ("before_start", None, 50, 1),
        ("decaying", None, 115, 0.9**1.5),
        ("after_stop", None, 5000, 0.9**90),
        ("floor", 0.01, 900, 0.01),
    ],
)
def test_worked_example(api, evaluate, floor, step, rate):
    """Decay by 0.9 per 10 steps from 100 to 1000 scales the learning rate by 0.9 ** ((step - 100) / 10) there."""
    decay = api.create_learning_rate_decay_fn("exponential_decay", 10, 0.9, 100, 1000, floor)
    assert_close(evaluate(decay(1.0, step)), rate, f"the rate at step {step}")


@requirement("DECAY-003", CORE, sources.SEQ2SEQ)
@table("staircase", [("smooth", False), ("staircase", True)])
@pytest.mark.parametrize("kind", KINDS)
@briefly(5)
@given(
    decay_steps=st.integers(3, 20),
    decay_rate=st.sampled_from([0.5, 0.75, 0.96875]),
    start=st.integers(0, 15),
    length=st.integers(0, 30),
    floor=st.sampled_from([None, 0.125, 0.375]),
)
def test_formulas(api, evaluate, kind, staircase, decay_steps, decay_rate, start, length, floor):
    """Each type follows its formula on `min(step, stop) - start`, at every step."""
    schedule = Schedule(kind, decay_steps, decay_rate, start, start + length, floor, staircase)
    with tf.Graph().as_default(), tf.Session() as session:
        step = tf.placeholder(tf.int64, [])
        rate = api.create_learning_rate_decay_fn(*schedule)(0.5, step)
        for number in range(50):
            assert_close(
                session.run(rate, {step: number}), rate_at(0.5, schedule, number), f"the rate at step {number}"
            )


@requirement("DECAY-004", CORE, sources.SEQ2SEQ)
@table("stop", [("int", 40), ("float", 40.0)])
@pytest.mark.parametrize("kind", KINDS)
def test_rate_holds_after_stop(api, evaluate, kind, stop):
    """From `stop_decay_at` on, which may be a float, the learning rate no longer changes."""
    decay = api.create_learning_rate_decay_fn(kind, decay_steps=10, decay_rate=0.9, stop_decay_at=stop)
    before, at_stop, later = evaluate([decay(1.0, step) for step in (39, 40, 5000)])
    assert before > at_stop == later


@requirement("DECAY-005", CORE, sources.SEQ2SEQ)
def test_floor_holds_throughout(api, evaluate):
    """`min_learning_rate` is a floor before `start_decay_at` too."""
    decay = api.create_learning_rate_decay_fn("exponential_decay", 10, 0.9, start_decay_at=100, min_learning_rate=0.5)
    assert evaluate([decay(0.25, 0), decay(1.0, 0), decay(1.0, 100)]) == [0.5, 1, 1]


@requirement("DECAY-006", CORE, sources.SEQ2SEQ)
@pytest.mark.parametrize("form", ["int32", "int64", "variable", "python"])
def test_steps_in_any_form(api, evaluate, form):
    """The step may be a Python number, an int32 or int64 tensor, or a variable."""
    forms = {
        "int32": lambda: tf.constant(20),
        "int64": lambda: tf.constant(20, tf.int64),
        "variable": lambda: tf.Variable(20),
    }
    decay = api.create_learning_rate_decay_fn("exponential_decay", 10, 0.5)
    rate = evaluate(decay(tf.constant(2.0), forms.get(form, lambda: 20)()))
    assert rate == 0.5 and rate.dtype == np.float32


LARGE = {
    "past_int32": (Schedule("inverse_time_decay", 10**8, 1.0, stop=10**9), 2**31),
    "late_stop": (Schedule("exponential_decay", 10**9, 0.5, stop=3e9), 4 * 10**9),
    "late_start": (Schedule("exponential_decay", 2, 0.5, start=2**40, stop=2**41), 2**40 + 3),
    "before_stair": (Schedule("exponential_decay", 10**8, 0.5, stop=1e9, staircase=True), 10**8 - 1),
    "on_stair": (Schedule("exponential_decay", 10**8, 0.5, stop=1e9, staircase=True), 10**8),
    "before_far_stair": (Schedule("exponential_decay", 2**60, 0.5, stop=float("inf"), staircase=True), 2**61 - 1),
    "last_int64": (Schedule("inverse_time_decay", 2**62, 1.0, stop=1e30), 2**63 - 1),
}


@requirement("DECAY-007", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", LARGE)
def test_large_steps(api, evaluate, case):
    """The formula holds at any int64 step."""
    schedule, step = LARGE[case]
    rate = api.create_learning_rate_decay_fn(*schedule)(1.0, tf.constant(step, tf.int64))
    assert_close(evaluate(rate), rate_at(1.0, schedule, step), f"the rate at step {step}")


FAULTS = {
    "stop_before_start": {"start_decay_at": 100, "stop_decay_at": 50},
    "zero_steps": {"decay_steps": 0},
    "negative_rate": {"decay_rate": -0.5},
    "negative_start": {"start_decay_at": -1},
    "nan_stop": {"stop_decay_at": float("nan")},
    "nan_floor": {"min_learning_rate": float("nan")},
}


@requirement("DECAY-008", SAFETY, sources.OURS)
@pytest.mark.parametrize("fault", FAULTS)
def test_impossible_schedules(api, fault):
    """A stop before the start, or a number that makes no schedule, is a `ValueError` at once."""
    create = api.create_learning_rate_decay_fn
    with pytest.raises(ValueError):
        create(**{"decay_type": "exponential_decay", "decay_steps": 10, "decay_rate": 0.9, **FAULTS[fault]})


@requirement("DECAY-009", SAFETY, sources.OURS)
def test_misspelt_type(api):
    """A misspelt `decay_type` is a `ValueError` at once, which lists the types."""
    create = api.create_learning_rate_decay_fn
    with pytest.raises(ValueError) as raised:
        create("exponental_decay", 10, 0.9)
    assert all(kind in str(raised.value) for kind in KINDS)


@requirement("DECAY-010", SAFETY, sources.OURS)
def test_any_graph(api, evaluate):
    """One decay function works in any graph."""
    decay = api.create_learning_rate_decay_fn("exponential_decay", 10, 0.5, start_decay_at=5)
    for _ in range(2):
        with tf.Graph().as_default():
            assert evaluate(decay(1.0, tf.constant(15))) == 0.5


@requirement("DECAY-011", SAFETY, sources.OURS)
@table("staircase periods", [("smooth", False, 2.8), ("staircase", True, 2)])
def test_float64_and_fractional_periods(api, evaluate, staircase, periods):
    """A float64 learning rate stays float64, and `decay_steps` need not be whole."""
    decay = api.create_learning_rate_decay_fn("exponential_decay", 2.5, 0.5, staircase=staircase)
    rate = evaluate(decay(tf.constant(1.0, tf.float64), 7))
    assert rate.dtype == np.float64
    assert_close(rate, 0.5**periods, "the rate")


ENDING = {
    "polynomial_decay": (2.0, [1, 0.75**2, 0.25**2, 0, 0]),
    "cosine_decay": (0.25, [1, 0.625 + 0.375 * np.sqrt(0.5), 0.625 - 0.375 * np.sqrt(0.5), 0.25, 0.25]),
}


@requirement("DECAY-012", SAFETY, sources.OURS)
@pytest.mark.parametrize("kind", ENDING)
def test_schedules_that_end(api, evaluate, kind):
    """Where they exist, polynomial decay to 0 (power `decay_rate`) and cosine decay to `decay_rate` end on time."""
    create, (decay_rate, expected) = api.create_learning_rate_decay_fn, ENDING[kind]
    try:
        decay = create(kind, 8, decay_rate, start_decay_at=2)
    except ValueError:
        raise Unsupported(kind) from None
    assert_close(evaluate([decay(1.0, step) for step in (0, 4, 8, 10, 13)]), expected, "the rates")


@requirement("DECAY-013", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    ("interpolate", "factors"),
    [(False, [1, 1, 0.5, 0.5, 2, 2]), (True, [1, 0.625, 0.5, 1.25, 2, 2])],
    ids=["steps", "lines"],
)
def test_piecewise_factors(api, evaluate, interpolate, factors):
    """A piecewise schedule has each factor from its step on, or goes between them in straight lines."""
    decay = api.piecewise_decay_fn({6: 2.0, 4: 0.5}, interpolate)
    assert_close(evaluate([decay(1.0, step) for step in (0, 3, 4, 5, 6, 2**40)]), factors, "the rates")


@requirement("DECAY-014", SAFETY, sources.OURS)
def test_warm_up_comes_first(api, evaluate):
    """A warm-up rises from 0, and the decay after it counts from its end."""
    decay = api.with_warmup(api.create_learning_rate_decay_fn("exponential_decay", 1, 0.5), 4)
    assert_close(evaluate([decay(2.0, step) for step in (0, 3, 4, 6)]), [0, 1.5, 2, 0.5], "the rates")


@requirement("DECAY-015", SAFETY, sources.OURS, quick=None)
def test_piecewise_defaults_and_limits(api, evaluate):
    """A piecewise schedule goes in steps by default, may set step 0, and refuses a negative step or factor."""
    decay = api.piecewise_decay_fn({0: 0.5, 2: 0.0, 3: 4.0})
    assert evaluate([decay(3.0, step) for step in range(4)]) == [1.5, 1.5, 0, 12]
    for factors, name in [({-1: 1.0}, "step"), ({1.5: 1.0}, "step"), ({1: -0.5}, "factor"), ({1: True}, "factor")]:
        with pytest.raises(ValueError, match=f"A {name}"):
            api.piecewise_decay_fn(factors)


@requirement("DECAY-016", SAFETY, sources.OURS)
def test_warm_up_alone(api, evaluate):
    """A warm-up with no decay ends at the learning rate. No decay after a warm-up is asked for a step below 0."""
    asked = []
    noting = api.with_warmup(lambda rate, step: asked.append(step) or rate / 2, 4)
    rates = [api.with_warmup(None, 4)(3.0, step) for step in (1, 4, 9)] + [noting(3.0, step) for step in (1, 4, 9)]
    assert evaluate([rates, asked]) == [[0.75, 3, 3, 0.75, 1.5, 1.5], [0, 0, 5]]


@requirement("DECAY-017", SAFETY, sources.OURS)
@table(
    "options step periods",
    [
        ("tensors", lambda: {"start_decay_at": tf.constant(5), "stop_decay_at": tf.constant(20)}, 90, 1.5),
        ("tensor_start", lambda: {"start_decay_at": tf.constant(5)}, 20, 1.5),
        ("tensor_stop", lambda: {"stop_decay_at": tf.constant(15)}, 20, 1.5),
        ("whole_period", lambda: {"decay_steps": tf.constant(4), "staircase": True}, 11, 2),
        ("fractional_period", lambda: {"decay_steps": tf.constant(2.5), "staircase": True}, 9, 3),
        ("stop_at_start", lambda: {"start_decay_at": 5, "stop_decay_at": 5}, 20, 0),
        ("default_stop", lambda: {"start_decay_at": 10**9 - 20}, 2 * 10**9, 2),
    ],
)
def test_bounds_in_any_form(api, evaluate, options, step, periods):
    """The start, the stop and the period may be tensors. The stop may be the start, and is 1e9 by default."""
    decay = api.create_learning_rate_decay_fn("exponential_decay", **{"decay_steps": 10, **options()}, decay_rate=0.5)
    assert_close(evaluate(decay(1.0, step)), 0.5**periods, "the rate")


@requirement("DECAY-018", SAFETY, sources.OURS)
def test_type_of_the_learning_rate(api, evaluate):
    """Warm-ups and piecewise schedules keep a floating learning rate's type, and give float32 for any other."""
    for decay in (api.with_warmup(None, 4), api.piecewise_decay_fn({2: 0.5})):
        rates = evaluate([decay(rate, 2) for rate in (tf.constant(3, tf.float64), tf.constant(3), 3)])
        assert [(rate, rate.dtype.name) for rate in rates] == [(1.5, "float64"), (1.5, "float32"), (1.5, "float32")]
