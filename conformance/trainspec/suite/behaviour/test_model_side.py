"""What the model asks of its trainer: frozen parts, regularization, constraints, averages and shared weights."""

import numpy as np
import pytest

from trainspec.harness.invariants.behaviour import ORACLE
from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_run, assert_same_updates
from trainspec.suite.behaviour.jobs import assert_resumes, job
from trainspec_fixtures import tables

APART_FROM_NORM = ("hidden/kernel", "hidden/bias", "output/kernel", "output/bias")


def assert_still(checker, scenario):
    checker.needs_the_oracle()
    checker.conforms(scenario, to=f"{ORACLE} MODEL-001")


def frozen_norm(case):
    return job(f"batch_norm-{case}", frozen_statistics=True, train_only=APART_FROM_NORM)


@requirement("MODEL-001", CORE, sources.LAYERS)
@pytest.mark.parametrize("case", ["weight_decay", "accumulate", "average", "layer"])
def test_frozen_variables_stay(checker, case):
    """Frozen variables stay to the bit, under weight decay, accumulation and averaging too."""
    checker.optional("no_decay")
    scenario = job("plain", train_only=("output/kernel", "output/bias")) if case == "layer" else job(f"{case}-subset")
    assert_still(checker, scenario)


@requirement("MODEL-002", CORE, sources.LAYERS)
def test_frozen_statistics(checker):
    """A batch norm layer that the user has frozen runs on its moving statistics, and leaves them as they are."""
    assert_still(checker, frozen_norm("plain"))


@requirement("MODEL-003", CORE, sources.LOOPS)
@pytest.mark.parametrize("way", ["validate_by_epoch", "validate_by_update"])
def test_frozen_statistics_outlast_validation(checker, way):
    """Going back to training after a validation does not thaw a frozen layer."""
    checker.conforms(frozen_norm(way), to="MODEL-001")


@requirement("MODEL-004", CORE, sources.LAYERS)
@pytest.mark.parametrize("case", ["sgd", "adam", "clip_global"])
def test_weight_penalty(checker, case):
    """A regularization loss on the weights counts once, and its gradient is clipped and reaches the moments."""
    checker.fits_oracle(job(f"{case}-penalty"))


@requirement("MODEL-005", CORE, sources.report("keras-team/keras#22021"))
@pytest.mark.parametrize("case", ["plain", "partial"])
def test_activity_penalty(checker, case):
    """A regularization loss on a layer's output is a mean over the batch's own examples, as the loss is."""
    checker.fits_oracle(job(f"{case}-activity"))


@requirement("MODEL-006", CORE, sources.LAYERS)
@pytest.mark.parametrize("case", ["plain", "activity", "penalty"])
def test_repeating_the_rows_changes_nothing(checker, case):
    """A batch that holds each example twice gives the same update, regularization losses included."""
    scenario = job(case, batch_size=24)
    twice = scenario.problem.copy()
    twice.batches[0].update({key: np.concatenate([column] * 2) for key, column in twice.batches[0].items()})
    twice.held_out.clear()
    assert_same_updates(checker.fit(scenario), checker.fit(job(case, problem=twice, batch_size=48)))


@requirement("MODEL-007", CORE, sources.LAYERS)
@pytest.mark.parametrize("case", ["sgd", "adam"])
@pytest.mark.parametrize("name", ["hidden/kernel", "output/bias"])
def test_constraint(checker, name, case):
    """A constraint is applied to its variable after every update, and to no other."""
    checker.fits_oracle(job(case, non_negative=(name,)))


@requirement("MODEL-008", SAFETY, sources.OURS)
@pytest.mark.parametrize("epochs", [1, 2])
def test_average(checker, epochs):
    """A moving average of the weights takes in each update's result, from the start that the dialect says."""
    checker.conforms(job("average", epochs=epochs), to="MODEL-008")


@requirement("MODEL-009", CORE, sources.OPTIMIZERS)
@pytest.mark.parametrize("case", ["plain", "validate_by_epoch"])
def test_averaging_leaves_training_alone(checker, case):
    """Training goes on from its own weights, not from their average, after an epoch or a validation too."""
    assert_same_run(checker.fit(job(f"momentum-{case}")), checker.fit(job(f"momentum-{case}-average")))


@requirement("MODEL-010", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["adam", "clip_global", "weight_decay"])
def test_tied_weights(checker, case):
    """A variable that two layers share is updated, clipped and decayed once, by the sum of their gradients."""
    checker.optional("no_decay")
    checker.fits_oracle(job(f"tied-{case}"))


@requirement("MODEL-011", SAFETY, sources.OURS)
def test_tied_weights_stay_tied(checker):
    """Shared variables are still shared after a resume."""
    assert_resumes(checker, job("tied-adam-save_by_epoch"), 6)


@requirement("MODEL-012", CORE, sources.report("keras-team/keras#20815"))
@pytest.mark.parametrize("mask", ["cells", "strips"])
def test_masked_batch_norm(checker, mask):
    """Batch norm's statistics are those of exactly the entries that its mask keeps, if that broadcasts too."""
    checker.fits_oracle(job("plain", problem=tables.grids(strips=mask == "strips")))


@requirement("MODEL-013", SAFETY, sources.OURS)
def test_average_of_constrained_weights(checker):
    """A moving average takes in the weights as their constraint has left them."""
    checker.conforms(job("average", non_negative=("hidden/kernel",)), to="MODEL-008")
