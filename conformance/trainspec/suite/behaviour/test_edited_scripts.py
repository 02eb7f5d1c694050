"""A script is edited between a checkpoint and its resume. The trainer gets that right, or raises an error."""

import dataclasses

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.spec.scenario import Optimizer, Scenario, restarted
from trainspec.suite.behaviour.jobs import may_be_a_refusal
from trainspec_fixtures import problems


def assert_right_or_refused(checker, saved, edited):
    checker.needs("resume", *edited.features)
    try:
        # One update only: after more, an error could come from a loss that the wrong state has ruined.
        checker.follows_oracle((saved, 3), (restarted(edited), 4))
    except Exception as error:
        if not may_be_a_refusal(error):
            raise
        # It is a refusal only if each script resumes from its own checkpoint.
        checker.run((saved, 3), (saved, 4))
        checker.run((edited, 3), (restarted(edited), 4))


def assert_survives_reordering(checker, optimizer, *names):
    saved = Scenario(problems.square_mlp(*names), Optimizer(optimizer))
    assert_right_or_refused(checker, saved, saved.but(problem=dataclasses.replace(saved.problem, reordered=True)))


@requirement("RESUME-031", SAFETY, sources.OURS)
@pytest.mark.parametrize(("saved", "edited"), [("rmsprop", "momentum"), ("adagrad", "rmsprop")])
def test_another_optimizers_state_is_not_loaded(checker, saved, edited):
    """Another optimizer's state is refused or left out, and never read as this optimizer's, even if its shapes fit.

    Each of these keeps one array per variable. The saved ones are positive, so no NaN gives the mistake away.
    """
    checker.needs("resume_other_optimizer")
    assert_right_or_refused(checker, *(Scenario(problems.mlp(), Optimizer(name, 0.03125)) for name in (saved, edited)))


@requirement("RESUME-032", SAFETY, sources.OURS)
@pytest.mark.parametrize("names", [("candidate", "gate"), ("query", "value")], ids="-".join)
def test_weights_load_by_name(checker, names):
    """When layers of one shape are declared in another order, each gets its own weights, or the resume is refused.

    The names matter to a trainer that walks a model's attributes alphabetically, among them a list of `layers`.
    """
    assert_survives_reordering(checker, "sgd", *names)


@requirement("RESUME-033", SAFETY, sources.OURS)
def test_optimizer_state_loads_by_name(checker):
    """When layers are declared in another order, each gets its own optimizer state, or the resume is refused."""
    checker.needs("reordered_state")
    assert_survives_reordering(checker, "momentum", "candidate", "gate")
