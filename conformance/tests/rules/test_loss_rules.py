import pytest
from made import tensor, training, verdict

from trainspec.watch.events import LOG_PROBABILITIES, LOGITS, PROBABILITIES, VALUES, LossInput, Regularizer
from trainspec.watch.rules import losses


def said(check, expects=LOGITS, **fields):
    return verdict(check, [LossInput("", "loss", expects, **fields)])


def test_softmax_twice():
    assert "softmax of what a softmax" in said(losses.softmax_twice, activation="softmax")
    assert "softmax of what a softmax" in said(losses.softmax_twice, normalised=["classes"], high=0.9)
    assert "what a sigmoid has made" in said(losses.softmax_twice, activation="sigmoid")
    assert not said(losses.softmax_twice, PROBABILITIES, activation="softmax")
    assert not said(losses.softmax_twice, normalised=["classes"], low=-5.0, high=-0.1)


def test_softmax_over_the_wrong_axis():
    assert "over one unit" in said(losses.softmax_over_the_wrong_axis, classes=1)
    assert "over one unit" in said(losses.softmax_over_the_wrong_axis, PROBABILITIES, shape=(8, 1), low=1.0)
    assert "over the batch" in said(losses.softmax_over_the_wrong_axis, normalised=["examples"])
    assert not said(losses.softmax_over_the_wrong_axis, classes=3, normalised=["classes", "examples"])


@pytest.mark.parametrize(("expects", "low", "high"), [(PROBABILITIES, 0, 1), (LOG_PROBABILITIES, -9, 0)])
def test_logits_read_as_something_else(expects, low, high):
    assert f"takes {expects}, and gets values from -2 to 3" in said(losses.misread_logits, expects, low=-2, high=3)
    assert not said(losses.misread_logits, expects, low=low, high=high)


@pytest.mark.parametrize("size", [32, None])
def test_a_column_against_a_vector(size):
    assert said(losses.broadcast, VALUES, shape=(size, 1), target_shape=(size,)).endswith(f"to [{size}, {size}].")


@pytest.mark.parametrize(("shape", "target"), [((32, 1), (32, 1)), ((32, 1), (1,)), ((32, 1), (10,)), ((4, 4), (4,))])
def test_other_broadcasts_pass(shape, target):
    assert not said(losses.broadcast, VALUES, shape=shape, target_shape=target)


def test_a_regularization_loss_counts_once():
    check, made = losses.miscounted_regularizer, Regularizer("L2", "train.py:9", times=1)
    assert verdict(check, [made._replace(times=0)]) == "finding: L2 gives the loss no gradient."
    assert verdict(check, [made._replace(times=2)]) == "finding: L2 is in the loss 2 times."
    assert not verdict(check, [made._replace(times=0), made])


@pytest.mark.parametrize("maximizes", [False, True])
def test_updates_up_the_gradient(maximizes):
    events = training(20, weights=lambda step: {"w": tensor(step)}, maximizes=maximizes)
    assert ("up the gradient, in 19 of 19" in verdict(losses.climbing, events)) != maximizes


def test_a_loss_that_runs_away():
    assert "finding: the loss falls without" in verdict(losses.climbing, training(20, lambda step: -(1.3**step)))
    assert "finding: the loss climbs" in verdict(losses.climbing, training(20, lambda step: 2.0**step))
    assert not verdict(losses.climbing, training(20, lambda step: 0.8**step - 5))
    assert not verdict(losses.climbing, [*training(20, lambda step: 2.0**step), *training(20, optimizer="Rival")])
