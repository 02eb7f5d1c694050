"""Where a run ends, and with which weights."""

from __future__ import annotations

import math
from typing import Mapping

import numpy as np

from trainspec.harness.invariants.registry import require
from trainspec.harness.invariants.run import Run, invariant
from trainspec.harness.invariants.validation import validated_variables, validation_of
from trainspec.oracle import metrics
from trainspec.spec.comparison import worst_entry
from trainspec.spec.diagnosis import CAUSE, OR_ELSE
from trainspec.spec.runs import wrong_epochs
from trainspec.spec.settings import Every
from trainspec.spec.tolerances import EXACT, ROUNDING


def _cost_after(run: Run, updates: int) -> float:
    """The metric, signed so that lower is better."""
    return (-1 if validation_of(run).mode == "max" else 1) * run.scenario.score_after(updates)


def _costs(run: Run) -> list[float]:
    require(validation_of(run).mode and run.keeps_its_metrics, "a metric with a direction, which resumes keep")
    return [_cost_after(run, each.updates) for each in run.trace.rounds]


def _after_update(run: Run, number: int | None) -> float:
    return run.updates_at[number - 1] if number and number <= len(run.updates_at) else math.inf


def _when_patience_runs_out(run: Run) -> float:
    scenario, rounds = run.scenario, run.trace.rounds
    if not scenario.stopping:
        return math.inf
    costs, places = _costs(run), [each.place for each in rounds]
    # The first metric has nothing to beat, so a trainer may let it pass even as NaN.
    require(not (costs and math.isnan(costs[0]) and scenario.stopping.patience == 1), "a first metric that counts")
    if rounds and validation_of(run).every == Every() and not scenario.epoch_length % run.data.accumulate:
        # The epochs that it has not reached show where a run that stops too soon should have.
        later = range(run.end // scenario.epoch_length + 1, (run.data.epochs or 0) + 1)
        costs += [_cost_after(run, epoch * rounds[0].updates) for epoch in later]
        places += [epoch * scenario.epoch_length for epoch in later]
    index = metrics.stopping_round(costs, scenario.stopping, run.dialect["min_delta_from"])
    return math.inf if index is None else places[index]


def _due_end(run: Run, id: str) -> float:
    """The place at which the run should end. Each reason to end has an invariant, and `id` must be the one for this."""
    scenario, epochs = run.scenario, run.data.epochs
    reasons = {
        "STOP-003": (scenario.stopping, _when_patience_runs_out(run)),
        "STOP-016": (scenario.request_stop, _after_update(run, scenario.request_stop)),
        "STOP-002": (run.job.until_step, _after_update(run, run.job.until_step)),
        "STOP-001": (epochs, (epochs or math.inf) * scenario.epoch_length),
    }
    places = {name: place for name, (setting, place) in reasons.items() if setting}
    first = min(places, key=places.__getitem__)
    # A run that ends too soon has most likely heeded a reason to stop early.
    require(id in run.asked or id == (first if run.end >= places[first] else next(iter(places))), "that reason to end")
    if id != "STOP-001" and first == "STOP-001":
        require(run.keeps_its_place, "resumes that keep their place, so that the last epoch's end is known")
    return places[first]


def _in_words(run: Run, place: float) -> str:
    epochs, rest = divmod(place, run.scenario.epoch_length)
    return f"micro-batch {place}" if rest else f"epoch {epochs}"


@invariant("STOP-001")
def epoch_limit_is_met(run: Run) -> None:
    due, length = _due_end(run, "STOP-001"), run.scenario.epoch_length
    # A resume in mid-epoch that does not promise its place may go on with the next epoch, or begin this one again.
    slack = 0 if run.keeps_its_place else len(run.resumed_at) * length
    assert abs(run.end - due) <= slack, wrong_epochs([length] * (run.data.epochs or 0), run.trace)


@invariant("STOP-002")
def step_limit_is_met(run: Run) -> None:
    assert run.end == _due_end(run, "STOP-002"), (
        f"With a limit of {run.job.until_step} steps, it made {len(run.trace.steps)} updates on {run.end} batches."
    )


@invariant("STOP-016")
def request_to_stop_is_met(run: Run) -> None:
    assert run.end == _due_end(run, "STOP-016"), (
        f"Asked to stop after update {run.scenario.request_stop}, it made {len(run.trace.steps)}."
    )


@invariant("STOP-003", dialects="min_delta_from")
def patience_runs_out(run: Run) -> None:
    due = _due_end(run, "STOP-003")
    seen = [run.scenario.score_after(each.updates) for each in run.trace.rounds]
    is_by_patience = due == _when_patience_runs_out(run) < math.inf
    wanted = f"stop after {_in_words(run, due)}, and did" if is_by_patience else "go on, and stopped"
    found = _in_words(run, run.end)
    if "epoch" in wanted:
        found = found.replace("epoch ", "")
    assert run.end == due, (
        f"With the scripted metrics {seen} it should {wanted} after {found}.{_what_the_resume_lost(run)}"
    )


def _what_the_resume_lost(run: Run) -> str:
    """A line on the part of early stopping's state whose loss would end the run where it ended, or no text."""
    stopping, way, costs = run.scenario.stopping, run.dialect["min_delta_from"], _costs(run)
    if not (stopping and run.resumed_at and costs):
        return ""
    before = [cost for cost, each in zip(costs, run.trace.rounds) if each.place <= run.resumed_at[-1]]
    after = costs[len(before) :]
    # What early stopping would have seen.
    histories = {
        "the checkpoint is written before early stopping has counted that epoch's validation": before[:-1] + after,
        "early stopping's count of validations without improvement was not restored at the resume": [
            min(before, default=math.inf),
            *after,
        ],
        "early stopping's best metric was not restored at the resume": after,
    }
    causes = [text for text, seen in histories.items() if metrics.stopping_round(seen, stopping, way) == len(seen) - 1]
    return f"\n{CAUSE}{OR_ELSE.join(causes)}." if causes else ""


def _best_place(run: Run) -> int:
    index = metrics.best_round(_costs(run), run.dialect["best_of_equals"])
    require(index is not None, "a metric that is a number")
    return run.trace.rounds[index or 0].place


def _assert_is_from(run: Run, found: Mapping[str, np.ndarray] | None, place: int, what: str) -> None:
    __tracebackhide__ = True
    assert found is not None, f"Ended does not report {what}."
    tolerance = ROUNDING if run.scenario.average else EXACT

    def is_from(wanted: Mapping[str, np.ndarray]) -> bool:
        return all(worst_entry(wanted[name], found[name], tolerance) is None for name in wanted)

    if not any(map(is_from, validated_variables(run, place) if run.scenario.average else [run.variables_at(place)])):
        alike = [_in_words(run, at) for at in run.updates_at if is_from(run.variables_at(at))]
        source = alike[0] if alike else "no update"
        raise AssertionError(f"{what.capitalize()} should be from {_in_words(run, place)}, and is from {source}.")


def _require_known_weights(run: Run) -> None:
    require(run.scenario.dtype != "bfloat16" and run.trace.steps, "updates in a type that holds the initial values")


@invariant("STOP-010", after="VALID-011", dialects="best_of_equals")
def best_checkpoint_has_the_best_metric(run: Run) -> None:
    require(run.scenario.keep_best, "a best checkpoint")
    _require_known_weights(run)
    _assert_is_from(run, run.trace.end.best, _best_place(run), "the best checkpoint")


@invariant("STOP-013", after="STOP-010", dialects="best_of_equals")
def best_weights_are_restored(run: Run) -> None:
    scenario = run.scenario
    require(scenario.restore_best, "`restore_best`")
    # Early stopping may keep the weights itself, and then a gain within `min_delta` is none to it.
    require(not (scenario.stopping and scenario.stopping.min_delta), "one meaning of the best metric")
    _require_known_weights(run)
    _assert_is_from(run, run.trace.end.variables, _best_place(run), "the final model")


@invariant("STOP-015")
def final_weights_are_the_last(run: Run) -> None:
    # A fit may end by putting the averages into the model.
    require(run.data and not (run.scenario.restore_best or run.scenario.average), "a run that keeps its last weights")
    _require_known_weights(run)
    _assert_is_from(run, run.trace.end.variables, run.end, "the final model")
