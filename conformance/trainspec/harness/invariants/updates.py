"""When the optimizer steps, what it does to the weights, and what follows from them."""

from __future__ import annotations

import contextlib

import numpy as np

from trainspec.harness.invariants.registry import IllConditioned, require
from trainspec.harness.invariants.run import Run, invariant
from trainspec.oracle import epochs
from trainspec.spec.comparison import assert_close
from trainspec.spec.runs import assert_same_updates
from trainspec.spec.tolerances import EXACT, ROUNDING
from trainspec_fixtures.problems import Arrays

ORACLE = "COMBINE-007"


@invariant("ACCUM-002", dialects="short_window")
def one_update_for_each_cycle(run: Run) -> None:
    require(run.data and not run.may_skip_updates, "a run without overflows")
    due = epochs.cycle_ends(run.trace, run.dialect)
    assert run.updates_at == due, f"Updates should follow the micro-batches {due}, and followed {run.updates_at}."


@invariant("REPLICA-002")
def replicas_stay_identical(run: Run) -> None:
    first, *others = run.trace.replicas
    # Each replica may keep moving statistics of its own.
    require(others and first.steps and "batch_norm" not in run.scenario.features, "replicas without batch norm")
    for other in others:
        assert_same_updates(first, other, EXACT)


@invariant("MODEL-001")
def frozen_variables_stay(run: Run) -> None:
    scenario, trace, initial = run.scenario, run.trace, run.scenario.problem.initial
    trained = {name for each, _ in run.job.edited for name in each.trained}.union(scenario.trained)
    frozen = [
        name for name in initial if name not in trained and (scenario.frozen_statistics or "/moving_" not in name)
    ]
    require(frozen and run.follows_the_scenario("MODEL-001"), "frozen variables")
    require(scenario.dtype != "bfloat16", "a type that holds the initial values exactly")
    states = [(str(step.number), step.variables) for step in trace.steps]
    if scenario.data:
        states.append(("the last", trace.end.variables))
    for number, variables in states:
        moved = [name for name in frozen if not np.array_equal(variables[name], initial[name])]
        assert not moved, f"{', '.join(moved)} should be frozen, and had moved after update {number}."


@invariant("PRECISION-008")
def training_outlives_an_overflow(run: Run) -> None:
    scenario, trace = run.scenario, run.trace
    require(run.data and run.may_skip_updates and (scenario.loss_scale or scenario.skip_overflows), "an overflow")
    for step in trace.steps:
        spoilt = [name for name, value in step.variables.items() if not np.isfinite(value).all()]
        assert not spoilt, f"After update {step.number}, {spoilt} are not finite."
    # Of three accumulation cycles, one is whole and has no overflow, wherever they begin.
    if run.whole_epochs > 1 and len(trace.epochs[-1]) >= 3 * run.data.accumulate and not scenario.curve:
        made = sum(at <= run.end - len(trace.epochs[-1]) for at in run.updates_at)
        before = trace.steps[made - 1].variables if made else scenario.problem.initial
        after = trace.steps[-1].variables if trace.steps else before
        moved = any(not np.array_equal(before[name], after[name]) for name in before)
        assert moved, "The last epoch moved no weight: every update is still skipped."


def require_the_oracle(run: Run) -> None:
    """Where correct trainers differ in ways that no dialect names, the oracle has no say."""
    scenario, features = run.scenario, run.scenario.features
    require(not run.has_own_model, "a model that the oracle knows")
    require(scenario.dtype in ("float32", "float64"), "a type whose rounding errors stay small")
    if scenario.data is None:
        return
    require(run.keeps_its_gradients, "resumes that keep an accumulation cycle's gradients")
    require(run.keeps_its_metrics or "plateau" not in features, "resumes that keep a plateau's count")
    require(not (scenario.second_fit and (scenario.average or scenario.restore_best)), "one fit")
    require(not ("batch_norm" in features and (scenario.replicas > 1 or run.may_skip_updates)), "one set of statistics")
    # A replica without examples may be left out of the mean, add zeros to it, or add its regularization loss.
    require(not (run.has_an_empty_share and run.dialect["replica_weighting"] == "equal"), "examples for each replica")
    is_sparse = "embedding" in features and run.dialect["sparse_updates"] == "looked_up_rows"
    require(not is_sparse or scenario.optimizer.name == "sgd", "an optimizer that steps every row")
    if run.may_skip_updates:
        require(run.job.overflows and _skips_whole_cycles(run), "a known set of skipped updates")
        # The overflow is in the first layer's gradient, which a trainer may look at though it is frozen.
        require(scenario.problem.trainable[0] in scenario.trained, "an overflow in a trained variable's gradient")


def _skips_whole_cycles(run: Run) -> bool:
    """A trainer may also leave out only the micro-batch that overflows."""
    if run.data.accumulate == 1:
        return True
    cycles = epochs.expected_cycles(run.trace, run.dialect)
    name = run.scenario.trained[-1]
    spans = [(cycle.end - len(cycle.parts), cycle.end) for cycle in cycles if cycle.is_skipped]
    stays = all(np.array_equal(run.variables_at(start)[name], run.variables_at(end)[name]) for start, end in spans)
    return stays and set(run.updates_at) <= {cycle.end for cycle in cycles}


def rule_out_rounding(run: Run) -> None:
    """Call this where numbers differ from the oracle's."""
    if ORACLE not in run.asked and run.replays[0].is_ill_conditioned():
        raise IllConditioned("this scenario amplifies rounding errors so much that its numbers cannot be judged")


@invariant(ORACLE, after="ACCUM-002 REPLICA-002 MODEL-001 PRECISION-008 DATA-013")
def updates_are_the_oracles(run: Run) -> None:
    __tracebackhide__ = True
    if ORACLE not in run.asked:
        require_the_oracle(run)
    trace = run.trace
    if not run.scenario.data:
        assert run.end in (0, len(trace.steps)), f"{len(trace.steps)} steps were taken on {run.end} batches."
    for replay in run.replays:
        if not replay.is_right():
            rule_out_rounding(run)
            replay.hold(run.diagnoses)


def possible_averages(run: Run, place: int) -> list[Arrays]:
    """After this micro-batch. An average may or may not take in the unchanged weights of a skipped update."""
    require(run.scenario.dtype != "bfloat16", "a type whose rounding errors stay small")
    choices = [[step.variables for step, at in zip(run.trace.steps, run.updates_at) if at <= place]]
    if run.may_skip_updates:
        require_the_oracle(run)
        cycles = epochs.expected_cycles(run.trace, run.dialect, last_micro_batch=place)
        made = [cycle for cycle in cycles if not cycle.is_skipped]
        choices = [[run.variables_at(cycle.end) for cycle in counted] for counted in (made, cycles)]
    require(choices[0], "an update that was not skipped")
    return [epochs.averages(states, run.scenario, run.dialect["average_start"]) for states in choices]


@invariant("MODEL-008", dialects="average_start")
def average_takes_in_each_update(run: Run) -> None:
    # A trainer may hand on the best average in place of the last.
    require(run.data and run.scenario.average and not run.scenario.restore_best, "a moving average")
    require(run.follows_the_scenario("MODEL-008"), "the scenario's model")
    candidates = [{name: each[name] for name in run.scenario.trained} for each in possible_averages(run, run.end)]
    found = run.trace.end.averages
    assert found, "Ended reports no averages."
    for wanted in candidates[1:]:
        with contextlib.suppress(AssertionError):
            return assert_close(found, wanted, tolerance=ROUNDING)
    assert_close(found, candidates[0], "the averages", ROUNDING)
