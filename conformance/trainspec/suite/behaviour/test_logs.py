"""What a trainer tells its logger."""

import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_run
from trainspec.suite.behaviour.jobs import job


def assert_logs_the_loss(checker, case, log_every=1):
    checker.needs_the_oracle()
    checker.conforms(job(case, log_every=log_every), to="LOG-001 LOG-006")


@requirement("LOG-001", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["plain", "partial"])
def test_logged_loss(checker, case):
    """The logged loss is from before the update, and is the mean that the dialect says."""
    assert_logs_the_loss(checker, case)


@requirement("LOG-002", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["accumulate", "tokens-accumulate"])
def test_logged_loss_with_accumulation(checker, case):
    """With accumulation, the logged loss is neither multiplied nor divided by the accumulation steps."""
    assert_logs_the_loss(checker, case)


@requirement("LOG-003", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["loss_scale", "penalty"])
def test_logged_loss_is_the_objective(checker, case):
    """The logged loss includes a regularization loss, and no loss scale."""
    assert_logs_the_loss(checker, case)


@requirement("LOG-004", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["curve", "curve-accumulate"])
def test_logged_rate(checker, case):
    """The logged learning rate is the one that the update used, not the next one's."""
    checker.optional("linear")
    checker.needs("logged_rate")
    checker.needs_the_oracle()
    checker.conforms(job(case, log_every=1), to="LOG-004 LOG-006")


@requirement("LOG-005", CORE, sources.LOGGING)
def test_logging_changes_nothing(checker):
    """How often a run logs, or whether it does at all, changes none of its updates."""
    checker.optional("linear", "curve", "dropout", "accumulate")
    case = "adam-curve-dropout-accumulate"
    silent = checker.fit(job(case))
    for log_every in (1, 4):
        assert_same_run(silent, checker.fit(job(case, log_every=log_every)))


@requirement("LOG-006", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["plain", "accumulate"])
def test_logs_are_numbered_by_update(checker, case):
    """A log comes after every nth update, under that update's number."""
    checker.conforms(job(case, log_every=2), to="LOG-006")


@requirement("LOG-007", SAFETY, sources.OURS)
def test_loss_over_an_interval(checker):
    """A loss that is logged every few updates covers what the dialect says, across an epoch's end too."""
    assert_logs_the_loss(checker, "plain", log_every=4)
