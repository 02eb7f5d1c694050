"""What a trainer writes: its log and its checkpoints."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from trainspec.harness.invariants.registry import require
from trainspec.harness.invariants.run import Run, invariant
from trainspec.harness.invariants.updates import ORACLE, require_the_oracle, rule_out_rounding
from trainspec.oracle.epochs import ExpectedCycle, expected_cycles
from trainspec.spec.comparison import assert_close, worst_entry
from trainspec.spec.events import Logged, Saved
from trainspec.spec.settings import BATCH, UPDATE, Every
from trainspec.spec.tolerances import ONE_STEP, ROUNDING


@invariant("REPLICA-012")
def only_the_first_replica_writes(run: Run) -> None:
    require(run.scenario.replicas > 1, "replicas")
    require("save_events" in run.features or run.scenario.log_every, "checkpoints or logs that are reported")
    writing = [(bool(replica.of(Saved)), bool(replica.of(Logged))) for replica in run.trace.replicas]
    assert not any(map(any, writing[1:])), f"Whether each replica saved, and logged: {writing}."


@invariant("RESUME-028")
def checkpoints_come_when_due(run: Run) -> None:
    scenario, trace, saving = run.scenario, run.trace, run.scenario.saving or Every()
    require(run.data and scenario.saving and "save_events" in run.features, "checkpoints that are reported")
    require(run.keeps_its_place, "resumes that keep their place")
    goes_by_a_metric = scenario.keep_best or scenario.restore_best or scenario.stopping
    for_the_best = [each.place for each in trace.rounds if goes_by_a_metric]
    due, found = run.due(saving), sorted(set(trace.counts_at(Saved, BATCH)))
    if not run.is_on_time(found, due, for_the_best):
        unit = "micro-batches"
        if saving.unit != BATCH:
            unit = "updates"
            due, found = ([sum(at <= place for at in run.updates_at) for place in each] for each in (due, found))
        raise AssertionError(f"Checkpoints should follow the {unit} {due}, and followed {found}.")


def _logs(run: Run) -> dict[int, Logged]:
    """By the number of updates so far. A trainer may add one as it ends."""
    every = run.scenario.log_every or 0
    require(run.data and every and not run.may_skip_updates, "logs of a run without overflows")
    logs = zip(run.trace.counts_at(Logged, UPDATE), run.trace.of(Logged))
    return {updates: entry for updates, entry in logs if updates % every == 0 or updates < len(run.trace.steps)}


@invariant("LOG-006")
def logs_are_numbered_by_update(run: Run) -> None:
    found, every = [(updates, entry.step) for updates, entry in _logs(run).items()], run.scenario.log_every or 1
    wanted = [(number, number) for number in range(every, len(run.trace.steps) + 1, every)]
    assert found == wanted, f"Updates so far, and the log's step: {found}."


def _logs_and_cycles(run: Run) -> tuple[dict[int, Logged], list[ExpectedCycle]]:
    logs = _logs(run)
    require_the_oracle(run)
    require(logs and not run.scenario.rivals, "a log of one loss")
    cycles = expected_cycles(run.trace, run.dialect)
    require(max(logs) <= len(cycles), "the oracle's updates")
    return logs, cycles


def _allowed_losses(run: Run, cycles: Sequence[ExpectedCycle]) -> Iterator[float]:
    """For a log after the last of these updates.

    It may be one replica's loss or that of all, leave out what came before a resume, and take a short accumulation
    cycle as its gradient does or as a mean.
    """
    resumed_at = max((place for place in run.resumed_at if place < cycles[-1].end), default=0)
    way, length = run.dialect["logged_loss"], run.scenario.epoch_length
    losses, weights = (np.concatenate([getattr(cycle, name) for cycle in cycles]) for name in ("losses", "weights"))
    sizes = np.array([[len(part.rows) for part in shares] for cycle in cycles for shares in cycle.parts])
    for since in (0, resumed_at):
        for replicas in [slice(None), *(slice(index, index + 1) for index in range(run.scenario.replicas))]:
            if way in ("last_batch", "epoch_so_far"):
                require(way == "last_batch" or run.keeps_its_place, "resumes that keep their place")
                start = len(losses) - 1 if way == "last_batch" else max((len(losses) - 1) // length * length, since)
                yield _mean(losses[start:, replicas], sizes[start:, replicas])
                continue
            count = 1 if way == "last_update" else run.scenario.log_every or 1
            spans = [slice(each.end - len(each.parts), each.end) for each in cycles[-count:] if each.end > since]
            means = np.array([_mean(losses[span, replicas], weights[span, replicas]) for span in spans])
            yield float(means.mean())
            yield float(np.mean(means * [weights[span].sum() for span in spans]))


def _mean(losses: np.ndarray, weights: np.ndarray) -> float:
    """NaN if there is nothing to take the mean of."""
    return float(np.average(losses, weights=weights)) if weights.any() else np.nan


def _require_one_loss(run: Run) -> None:
    # Keras leaves a frozen variable's out of the loss, and a loop that sums over all weights does not.
    scenario = run.scenario
    require(not (scenario.weight_penalty and scenario.train_only), "no regularization loss on a frozen variable")


@invariant("LOG-001", after=f"LOG-006 {ORACLE}", dialects="logged_loss")
def logged_loss_is_the_dialects_mean(run: Run) -> None:
    _require_one_loss(run)
    logs, cycles = _logs_and_cycles(run)
    wanted = {}
    for updates, entry in logs.items():
        allowed, loss = np.array(list(_allowed_losses(run, cycles[:updates]))), entry.loss or 0.0
        wanted[updates] = allowed[np.nanargmin(np.abs(allowed - np.nan_to_num(loss)))]
        if run.scenario.replicas > 1:  # Any weighting of their losses will do.
            wanted[updates] = np.clip(np.nan_to_num(loss), np.nanmin(allowed), np.nanmax(allowed))
    try:
        assert_close({at: entry.loss for at, entry in logs.items()}, wanted, "the logged loss of each step", ROUNDING)
    except AssertionError:
        rule_out_rounding(run)
        raise


@invariant("LOG-004", after=f"LOG-006 {ORACLE}")
def logged_learning_rate_is_the_updates(run: Run) -> None:
    require("logged_rate" in run.features and not run.scenario.group_rates, "one learning rate that is logged")
    logs, cycles = _logs_and_cycles(run)
    found, wanted = {at: entry.rate for at, entry in logs.items()}, {at: cycles[at - 1].rate for at in logs}
    # By the scale of the full learning rate, since a schedule's value near 0 is a difference of larger ones.
    tolerance = ONE_STEP._replace(absolute=ONE_STEP.relative * run.scenario.optimizer.rate)
    assert_close(found, wanted, "the logged learning rate of each step", tolerance)


@invariant("LOG-008", after=ORACLE)
def logged_loss_stays_a_mean_across_an_overflow(run: Run) -> None:
    """Trainers differ on whether a skipped update counts, and so on which losses a log covers."""
    scenario = run.scenario
    require(run.data and scenario.log_every and run.job.overflows, "logs of a run with an overflow")
    _require_one_loss(run)
    require_the_oracle(run)
    cycles = expected_cycles(run.trace, run.dialect)
    require(all(np.isfinite(cycle.losses).all() for cycle in cycles), "losses that are finite")
    # A short accumulation cycle's loss may be divided as a full one's.
    least_share = 1 / run.data.accumulate if scenario.epoch_length % run.data.accumulate else 1
    logs = zip(run.trace.counts_at(Logged, BATCH), run.trace.of(Logged))
    # A loss may be NaN if all that it covers was skipped.
    numbers = [(at, log.step, log.loss) for at, log in logs if at and log.loss is not None and not np.isnan(log.loss)]
    require(cycles and numbers, "a logged loss that is a number")
    for place, step, logged in numbers:
        begun = [cycle for cycle in cycles if cycle.end - len(cycle.parts) < place]
        losses = [loss for cycle in begun for loss in cycle.losses[cycle.weights > 0]]
        least, most = min(losses) * least_share, max(losses)
        if worst_entry(np.clip([logged], least, most), np.array([logged]), ROUNDING) is not None:
            rule_out_rounding(run)
            raise AssertionError(
                f"The loss logged at step {step} is {logged:.6g}, "
                f"and every loss so far lies between {min(losses):.6g} and {most:.6g}."
            )
