"""Runs on a finite table. The oracle replays the rows and draws that a trace reports, and decides all the rest."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from trainspec.oracle.network import Pass
from trainspec.oracle.training import Cycle, Rule, Share, Update, are_finite, descend
from trainspec.spec.events import Batch, Step, Validated
from trainspec.spec.scenario import Scenario
from trainspec.spec.settings import EPOCH, Data
from trainspec.spec.traces import Trace
from trainspec_fixtures.problems import Arrays


@dataclasses.dataclass
class Window:
    """The micro-batches of one update, each as its replicas' shares, and what they should give.

    Attributes:
        end: The number of micro-batches run by its end.
        epoch: The number of epochs finished before its last micro-batch.
        resumes: The number of resumes before that.
        costs: The scores of the validations before that, signed so that lower is better.
        losses: The loss of each micro-batch.
        is_skipped: Whether a gradient overflows, so that nothing moves.
    """

    parts: list[Sequence[Batch]]
    end: int
    epoch: int
    resumes: int
    costs: list[float]
    rate: float = 0.0
    losses: list[float] = dataclasses.field(default_factory=list)
    is_skipped: bool = False
    step: Any = None


def expected_windows(
    trace: Trace, dialect: Mapping[str, Any], rule: Rule = Cycle.update, last_micro_batch: int | None = None
) -> list[Window]:
    scenario = trace.scenario
    windows = list(_windows(trace, dialect["short_window"] == "carried"))
    if last_micro_batch is not None:
        windows = [window for window in windows if window.end <= last_micro_batch]
    made: list[Update] = []

    def update_at(variables: Arrays, finished: int) -> Update:
        window = windows[finished]
        cycle = _cycle(scenario, dialect, variables, windows[: finished + 1])
        window.rate = cycle.rate
        if scenario.rivals:
            return _rival_update(scenario, variables, window, scenario.rivals.role_after(finished), dialect)
        with np.errstate(invalid="ignore"):
            backward = cycle.backward()
            losses = {(share.micro_batch, share.replica): loss for share, loss in zip(cycle.shares, backward.losses)}
            window.losses = [losses.get((index, 0), 0.0) for index in range(len(window.parts))]
            window.is_skipped = not are_finite(backward.gradients)
            if made and cycle.resumed_at != finished:
                cycle = cycle.but(previous=made[-1])
            made.append(cycle.update(backward) if rule is Cycle.update else rule(cycle))
        return made[-1]

    for window, step in zip(windows, descend(scenario.problem.initial, range(len(windows)), update_at, **dialect)):
        window.step = step
    return windows


def _cycle(scenario: Scenario, dialect: Mapping[str, Any], variables: Arrays, so_far: Sequence[Window]) -> Cycle:
    """That of the last of these windows."""
    *earlier, window = so_far
    position = window.end - 1 if dialect["schedule_counts"] == "micro_batches" else len(earlier)
    if not dialect["schedule_counts_skips"]:
        position -= sum(each.is_skipped for each in earlier)
    if scenario.curve and scenario.curve.unit == EPOCH:
        position = window.epoch
    return Cycle(
        scenario,
        dialect,
        variables,
        _shares(scenario, window, dialect),
        len(earlier),
        position,
        window.costs,
        window.epoch,
        resumed_at=sum(each.resumes < window.resumes for each in earlier) if window.resumes else None,
        epoch_began_at=sum(each.epoch < window.epoch for each in earlier),
        validated_at=sum(len(each.costs) < len(window.costs) for each in earlier) if window.costs else None,
    )


def _windows(trace: Trace, carried: bool) -> Iterator[Window]:
    scenario, lengths = trace.scenario, list(map(len, trace.epochs))
    shares = itertools.zip_longest(*(replica.batches for replica in trace.replicas), fillvalue=Batch([]))
    sign = -1 if scenario.validation and scenario.validation.mode == "max" else 1
    ends_of_epochs = list(itertools.accumulate(lengths))[: len(trace.ends_of(EPOCH))]
    parts: list[Sequence[Batch]] = []
    costs: list[float] = []
    seen = finished = 0
    for at, event in enumerate(trace.events):
        if isinstance(event, Validated):
            costs.append(sign * scenario.score_after(finished))
        elif trace.trains(event):
            parts, seen = [*parts, next(shares)], seen + 1
            if len(parts) == (scenario.data or Data()).accumulate or (seen in ends_of_epochs and not carried):
                epoch, resumes = sum(end < seen for end in ends_of_epochs), sum(each <= at for each in trace.resumes)
                yield Window(parts, seen, epoch, resumes, list(costs))
                parts, finished = [], finished + 1


def _weights_of(sizes: np.ndarray, rows: np.ndarray, accumulate: int, dialect: Mapping[str, Any]) -> np.ndarray:
    """The weight of each part's mean loss, by micro-batch and replica. Its size is its tokens, or else its rows."""
    measures = {"by_size": sizes, "by_rows": rows, "equal": np.ones_like(sizes)}
    in_window, across = measures[dialect["window_weighting"]], measures[dialect["replica_weighting"]]
    if dialect["replica_weighting"] == "equal":  # Then each replica knows only its own window.
        shares = in_window / (in_window.sum(0) * sizes.shape[1])
    else:
        shares = across / across.sum(1, keepdims=True) * in_window.sum(1, keepdims=True) / in_window.sum()
    return shares * (len(sizes) / accumulate if dialect["short_window"] == "full_size" else 1)


def _shares(scenario: Scenario, window: Window, dialect: Mapping[str, Any]) -> list[Share]:
    """Those that are not empty."""
    batches = [[scenario.problem.rows(part.rows) for part in shares] for shares in window.parts]
    sizes = np.array([[np.sum(batch.get("mask", len(batch["row"]))) for batch in shares] for shares in batches], float)
    rows = np.array([[len(part.rows) for part in shares] for shares in window.parts])
    with np.errstate(invalid="ignore"):
        weights = _weights_of(sizes, rows, (scenario.data or Data()).accumulate, dialect)
    return [Share(batches[i][j], weights[i, j], window.parts[i][j].kept, i, j) for i, j in zip(*np.nonzero(sizes))]


def _rival_update(scenario: Scenario, variables: Arrays, window: Window, role: str, dialect: Any) -> Update:
    problem, batch = scenario.problem, scenario.problem.rows(window.parts[0][0].rows)
    in_training = dialect["rival_mode"] == "training"
    frozen = [] if in_training else [layer.name for layer in problem.layers if not layer.name.startswith(role)]
    ones = np.ones((len(batch["row"]), 1))
    calls = [(batch["inputs"], ones)]
    if role == "critic":
        generated = Pass(problem.part("generator"), variables, dialect, frozen).logits(batch["inputs"])
        problem, calls = problem.part(role), [(batch["real"], ones), (generated, 0 * ones)]
        if not in_training:
            calls = [(np.vstack([batch["real"], generated]), np.vstack([ones, 0 * ones]))]
    gradients = {name: np.zeros_like(variables[name]) for name in problem.trainable if name.startswith(role)}
    loss = 0.0
    statistics: Arrays = {}
    for inputs, labels in calls:
        one = Pass(problem, {**variables, **statistics}, dialect, frozen)
        loss += one.run({"inputs": inputs, "labels": labels}) / len(calls)
        gradients = {name: total + one.gradients[name] / len(calls) for name, total in gradients.items()}
        statistics.update({name: value for name, value in one.statistics.items() if name.startswith(role)})
    return Update(gradients, scenario.optimizer, window.rate, loss, statistics)


def held_out_loss(scenario: Scenario, variables: Mapping[str, Any]) -> float:
    """In inference mode, and over all the rows as one batch."""
    problem = scenario.problem
    return Pass(problem, dict(variables), {}, [layer.name for layer in problem.layers]).run(problem.held_out)


def averages(steps: Sequence[Step], scenario: Scenario, start: str) -> Arrays:
    """Each trained variable's moving average, after these updates."""
    decay = scenario.average or 0.0
    weights = (1 - decay) * decay ** np.arange(len(steps))[::-1]
    if start == "first_update":
        weights[0] /= 1 - decay
    return {name: np.average([step.variables[name] for step in steps], 0, weights) for name in scenario.trained}
