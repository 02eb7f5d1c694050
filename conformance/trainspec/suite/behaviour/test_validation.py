"""Validation looks, and changes nothing."""

import numpy as np
import pytest

from trainspec.oracle.epochs import averages, held_out_loss
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.diagnosis import miscounted
from trainspec.spec.events import Batch, Validated
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.settings import BATCH, EPOCH, UPDATE, Every, Validation
from trainspec.suite.behaviour.jobs import ROUNDING, assert_same_run, job

each_way = pytest.mark.parametrize("way", ["validate_by_epoch", "validate_by_update"])


def assert_changes_nothing(checker, case, way, **changes):
    validated = checker.fit(job(f"{case}-{way}", **changes))
    assert validated.of(Validated), "There was no validation."
    assert_same_run(checker.fit(job(case, **changes)), validated)


def assert_losses_are_the_oracles(checker, scenario):
    checker.needs_the_oracle()
    trace = checker.fit(scenario)
    wanted = [held_out_loss(scenario, trace.steps[n - 1].variables) for n in trace.counts_at(Validated, UPDATE)]
    assert wanted, "There was no validation."
    assert_close([each.loss for each in trace.of(Validated)], wanted, "the held-out loss of each round", ROUNDING)
    return trace


def held_out_batches(trace):
    return [batch for batch in trace.of(Batch) if not trace.trains(batch)]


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
    trace = assert_losses_are_the_oracles(checker, job(layer, validation=Validation(batch_size=7)))
    assert not any(batch.training for batch in held_out_batches(trace)), "Validation ran in training mode."


@requirement("VALID-007", CORE, sources.LOOPS)
@each_way
def test_training_mode_comes_back(checker, way):
    """After a validation, training goes on in training mode."""
    trace = checker.fit(job(f"dropout-{way}"))
    still = [number for number, batch in enumerate(trace.batches, 1) if not batch.training or np.all(batch.kept)]
    assert not still, f"The micro-batches {still} ran in inference mode."


@requirement("VALID-008", CORE, sources.LOOPS)
@pytest.mark.parametrize("size", [3, 5])
def test_partial_batch_is_weighted(checker, size):
    """The held-out loss is the mean over all the examples, however unevenly the batches divide them."""
    assert_losses_are_the_oracles(checker, job("plain", epochs=1, validation=Validation(batch_size=size)))


@requirement("VALID-009", CORE, sources.LOOPS)
@pytest.mark.parametrize("case", ["plain", "shuffle"])
def test_each_held_out_row_once(checker, case):
    """Each round runs every held-out example exactly once."""
    trace = checker.fit(job(f"{case}-validate_by_epoch", epochs=3))
    rounds, examples = [], []
    # A framework may try a batch or two before training begins.
    for event in trace.events[trace.ends_of(BATCH)[0] :]:
        if isinstance(event, Validated):
            rounds, examples = [*rounds, examples], []
        elif isinstance(event, Batch) and not trace.trains(event):
            examples += event.rows
    faults = [miscounted(examples, range(24, 31), "validated") for examples in rounds]
    assert faults == [""] * 3, f"In the 3 rounds: {faults}."


@requirement("VALID-010", CORE, sources.LOOPS)
@pytest.mark.parametrize(
    ("every", "due"),
    [(Every(2, EPOCH), [12, 24]), (Every(4, UPDATE), [8, 16, 24]), (Every(4, BATCH), [4, 8, 12, 16, 20, 24])],
    ids=[EPOCH, UPDATE, BATCH],
)
def test_rounds_come_when_due(checker, every, due):
    """Validation comes at every multiple of its interval, which is counted in its own unit and across epochs."""
    checker.optional("accumulate")
    if every.unit == UPDATE and not checker.has("accumulate"):
        due = [4, 8, 12, 16, 20, 24]
    found = checker.fit(job("accumulate", epochs=4, validation=Validation(every))).counts_at(Validated, BATCH)
    assert found == due, f"Validation should follow the micro-batches {due}, and followed {found}."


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
    checker.needs_the_oracle()
    scenario = job(f"average-{way}")
    scenario = scenario.but(validation=scenario.validation._replace(batch_size=7))
    trace = checker.fit(scenario)
    assert trace.end.averages, "Ended reports no averages."
    found = [each.loss for each in trace.of(Validated)]

    def check(dialect):
        runs_so_far = [trace.steps[:count] for count in trace.counts_at(Validated, UPDATE)]
        if dialect == "average":
            weights = [averages(steps, scenario, checker.dialect["average_start"]) for steps in runs_so_far]
            assert_close(trace.end.averages, weights[-1], "the averages", ROUNDING)
        else:
            weights = [steps[-1].variables for steps in runs_so_far]
        wanted = [held_out_loss(scenario, each) for each in weights]
        assert_close(found, wanted, f"the held-out loss of the {dialect} weights in each round", ROUNDING)

    checker.by_dialect("validated_weights", check)


@requirement("VALID-013", SAFETY, sources.OURS)
def test_held_out_batches_have_their_own_size(checker):
    """Validation runs in batches of the size that is asked for it, and not of training's."""
    trace = checker.fit(job("plain", epochs=1, validation=Validation(batch_size=3)))
    # A framework may try a batch or two before training begins.
    sizes = [len(batch.rows) for batch in held_out_batches(trace)][-3:]
    assert sizes == [3, 3, 1], f"With a validation batch size of 3, the 7 held-out examples came in batches of {sizes}."
