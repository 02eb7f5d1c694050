"""Runs on a finite table. The oracle replays the rows and draws that a trace reports, and decides all the rest."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from trainspec.oracle.network import Pass
from trainspec.oracle.rates import factor_at, rate_at
from trainspec.oracle.training import Update, descend, frozen_layers, update_from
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
        costs: The scores of the validations before that, signed so that lower is better.
        losses: The loss of each micro-batch.
        is_skipped: Whether a gradient overflows, so that nothing moves.
    """

    parts: list[Sequence[Batch]]
    end: int
    epoch: int
    costs: list[float]
    rate: float = 0.0
    losses: list[float] = dataclasses.field(default_factory=list)
    is_skipped: bool = False
    step: Any = None


def expected_windows(trace: Trace, dialect: Mapping[str, Any]) -> list[Window]:
    scenario = trace.scenario
    windows = list(_windows(trace, dialect["short_window"] == "carried"))

    def update_at(variables: Arrays, finished: int) -> Update:
        window, curve = windows[finished], scenario.curve
        counted = window.end - 1 if dialect["schedule_counts"] == "micro_batches" else finished
        if not dialect["schedule_counts_skips"]:
            counted -= sum(each.is_skipped for each in windows[:finished])
        window.rate = rate_at(scenario.optimizer.rate, scenario.schedule, counted)
        if curve:
            window.rate *= factor_at(curve, window.epoch if curve.unit == EPOCH else counted, window.costs)
        if scenario.rivals:
            return _rival_update(scenario, variables, window, scenario.rivals.role_after(finished), dialect)
        with np.errstate(invalid="ignore"):
            return _update(scenario, variables, window, dialect)

    for window, step in zip(windows, descend(scenario.problem.initial, range(len(windows)), update_at, **dialect)):
        window.step = step
    return windows


def _windows(trace: Trace, carried: bool) -> Iterator[Window]:
    scenario, lengths = trace.scenario, list(map(len, trace.epochs))
    shares = itertools.zip_longest(*(replica.batches for replica in trace.replicas), fillvalue=Batch([]))
    sign = -1 if scenario.validation and scenario.validation.mode == "max" else 1
    ends_of_epochs = list(itertools.accumulate(lengths))[: len(trace.ends_of(EPOCH))]
    parts: list[Sequence[Batch]] = []
    costs: list[float] = []
    seen = finished = 0
    for event in trace.events:
        if isinstance(event, Validated):
            costs.append(sign * scenario.score_after(finished))
        elif trace.trains(event):
            parts, seen = [*parts, next(shares)], seen + 1
            if len(parts) == (scenario.data or Data()).accumulate or (seen in ends_of_epochs and not carried):
                yield Window(parts, seen, sum(end < seen for end in ends_of_epochs), list(costs))
                parts, finished = [], finished + 1


def _shares_of(sizes: np.ndarray, rows: np.ndarray, accumulate: int, dialect: Mapping[str, Any]) -> np.ndarray:
    """The weight of each part's mean loss, by micro-batch and replica. Its size is its tokens, or else its rows."""
    measures = {"by_size": sizes, "by_rows": rows, "equal": np.ones_like(sizes)}
    in_window, across = measures[dialect["window_weighting"]], measures[dialect["replica_weighting"]]
    if dialect["replica_weighting"] == "equal":  # Then each replica knows only its own window.
        shares = in_window / (in_window.sum(0) * sizes.shape[1])
    else:
        shares = across / across.sum(1, keepdims=True) * in_window.sum(1, keepdims=True) / in_window.sum()
    return shares * (len(sizes) / accumulate if dialect["short_window"] == "full_size" else 1)


def _update(scenario: Scenario, variables: Arrays, window: Window, dialect: Mapping[str, Any]) -> Update:
    problem = scenario.problem
    batches = [[problem.rows(part.rows) for part in shares] for shares in window.parts]
    sizes = np.array([[np.sum(batch.get("mask", len(batch["row"]))) for batch in shares] for shares in batches], float)
    rows = np.array([[len(part.rows) for part in shares] for shares in window.parts])
    weights = _shares_of(sizes, rows, (scenario.data or Data()).accumulate, dialect)
    gradients, loss, losses = dict.fromkeys(problem.trainable, 0.0), 0.0, np.zeros(sizes.shape)
    statistics: Arrays = {}
    for place in zip(*np.nonzero(sizes)):
        one = Pass(problem, {**variables, **statistics}, dialect, frozen_layers(scenario, dialect))
        kept = window.parts[place[0]][place[1]].kept
        losses[place] = one.run(batches[place[0]][place[1]], kept, scenario.weight_penalty, scenario.activity_penalty)
        gradients = {name: total + weights[place] * one.gradients[name] for name, total in gradients.items()}
        loss += weights[place] * losses[place]
        statistics.update(one.statistics)
    window.losses = list(losses[:, 0])
    window.is_skipped = not all(np.isfinite(gradient).all() for gradient in gradients.values())
    if window.is_skipped and (scenario.skip_overflows or scenario.loss_scale):
        return Update({}, scenario.optimizer, window.rate, loss)
    return update_from(scenario, gradients, window.rate, dialect)._replace(loss=loss, statistics=statistics)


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
