"""N steps, a restart and M steps equal N + M steps."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trainspec.spec import sources
from trainspec.spec.features import OPTIMIZERS
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.scenario import Optimizer, restarted
from trainspec.suite.behaviour.scenarios import STEPS, scenario_of
from trainspec.suite.drawing import briefly


def interrupted(scenario, *splits):
    """The segments of a run that stops at `splits`. Each restart is built with other initial values."""
    return [(scenario, splits[0]), *((restarted(scenario), step) for step in [*splits[1:], STEPS])]


@requirement("RESUME-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_state_resumes(checker, optimizer):
    """Wherever a run is split, it resumes with its weights, optimizer state, moving statistics and schedule."""
    checker.optional("batch_norm", "schedule")
    # Between them, the optimizers are split after every step.
    splits = sorted({1, *range(1 + OPTIMIZERS.index(optimizer), STEPS, len(OPTIMIZERS))})
    checker.follows_oracle(*interrupted(scenario_of(f"{optimizer}-batch_norm-decay"), *splits))


@requirement("RESUME-002", CORE, sources.TF_CONTRIB, quick=None)
@briefly(2)
@given(splits=st.sets(st.integers(1, STEPS - 1), min_size=2, max_size=3))
@example(splits={5, 6})
def test_several_restarts(checker, splits):
    """A run that is restarted several times, even after a single step, resumes from the latest stop."""
    checker.follows_oracle(*interrupted(scenario_of("momentum-mlp"), *sorted(splits)))


@requirement("RESUME-003", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("case", ["adam-mlp", "momentum-batch_norm-decay", "adagrad-repeated_rows"])
def test_resume_in_a_new_process(checker, case):
    """A run resumes in a new process, from its files alone."""
    checker.follows_oracle(*interrupted(scenario_of(case), 7), new_process=True)


@requirement("RESUME-004", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("case", ["adam-mlp", "adam-mlp-float64", "rmsprop-batch_norm-decay-ref"])
def test_resume_is_exact(checker, case):
    """A resumed run is bit-identical to the same target's uninterrupted run."""
    checker.conforms(scenario_of(case), STEPS, cuts=[5], to="RESUME-004")


@requirement("RESUME-005", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["sgd-mlp", "adam-mlp-optimize_loss", "sgd-mlp-decay-optimize_loss"])
def test_resume_with_a_new_rate(checker, case):
    """A run that is resumed with a new learning rate uses the new one, unless its dialect restores the saved one."""
    scenario = scenario_of(case)
    slower = scenario.but(optimizer=Optimizer(scenario.optimizer.name, scenario.optimizer.rate / 4))
    checker.follows_oracle((scenario, 3), (slower, 6))
