"""`compare` tells a change from rounding, in narrow float types and chaotic models too, and replays hidden draws."""

import functools
import re

import pytest
import tensorflow.compat.v1 as tf
from compared_models import chaotic, mobile_net, on_the_kink, recurrent, regression
from functions import compared, record

from trainspec.watch.comparing.replay import Incomparable


@pytest.fixture
def verdict(tmp_path):
    """Records a model, and compares it with `changes` made: "equal", the first step that differs, or the refusal."""

    def of(model, steps=6, then=None, **changes):
        build = functools.partial(model, **(then or {}))
        record(build, tmp_path / "run.npz", steps)
        try:
            result = compared(functools.partial(build, **changes), tmp_path / "run.npz")
        except Incomparable as error:
            return str(error)
        return "equal" if result.equal else result.difference.step

    return of


HARD_TO_SEE = {
    "float16": {"dtype": tf.float16},
    "float16 arithmetic": {"arithmetic": tf.float16},
    "small rate": {"rate": 1e-5},
    "large weights": {"offset": 100.0},
}


@pytest.mark.parametrize("name", HARD_TO_SEE)
@pytest.mark.parametrize("change", ["rate", "hidden_rate"])
def test_a_doubled_update_is_never_equal(verdict, name, change):
    then = {"rate": 1e-3, "hidden_rate": 1.0, **HARD_TO_SEE[name]}
    found = verdict(regression, 20, then, **{change: 2 * then[change]})
    assert isinstance(found, int) or "cannot be compared" in found


@pytest.mark.parametrize("name", HARD_TO_SEE)
def test_the_same_model_is_equal_however_coarse(verdict, name):
    assert verdict(regression, 20, HARD_TO_SEE[name]) == "equal"


def test_a_model_that_does_not_move_is_not_called_equal(verdict):
    assert "No weight moves" in verdict(regression, then={"rate": 1e-12}, rate=2e-12)


def test_rounding_that_training_magnifies_is_no_difference(verdict):
    assert verdict(chaotic, 40, regrouped=True) == "equal"


def test_a_change_is_found_after_rounding_has_taken_over(verdict):
    assert verdict(chaotic, 40, {"from_step": 35}, regrouped=True, rate=0.98) == 36


def test_a_flipped_relu_is_no_difference(verdict):
    assert verdict(on_the_kink, regrouped=True) == "equal"


def test_a_flipped_relu_hides_no_change(verdict):
    assert verdict(on_the_kink, regrouped=True, rate=0.06) == 1


@pytest.mark.parametrize(("changes", "step"), [({"decay": 0.9}, 1), ({"dropped": 1}, 1), ({"momentum": 0.8}, 2)])
def test_changes_to_a_mobile_net_are_found_at_their_step(verdict, changes, step):
    assert verdict(mobile_net, 3, {"seed": 1}, **changes) == step


@pytest.mark.parametrize("version", [1, 2], ids="control_flow_v{}".format)
@pytest.mark.parametrize("place", ["loop", "conditional", "function", "conditional in a loop", "loop in a function"])
def test_dropout_in_control_flow_is_replayed(verdict, place, version):
    assert verdict(recurrent, 3, {"place": place, "version": version}, seed=2) == "equal"


@pytest.mark.parametrize("change", [{"rate": 0.11}, {"dropout": 0.4}], ids=str)
def test_a_change_to_a_model_with_such_dropout_is_found(verdict, change):
    assert verdict(recurrent, 3, seed=2, **change) == 1


def test_hidden_draws_that_do_not_pair_off_are_the_reason(verdict):
    assert re.search("cannot be compared.*Of random ops in a conditional", verdict(recurrent, 3, place="conditional"))


def sampling(factors=(1.0, 0.5), highest=8, temperature=1.0):
    given = tf.get_variable("factors", initializer=list(factors), trainable=False)
    weights = tf.get_variable("weights", initializer=[0.5, -0.5])
    rows = tf.random_uniform([3], maxval=highest, dtype=tf.int32) + tf.cast(
        tf.multinomial([weights / temperature], 3), tf.int32
    )
    loss = tf.reduce_sum(given * tf.square(weights - tf.reduce_mean(tf.cast(rows, tf.float32))))
    return tf.train.GradientDescentOptimizer(0.1).minimize(loss)


def test_settings_that_a_variable_holds_are_not_replaced(verdict):
    assert (verdict(sampling), verdict(sampling, factors=(2.0, 0.5))) == ("equal", 1)


@pytest.mark.parametrize("change", [{"highest": 4}, {"temperature": 2.0}], ids=str)
def test_a_replayed_draw_hides_no_change_in_its_parameters(verdict, change):
    assert "A random op takes" in verdict(sampling, **change)
