"""What only `optimize_loss` does."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import caught_warnings, sgd, summary_values, variable
from trainspec.suite.api.updates import state_after

NAMED = {
    "SGD": tf.train.GradientDescentOptimizer,
    "Momentum": lambda rate: tf.train.MomentumOptimizer(rate, 0.9),
    "Adam": tf.train.AdamOptimizer,
    "Adagrad": tf.train.AdagradOptimizer,
    "RMSProp": tf.train.RMSPropOptimizer,
    "Ftrl": tf.train.FtrlOptimizer,
}


@pytest.fixture
def step():
    return tf.train.create_global_step()


def halving(rate, step):
    return rate * 0.5 ** tf.cast(step + 1, tf.float32)


@requirement("OPTIMIZE-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("name", NAMED)
def test_optimizers_by_name(api, step, name):
    """An optimizer's name stands for TensorFlow's optimizer with its defaults, and momentum 0.9."""
    w, twin = variable("w", [1, -2]), variable("twin", [1, -2])
    by_name = api.optimize_loss(tf.reduce_sum(w**4), step, 0.05, name, variables=[w])
    state = state_after([by_name, NAMED[name](0.05).minimize(tf.reduce_sum(twin**4), var_list=[twin])], 3)
    assert_close(state["w"], state["twin"], "w after three steps")


@requirement("OPTIMIZE-002", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("form", ["class", "instance", "function_of_rate", "function"])
def test_optimizers_in_other_forms(api, step, form):
    """The optimizer may be a class, an instance, or a function of the learning rate, or of nothing if that is None."""
    rate, optimizer = {
        "class": (0.5, tf.train.GradientDescentOptimizer),
        "instance": (None, sgd(0.5)),
        "function_of_rate": (0.25, lambda given: sgd(2 * given)),
        "function": (None, lambda: sgd(0.5)),
    }[form]
    assert state_after(api.optimize_loss(4 * variable("w", 0), step, rate, optimizer))["w"] == -2


@requirement("OPTIMIZE-003", CORE, sources.TF_CONTRIB)
def test_public_tables(api):
    """`OPTIMIZER_CLS_NAMES` and `OPTIMIZER_SUMMARIES` list the names that `optimize_loss` takes."""
    assert set(api.OPTIMIZER_CLS_NAMES) >= set(NAMED)
    assert set(api.OPTIMIZER_SUMMARIES) >= {
        "learning_rate",
        "loss",
        "gradients",
        "gradient_norm",
        "global_gradient_norm",
    }


FAULTS = {
    "unknown_name": lambda: {"optimizer": "Adamm"},
    "not_an_optimizer": lambda: {"optimizer": 3},
    "function_of_no_optimizer": lambda: {"optimizer": lambda rate: rate},
    "name_without_rate": lambda: {"learning_rate": None},
    "class_without_rate": lambda: {"learning_rate": None, "optimizer": tf.train.AdamOptimizer},
    "negative_rate": lambda: {"learning_rate": -0.1},
    "text_rate": lambda: {"learning_rate": "0.1"},
    "vector_rate": lambda: {"learning_rate": tf.constant([0.1, 0.2])},
    "text_clip": lambda: {"clip_gradients": "5"},
    "unknown_summary": lambda: {"summaries": ["loss", "los"]},
    "decay_without_step": lambda: {"learning_rate_decay_fn": halving},
    "vector_loss": lambda: {"loss": variable("v", [1, 2]) * 2},
    "no_gradient": lambda: {"loss": tf.constant(1.0)},
    "float_step": lambda: {"global_step": variable("count", 0, trainable=False)},
}


@requirement("OPTIMIZE-004", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_arguments(api, fault):
    """Arguments that make no sense raise `ValueError` or `TypeError` when the op is built."""
    optimize_loss = api.optimize_loss
    arguments = {"loss": 3 * variable("w", 0), "global_step": None, "learning_rate": 0.1, "optimizer": "SGD"}
    arguments.update(FAULTS[fault]())
    with pytest.raises((ValueError, TypeError)):
        optimize_loss(**arguments)


@requirement("OPTIMIZE-005", SAFETY, sources.OURS)
@pytest.mark.parametrize("form", ["int", "numpy", "array", "variable", "int_tensor"])
def test_numbers_in_any_form(api, step, form):
    """The learning rate and the clipping limit may be ints, NumPy scalars, tensors or variables."""
    forms = {
        "int": lambda name, value: value,
        "numpy": lambda name, value: np.float32(value),
        "array": lambda name, value: np.array(value),
        "variable": lambda name, value: variable(name, value, trainable=False),
        "int_tensor": lambda name, value: tf.constant(value),
    }
    rate, limit = forms[form]("rate", 2), forms[form]("limit", 5)
    train_op = api.optimize_loss(8 * variable("w", 0), step, rate, "SGD", clip_gradients=limit)
    assert_close(state_after(train_op)["w"], -10, "w")


@requirement("OPTIMIZE-006", SAFETY, sources.OURS)
@pytest.mark.parametrize("rate", [float("nan"), float("inf")])
def test_non_finite_rate(api, step, rate):
    """A learning rate that is not finite is a `ValueError`."""
    optimize_loss = api.optimize_loss
    with pytest.raises(ValueError):
        optimize_loss(3 * variable("w", 0), step, rate, "SGD")


@requirement("OPTIMIZE-007", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(("case", "count"), [("given", 2), ("the_graphs", 2), ("not_incremented", 0)])
def test_global_step(api, step, case, count):
    """The op counts in the given global step, or the graph's, unless `increment_global_step` is false."""
    given = None if case == "the_graphs" else step
    train_op = api.optimize_loss(
        variable("w", 0) * 4, given, 1.0, "SGD", learning_rate_decay_fn=halving, increment_global_step=count > 0
    )
    state = state_after(train_op, 2)
    assert [state["global_step"], state["w"]] == [count, -3 if count else -4]


@requirement("OPTIMIZE-008", SAFETY, sources.OURS)
@pytest.mark.parametrize(("form", "rate"), [("instance", 0.5), ("instance", None), ("function", None), ("name", 0.5)])
def test_decay_that_cannot_apply_warns(api, step, form, rate):
    """A decay function that cannot reach the optimizer draws a warning, and the op still trains."""
    optimizer = {"instance": sgd(0.5), "function": lambda: sgd(0.5), "name": "SGD"}[form]
    with caught_warnings() as messages:
        train_op = api.optimize_loss(4 * variable("w", 0), step, rate, optimizer, learning_rate_decay_fn=halving)
    assert any("decay" in message for message in messages) == (form != "name"), messages
    assert state_after(train_op)["w"] == (-1 if form == "name" else -2)


@requirement("OPTIMIZE-009", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize(("name", "scope"), [(None, "OptimizeLoss"), ("fit", "fit")])
def test_variable_names(api, step, name, scope):
    """The variables have the names that old checkpoints hold, under `name`, and none of them is trainable."""
    state = state_after(api.optimize_loss(3 * variable("w", 0), step, 0.25, "Adam", name=name))
    own = ["learning_rate", "beta1_power", "beta2_power", "w/Adam", "w/Adam_1"]
    assert set(state) == {"w", "global_step", *(f"{scope}/{part}" for part in own)}
    assert state[f"{scope}/learning_rate"] == 0.25 and len(tf.trainable_variables()) == 1


NORMS = {"global_norm/gradient_norm": 10, "global_norm/clipped_gradient_norm": 5}
SUMMARIES = {
    "default": (None, {"loss": 7, "learning_rate_1": 0.25, **NORMS}),
    "none": ([], {}),
    "loss": (["loss"], {"loss": 7}),
    "learning_rate": (["learning_rate"], {"learning_rate_1": 0.25}),
    "gradients": (["gradients"], {"gradients/w_0": 7}),
    "gradient_norm": (["gradient_norm"], {"gradient_norm/w_0": 5, **NORMS}),
    "global_gradient_norm": (["global_gradient_norm"], NORMS),
}


@requirement("OPTIMIZE-010", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", SUMMARIES)
def test_summaries(api, evaluate, step, case):
    """`summaries` chooses what is reported: the learning rate, the loss, and norms before and after clipping."""
    chosen, expected = SUMMARIES[case]
    w = variable("w", [1, 1])
    variable("unused", 0)
    options = {"gradient_multipliers": {w: 2.0}, "clip_gradients": 5.0, "learning_rate_decay_fn": halving}
    api.optimize_loss(tf.reduce_sum(w * [3, 4]), step, 0.5, "SGD", summaries=chosen, **options)
    merged = tf.summary.merge_all()
    found = {} if merged is None else summary_values(evaluate(merged))
    assert_close(found, {f"OptimizeLoss/{tag}": value for tag, value in expected.items()}, "the summaries")


@requirement("OPTIMIZE-011", CORE, sources.TF_CONTRIB)
def test_no_summary_of_what_is_off(api, evaluate, step):
    """Without decay or clipping there is no summary of the learning rate or of a clipped norm."""
    api.optimize_loss(3 * variable("w", 2), step, 0.5, "SGD")
    found = summary_values(evaluate(tf.summary.merge_all()))
    assert_close(found, {"OptimizeLoss/loss": 6, "OptimizeLoss/global_norm/gradient_norm": 3}, "the summaries")


@requirement("OPTIMIZE-012", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("gradient", ["dense", "sparse"])
def test_gradient_noise(api, step, gradient):
    """Gradient noise is a truncated normal times `gradient_noise_scale`, sampled anew at each step."""
    w = variable("w", np.zeros((4000, 1)))
    variable("unused", 0)
    loss = 10 * tf.reduce_sum(tf.gather(w, np.arange(4000)) if gradient == "sparse" else w)
    train_op = api.optimize_loss(loss, step, 1.0, "SGD", gradient_noise_scale=3.0)
    noise = -state_after(train_op, 2)["w"] - 20
    # Two samples, each within ±6 and with a deviation of 3 × 0.88. The bounds are over eight standard errors wide.
    assert np.abs(noise).max() <= 12.001 and abs(noise.mean()) < 0.5
    assert 3.35 < noise.std() < 4.1


@requirement("OPTIMIZE-013", CORE, sources.TF_CONTRIB)
def test_order_of_stages(api, step):
    """The order is noise, then multipliers, then clipping."""
    w, muted = variable("w", np.zeros(100)), variable("muted", np.zeros(100))
    options = {"gradient_noise_scale": 5.0, "gradient_multipliers": {w: 7.0, muted: 0.0}, "clip_gradients": 2.0}
    state = state_after(api.optimize_loss(tf.reduce_sum(w + muted), step, 1.0, "SGD", **options))
    assert not state["muted"].any(), "Noise was added after the multiplier."
    assert_close(np.linalg.norm(state["w"]), 2, "the norm of the update")


@requirement("OPTIMIZE-014", CORE, sources.TF_CONTRIB)
def test_clipping_function(api, step):
    """A function as `clip_gradients` gets the multiplied gradients, and its result is applied."""
    w = variable("w", 0)
    options = {"gradient_multipliers": {w: 3.0}, "clip_gradients": lambda pairs: [(g + 1, v) for g, v in pairs]}
    assert state_after(api.optimize_loss(2 * w, step, 1.0, "SGD", **options))["w"] == -7


@requirement("OPTIMIZE-015", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("clip", ["loose", "function"])
def test_the_clipped_norm_is_the_one_applied(api, evaluate, step, clip):
    """The summary of the clipped norm is that of the gradients applied, under a loose limit or a function too."""
    limit, clipped = (20.0, 6) if clip == "loose" else (lambda pairs: [(g / 3, v) for g, v in pairs], 2)
    api.optimize_loss(6 * variable("w", 0), step, 0.5, "SGD", clip_gradients=limit, summaries=["global_gradient_norm"])
    assert_close(list(summary_values(evaluate(tf.summary.merge_all())).values()), [6, clipped], "the norms")
