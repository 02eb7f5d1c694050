"""When validation runs, on what, and the loss that it reports."""

from __future__ import annotations

import numpy as np

from trainspec.harness.invariants.registry import require
from trainspec.harness.invariants.run import Run, invariant
from trainspec.harness.invariants.updates import possible_averages
from trainspec.oracle.epochs import held_out_loss
from trainspec.spec.comparison import assert_close
from trainspec.spec.diagnosis import miscounted
from trainspec.spec.settings import Validation
from trainspec.spec.tolerances import ROUNDING
from trainspec_fixtures.problems import Arrays


def validation_of(run: Run) -> Validation:
    require(run.data and run.scenario.validation, "validation")
    return run.scenario.validation or Validation()


def _held_out_ids(run: Run) -> list[list[list[list[int]]]]:
    """By round, replica and batch."""
    require(validation_of(run) and run.trace.rounds, "a round of validation")
    by_round = zip(*(replica.rounds for replica in run.trace.replicas if replica.rounds))
    return [[[list(batch.rows) for batch in each.batches] for each in rounds] for rounds in by_round]


@invariant("VALID-010")
def rounds_come_when_due(run: Run) -> None:
    due, found = run.due(validation_of(run).every), [each.place for each in run.trace.rounds]
    require(run.keeps_its_place, "resumes that keep their place")
    assert run.is_on_time(found, due), f"Validation should follow the micro-batches {due}, and followed {found}."


@invariant("VALID-006")
def validation_is_in_inference_mode(run: Run) -> None:
    require(_held_out_ids(run), "a round of validation")
    batches = [batch for replica in run.trace.replicas for each in replica.rounds for batch in each.batches]
    assert not any(batch.training for batch in batches), "Validation ran in training mode."


@invariant("VALID-009")
def each_held_out_example_once(run: Run) -> None:
    # Replicas may share the examples out, or leave them all to the first.
    require(run.scenario.replicas == 1 and _held_out_ids(run), "one replica")
    wanted = run.scenario.problem.held_out["row"].tolist()
    faults = [miscounted(each.examples, wanted, "validated") for each in run.trace.rounds]
    assert not any(faults), f"In the {len(faults)} rounds: {faults}."


@invariant("VALID-013", after="VALID-009")
def held_out_batches_have_their_size(run: Run) -> None:
    size = validation_of(run).batch_size
    require(
        run.scenario.replicas == 1 and run.follows_the_scenario("VALID-013"),
        "one replica, with the scenario's settings",
    )
    count = len(run.scenario.problem.held_out["row"])
    for (batches,) in _held_out_ids(run):
        sizes = list(map(len, batches))
        assert sizes == [min(size, count - at) for at in range(0, count, size)], (
            f"With a validation batch size of {size}, the {count} held-out examples came in batches of {sizes}."
        )


def validated_variables(run: Run, place: int) -> list[Arrays]:
    """Those that a validation at this place may evaluate, as far as they are known."""
    variables = dict(run.variables_at(place))
    if run.scenario.average:
        require("validate_with_average" in run.features, "the feature validate_with_average")
    if not run.scenario.average or run.dialect["validated_weights"] == "trained":
        return [variables]
    # A trainer may average the moving statistics too.
    return [
        {**variables, **{name: averages[name] for name in names}}
        for averages in possible_averages(run, place)
        for names in (run.scenario.trained, variables)
    ]


@invariant("VALID-011", after="VALID-006 VALID-009 MODEL-008 REPLICA-002", dialects="validated_weights")
def held_out_loss_is_that_of_the_weights(run: Run) -> None:
    scenario, held_out = run.scenario, run.scenario.problem.held_out
    require(not run.has_own_model and scenario.dtype in ("float32", "float64"), "a model that the oracle knows")
    require(not (scenario.weight_penalty and scenario.train_only), "no regularization loss on a frozen variable")
    require("mask" not in held_out, "a loss that is a mean over examples")
    for by_replica in _held_out_ids(run):
        ids = [id for batches in by_replica for batch in batches for id in batch]
        require(not run.is_padded or len(ids) == len(set(ids)), "held-out examples that need no padding")
    states = [(each.loss, validated_variables(run, each.place)) for each in run.trace.rounds]
    known = [(loss, choices) for loss, choices in states if len(choices[0]) == len(scenario.problem.initial)]
    require(known, "moving statistics that are known")
    found, by_choice = [loss for loss, _ in known], list(zip(*(choices for _, choices in known)))
    # The validation loss may or may not include the regularization losses.
    plain = scenario.but(weight_penalty=0.0, activity_penalty=0.0)
    candidates = [[held_out_loss(one, each) for each in rounds] for one in (plain, scenario) for rounds in by_choice]
    wanted = min(candidates, key=lambda losses: np.abs(np.subtract(losses, found)).sum())
    assert_close(found, wanted, "the held-out loss of each round", ROUNDING)
