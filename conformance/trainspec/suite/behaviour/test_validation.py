"""Validation looks, and changes nothing."""

import pytest

from trainspec.spec import sources
from trainspec.spec.events import Validated
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_run
from trainspec.spec.settings import BATCH, EPOCH, UPDATE, Every, Validation
from trainspec.suite.behaviour.jobs import job

each_way = pytest.mark.parametrize("way", ["validate_by_epoch", "validate_by_update"])


def assert_changes_nothing(checker, case, way, **changes):
    validated = checker.fit(job(f"{case}-{way}", **changes))
    assert validated.of(Validated), "There was no validation."
    assert_same_run(checker.fit(job(case, **changes)), validated)


def assert_losses_are_the_oracles(checker, scenario, to=""):
    checker.needs_the_oracle()
    checker.conforms(scenario, to=f"VALID-011 {to}")


@requirement("VALID-001", CORE, sources.LOOPS)
@each_way
def test_weights_and_slots_stay(checker, way):
    """Validation moves no weight, and neither the optimizer's state nor the schedule."""
    checker.optional("linear", "curve")
    assert_changes_nothing(checker, "adam-curve", way)


@requirement("VALID-002", CORE, sources.BATCH_NORM)
@each_way
def test_statistics_stay(checker, way):
    """Held-out examples never reach batch norm's moving statistics."""
    assert_changes_nothing(checker, "batch_norm", way)


@requirement("VALID-003", CORE, sources.report("Lightning-AI/pytorch-lightning#18710"))
@pytest.mark.parametrize("way", ["validate_by_batch", "validate_by_epoch"])
def test_pending_gradients_stay(checker, way):
    """A validation inside an accumulation cycle, even at an epoch's end, leaves the gathered gradients alone."""
    assert_changes_nothing(checker, "plain", way, accumulate=2 if way == "validate_by_batch" else 4)


@requirement("VALID-004", SAFETY, sources.OURS)
@each_way
def test_draws_stay(checker, way):
    """Validation leaves the RNG state of training's dropout alone, apart from the one seed that a dialect may allow."""
    scenario = job(f"dropout-{way}")
    in_one_batch = scenario.but(validation=scenario.validation._replace(batch_size=8))

    def check(dialect):
        if dialect == "none":
            assert_changes_nothing(checker, "dropout", way)
        else:
            assert_same_run(checker.fit(in_one_batch), checker.fit(scenario))

    checker.by_dialect("validation_draws", check)


@requirement("VALID-005", SAFETY, sources.OURS)
@each_way
def test_order_stays(checker, way):
    """Validation changes neither the shuffle of later epochs nor the place in this one."""
    assert_changes_nothing(checker, "shuffle", way, epochs=3)


@requirement("VALID-006", CORE, sources.LOOPS)
@pytest.mark.parametrize("layer", ["batch_norm", "dropout"])
def test_inference_mode(checker, layer):
    """Validation runs in inference mode: without dropout, and on batch norm's moving statistics."""
    assert_losses_are_the_oracles(checker, job(layer, validation=Validation(batch_size=7)), to="VALID-006")


@requirement("VALID-007", CORE, sources.LOOPS)
@each_way
def test_training_mode_comes_back(checker, way):
    """After a validation, training goes on in training mode."""
    checker.conforms(job(f"dropout-{way}", batch_size=8), to="DATA-013")


@requirement("VALID-008", CORE, sources.LOOPS)
@pytest.mark.parametrize("size", [3, 5])
def test_partial_batch_is_weighted(checker, size):
    """The held-out loss is the mean over all the examples, however unevenly the batches divide them."""
    assert_losses_are_the_oracles(checker, job("plain", epochs=1, validation=Validation(batch_size=size)))


@requirement("VALID-009", CORE, sources.LOOPS)
@pytest.mark.parametrize("case", ["plain", "shuffle"])
def test_each_held_out_row_once(checker, case):
    """Each round runs every held-out example exactly once."""
    checker.conforms(job(f"{case}-validate_by_epoch", epochs=3), to="VALID-009 VALID-010")


@requirement("VALID-010", CORE, sources.LOOPS)
@pytest.mark.parametrize("every", [Every(2, EPOCH), Every(4, UPDATE), Every(4, BATCH)], ids=[EPOCH, UPDATE, BATCH])
def test_rounds_come_when_due(checker, every):
    """Validation comes at every multiple of its interval, which is counted in its own unit and across epochs."""
    checker.optional("accumulate")
    checker.conforms(job("accumulate", epochs=4, validation=Validation(every)), to="VALID-010")


@requirement("VALID-011", CORE, sources.LOOPS)
@each_way
def test_each_round_starts_afresh(checker, way):
    """A round's loss is that of the weights at that moment, with nothing left from training or an earlier round."""
    scenario = job(way, epochs=3)
    assert_losses_are_the_oracles(checker, scenario.but(validation=scenario.validation._replace(batch_size=7)))


@requirement("VALID-012", SAFETY, sources.OURS)
@each_way
def test_the_average_is_validated(checker, way):
    """With a moving average, validation uses the average that the run hands on, unless the dialect says otherwise."""
    checker.needs("validate_with_average")
    scenario = job(f"average-{way}")
    scenario = scenario.but(validation=scenario.validation._replace(batch_size=7))
    assert_losses_are_the_oracles(checker, scenario, to="MODEL-008")


@requirement("VALID-013", SAFETY, sources.OURS)
def test_held_out_batches_have_their_own_size(checker):
    """Validation runs in batches of the size that is asked for it, and not of training's."""
    checker.conforms(job("plain", epochs=1, validation=Validation(batch_size=3)), to="VALID-013")
