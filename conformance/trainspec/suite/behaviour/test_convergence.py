"""The classic thresholds, and the same runs step by step."""

from math import inf

import pytest

from trainspec.oracle.network import accuracy
from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import Optimizer, Scenario, Schedule, restarted
from trainspec_fixtures import problems
from trainspec_fixtures.digits import load_digits

PLAIN = Scenario(problems.one_unit(), Optimizer("sgd", 1.0))
RESTARTED = restarted(PLAIN)
SLOW = PLAIN.but(optimizer=Optimizer("sgd", 0.001))

CLASSIC = {
    "plain": [(PLAIN, 300)],
    "batch_norm": [(PLAIN.but(problem=problems.normalized_unit()), 300)],
    "resumed": [(PLAIN, 300), (RESTARTED, 301), (RESTARTED, 306)],
    "slow": [(SLOW.but(multipliers=dict.fromkeys(PLAIN.trained, 1.0)), 10)],
    "multiplied": [(SLOW.but(multipliers=dict.fromkeys(PLAIN.trained, 1000.0)), 10)],
    "staged": [
        (PLAIN.but(train_only=("unit/kernel",)), 200),
        (RESTARTED.but(train_only=("unit/bias",)), 500),
        (RESTARTED, 900),
    ],
}
DIGITS = Scenario(
    problems.digits(),
    Optimizer("adam", 2.0**-6),
    schedule=Schedule(decay_steps=100, decay_rate=0.5),
    clip_global_norm=1.0,
)


def assert_loss(step, above=-inf, below=inf):
    wrong = f"above {above}" if step.loss <= above else f"below {below}"
    assert above < step.loss < below, f"The loss at step {step.number} is {step.loss:.4g}, and should be {wrong}."


@requirement("CONVERGE-001", CORE, sources.TF_CONTRIB)
def test_one_unit_converges(checker):
    """300 steps on the 16×4 problem give a loss below 0.015, and weights that classify every example rightly."""
    last = checker.run(*CLASSIC["plain"])[-1]
    assert_loss(last, below=0.015)
    right = accuracy(PLAIN.problem, last.variables, PLAIN.problem.batch(1))
    assert right == 1, f"The last weights classify {right:.0%} of the examples rightly, and should all."


@requirement("CONVERGE-002", CORE, sources.TF_CONTRIB)
def test_batch_norm_converges(checker):
    """With batch norm before the unit, 300 steps give a loss below 0.1."""
    assert_loss(checker.run(*CLASSIC["batch_norm"])[-1], below=0.1)


@requirement("CONVERGE-003", CORE, sources.TF_CONTRIB)
def test_loss_stays_low_across_restarts(checker):
    """After 300 steps, then 1, then 5, each built with other initial weights, the loss is below 0.015 each time."""
    trace = checker.run(*CLASSIC["resumed"])
    for number in (300, 301, 306):
        assert_loss(trace[number - 1], below=0.015)


@requirement("CONVERGE-004", CORE, sources.TF_CONTRIB)
def test_multiplier_makes_up_for_a_small_rate(checker):
    """At learning rate 0.001, 10 steps leave the loss above 0.5 with multiplier 1, and take it below with 1000."""
    assert_loss(checker.run(*CLASSIC["slow"])[-1], above=0.5)
    assert_loss(checker.run(*CLASSIC["multiplied"])[-1], below=0.5)


@requirement("CONVERGE-005", CORE, sources.TF_CONTRIB, quick=None)
def test_training_in_stages(checker):
    """Training the weights, then the bias, leaves the loss between 0.015 and 0.05; then both take it below."""
    trace = checker.run(*CLASSIC["staged"])
    assert_loss(trace[199], above=0.015, below=0.05)
    assert_loss(trace[499], above=0.015, below=0.05)
    assert_loss(trace[899], below=0.015)


@requirement("CONVERGE-006", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("run", CLASSIC)
def test_classic_runs_follow_the_oracle(checker, run):
    """Each classic run has the oracle's loss and variables at every step."""
    checker.follows_oracle(*CLASSIC[run])


@requirement("CONVERGE-007", SAFETY, sources.OURS, quick=None)
def test_digits_reach_95_percent(checker):
    """With decay, clipping and batch norm, 400 steps on the handwritten digits get 95% of held-out images right."""
    _, held_out = load_digits()
    right = accuracy(DIGITS.problem, checker.run((DIGITS, 400))[-1].variables, held_out)
    assert right >= 0.95, f"It gets {right:.1%} of the held-out images right, and should get 95%."


@requirement("CONVERGE-008", CORE, sources.TF_CONTRIB, quick=None)
def test_digits_follow_the_oracle(checker):
    """The first epoch on the handwritten digits has the oracle's loss and variables at every step."""
    checker.follows_oracle((DIGITS, 22))
