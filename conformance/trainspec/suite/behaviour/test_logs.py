"""What a trainer tells its logger."""

import numpy as np
import pytest

from trainspec.oracle.epochs import expected_cycles
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.events import Logged
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.settings import UPDATE
from trainspec.suite.behaviour.jobs import ROUNDING, assert_same_run, job


def expected_loss(cycles, log_every, dialect):
    """For a log after the last of these updates."""
    if dialect == "last_batch":
        return cycles[-1].losses[-1]
    if dialect == "last_update":
        return cycles[-1].step.loss
    if dialect == "since_last_log":
        return np.mean([cycle.step.loss for cycle in cycles[-log_every:]])
    epoch = [cycle for cycle in cycles if cycle.epoch == cycles[-1].epoch]
    sizes = [len(shares[0].rows) for cycle in epoch for shares in cycle.parts]
    return np.average([loss for cycle in epoch for loss in cycle.losses], weights=sizes)


def logs_and_cycles(checker, scenario):
    checker.needs_the_oracle()
    trace = checker.fit(scenario)
    cycles = expected_cycles(trace, checker.dialect)
    due = range(scenario.log_every, len(cycles) + 1, scenario.log_every)
    return trace, dict(zip(trace.counts_at(Logged, UPDATE), trace.of(Logged))), cycles, due


def assert_logs_the_loss(checker, case, log_every=1):
    _, logs, cycles, due = logs_and_cycles(checker, job(case, log_every=log_every))
    logged = {step: entry.loss for step, entry in logs.items()}

    def check(dialect):
        wanted = {step: expected_loss(cycles[:step], log_every, dialect) for step in due}
        assert_close(logged, wanted, "the logged loss of each step", ROUNDING)

    checker.by_dialect("logged_loss", check)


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
    _, logs, cycles, due = logs_and_cycles(checker, job(case, log_every=1))
    wanted = {step: cycles[step - 1].rate for step in due}
    assert_close({step: entry.rate for step, entry in logs.items()}, wanted, "the logged learning rate of each step")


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
    trace = checker.fit(job(case, log_every=2))
    found = list(zip(trace.counts_at(Logged, UPDATE), (entry.step for entry in trace.of(Logged))))
    assert found == [(n, n) for n in range(2, len(trace.steps) + 1, 2)], f"Updates so far, and the log's step: {found}."


@requirement("LOG-007", SAFETY, sources.OURS)
def test_loss_over_an_interval(checker):
    """A loss that is logged every few updates covers what the dialect says, across an epoch's end too."""
    assert_logs_the_loss(checker, "plain", log_every=4)
