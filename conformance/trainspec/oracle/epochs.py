"""Runs on a finite table. The oracle replays a trace's examples and dropout masks, and decides the rest."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Iterator, Mapping, Sequence

import numpy as np

from trainspec.oracle.network import Pass
from trainspec.oracle.rounding import Noisy
from trainspec.oracle.training import Cycle, Rule, Share, Update, descend, overflows
from trainspec.spec.dialects import Dialect, DialectValue
from trainspec.spec.events import Batch, Step
from trainspec.spec.scenario import Scenario
from trainspec.spec.settings import BATCH, EPOCH, Data
from trainspec.spec.traces import Trace
from trainspec_fixtures.problems import Arrays


@dataclasses.dataclass
class ExpectedCycle:
    """One accumulation cycle: its micro-batches, each as its replicas' shares, and what they should give.

    Attributes:
        end: The number of micro-batches run by its end.
        epoch: The number of epochs finished before its last micro-batch.
        resumes: The number of resumes before that.
        costs: The metrics of the validations before that, signed so that lower is better.
        losses, weights: The mean loss of each share, and what it counts by, by micro-batch and replica.
        is_skipped: Whether a gradient overflows, so that nothing moves.
    """

    parts: list[Sequence[Batch]]
    end: int
    epoch: int
    resumes: int
    costs: list[float]
    rate: float = 0.0
    losses: np.ndarray = dataclasses.field(init=False)
    weights: np.ndarray = dataclasses.field(init=False)
    is_skipped: bool = False
    step: Step = dataclasses.field(init=False)


def expected_cycles(
    trace: Trace, dialect: Dialect, rule: Rule = Cycle.update, last_micro_batch: int | None = None
) -> list[ExpectedCycle]:
    scenario = trace.scenario
    cycles = list(_cycles(trace, dialect["short_window"] == "carried"))
    if last_micro_batch is not None:
        cycles = [cycle for cycle in cycles if cycle.end <= last_micro_batch]
    made: list[Update] = []

    def update_at(variables: Arrays, finished: int) -> Update:
        cycle = cycles[finished]
        inputs = _inputs_of(scenario, dialect, variables, cycles[: finished + 1])
        cycle.rate = inputs.rate
        if scenario.rivals:
            update = _rival_update(scenario, variables, cycle, scenario.rivals.role_after(finished), dialect)
            return rule.perturb(update, variables) if isinstance(rule, Noisy) else update
        with np.errstate(invalid="ignore"):
            backward = inputs.backward()
            cycle.losses, cycle.weights = np.zeros((2, len(cycle.parts), scenario.replicas))
            for share, loss in zip(inputs.shares, backward.losses):
                at = share.micro_batch, share.replica
                cycle.losses[at], cycle.weights[at] = loss, share.weight
            cycle.is_skipped = overflows(scenario, backward.gradients)
            if made and inputs.resumed_at != finished:
                inputs = inputs.but(previous=made[-1])
            made.append(inputs.update(backward) if rule is Cycle.update else rule(inputs))
        return made[-1]

    for cycle, step in zip(cycles, descend(scenario.problem.initial, range(len(cycles)), update_at, **dialect)):
        cycle.step = step
    return cycles


def cycle_ends(trace: Trace, dialect: Dialect) -> list[int]:
    """The micro-batches that an update should follow."""
    return [cycle.end for cycle in _cycles(trace, dialect["short_window"] == "carried")]


def _inputs_of(scenario: Scenario, dialect: Dialect, variables: Arrays, so_far: Sequence[ExpectedCycle]) -> Cycle:
    """What the update of the last of these cycles is made from."""
    *earlier, cycle = so_far
    position = cycle.end - 1 if dialect["schedule_counts"] == "micro_batches" else len(earlier)
    if not dialect["schedule_counts_skips"]:
        position -= sum(each.is_skipped for each in earlier)
    if scenario.curve and scenario.curve.unit == EPOCH:
        position = cycle.epoch
    return Cycle(
        scenario,
        dialect,
        variables,
        _shares(scenario, cycle, dialect),
        len(earlier),
        position,
        cycle.costs,
        cycle.epoch,
        resumed_at=sum(each.resumes < cycle.resumes for each in earlier) if cycle.resumes else None,
        epoch_began_at=sum(each.epoch < cycle.epoch for each in earlier),
        validated_at=sum(len(each.costs) < len(cycle.costs) for each in earlier) if cycle.costs else None,
    )


def _cycles(trace: Trace, carried: bool) -> Iterator[ExpectedCycle]:
    scenario, lengths = trace.scenario, list(map(len, trace.epochs))
    shares = itertools.zip_longest(*(replica.batches for replica in trace.replicas), fillvalue=Batch([]))
    sign = -1 if scenario.validation and scenario.validation.mode == "max" else 1
    ends_of_epochs = list(itertools.accumulate(lengths))[: len(trace.ends_of(EPOCH))]
    # Early stopping may end an epoch inside an accumulation cycle, which then need not make an update.
    is_stopped = scenario.stopping and lengths and lengths[-1] < scenario.epoch_length
    if is_stopped and sum(lengths) not in trace.counts_at(Step, BATCH):
        ends_of_epochs = ends_of_epochs[: len(lengths) - 1]
    parts: list[Sequence[Batch]] = []
    rounds, seen = trace.rounds, 0
    for at, event in enumerate(trace.events):
        if trace.trains(event):
            parts, seen = [*parts, next(shares)], seen + 1
            if len(parts) == (scenario.data or Data()).accumulate or (seen in ends_of_epochs and not carried):
                epoch, resumes = sum(end < seen for end in ends_of_epochs), sum(each <= at for each in trace.resumes)
                costs = [sign * scenario.score_after(each.updates) for each in rounds if each.place < seen]
                yield ExpectedCycle(parts, seen, epoch, resumes, costs)
                parts = []


def _weights_of(sizes: np.ndarray, examples: np.ndarray, accumulate: int, dialect: Dialect) -> np.ndarray:
    """The weight of each part's mean loss, by micro-batch and replica. Its size is its tokens, or else its examples."""
    measures: Mapping[DialectValue, np.ndarray] = {"by_size": sizes, "by_rows": examples, "equal": np.ones_like(sizes)}
    in_cycle, across = measures[dialect["window_weighting"]], measures[dialect["replica_weighting"]]
    if dialect["replica_weighting"] == "equal":  # Then each replica knows only its own cycle.
        shares = in_cycle / (in_cycle.sum(0) * sizes.shape[1])
    else:
        shares = across / across.sum(1, keepdims=True) * in_cycle.sum(1, keepdims=True) / in_cycle.sum()
    return shares * (len(sizes) / accumulate if dialect["short_window"] == "full_size" else 1)


def _shares(scenario: Scenario, cycle: ExpectedCycle, dialect: Dialect) -> list[Share]:
    """Those that are not empty."""
    batches = [[scenario.problem.rows(part.rows) for part in shares] for shares in cycle.parts]
    sizes = np.array([[np.sum(batch.get("mask", len(batch["row"]))) for batch in shares] for shares in batches], float)
    examples = np.array([[len(part.rows) for part in shares] for shares in cycle.parts])
    with np.errstate(invalid="ignore"):
        weights = _weights_of(sizes, examples, (scenario.data or Data()).accumulate, dialect)
    return [Share(batches[i][j], weights[i, j], cycle.parts[i][j].kept, i, j) for i, j in zip(*np.nonzero(sizes))]


def _rival_update(scenario: Scenario, variables: Arrays, cycle: ExpectedCycle, role: str, dialect: Dialect) -> Update:
    problem, batch = scenario.problem, scenario.problem.rows(cycle.parts[0][0].rows)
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
    return Update(gradients, scenario.optimizer, cycle.rate, loss, statistics)


def held_out_loss(scenario: Scenario, variables: Mapping[str, np.ndarray]) -> float:
    """In inference mode, over all the examples as one batch, and with the regularization losses."""
    problem = scenario.problem
    forward_call = Pass(problem, dict(variables), {}, [layer.name for layer in problem.layers])
    return forward_call.run(problem.held_out, None, scenario.weight_penalty, scenario.activity_penalty)


def averages(values: Sequence[Mapping[str, np.ndarray]], scenario: Scenario, start: DialectValue) -> Arrays:
    """Each variable's moving average, given its values after each update."""
    decay = scenario.average or 0.0
    weights = (1 - decay) * decay ** np.arange(len(values))[::-1]
    if start == "first_update":
        weights[0] /= 1 - decay
    elif start == "initial_weights":
        values, weights = [scenario.problem.initial, *values], np.append(decay ** len(values), weights)
    return {name: np.average([each[name] for each in values], 0, weights) for name in values[-1]}
