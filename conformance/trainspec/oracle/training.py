"""Whole runs."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, TypeVar, cast

import numpy as np

from trainspec.oracle.network import Pass
from trainspec.oracle.optimizers import Numbers, OptimizerState
from trainspec.oracle.rates import factor_at, rate_at
from trainspec.spec.dialects import Dialect, DialectValue, complete
from trainspec.spec.events import Step
from trainspec.spec.jobs import Segment
from trainspec.spec.scenario import Optimizer, Scenario
from trainspec_fixtures.problems import Arrays, BatchNorm

_Input = TypeVar("_Input")


class Update(NamedTuple):
    """What one step does.

    Attributes:
        statistics: Set as they are.
        looked_up: Marks the rows of sparse gradients.
        factors, decays, floors: By variable: a factor on the learning rate, a weight decay, and a least value.
        tamper: Given a variable's name, changes its optimizer state first, as a mistake would.
    """

    gradients: Mapping[str, Numbers]
    optimizer: Optimizer
    rate: float
    loss: float = 0.0
    statistics: Mapping[str, np.ndarray] = {}
    looked_up: Mapping[str, np.ndarray] = {}
    factors: Mapping[str, float] = {}
    decays: Mapping[str, float] = {}
    floors: Mapping[str, float] = {}
    tamper: Callable[[str, OptimizerState], None] | None = None


class Share(NamedTuple):
    """One replica's part of a micro-batch. Its mean loss counts by `weight`, and `kept` is its dropout mask."""

    batch: Arrays
    weight: float = 1.0
    kept: np.ndarray | None = None
    micro_batch: int = 0
    replica: int = 0


class Backward(NamedTuple):
    """The weighted sums over an accumulation cycle's shares, with the `losses` of each."""

    gradients: Arrays
    loss: float
    losses: list[float]
    statistics: Arrays
    looked_up: Arrays


@dataclasses.dataclass(frozen=True)
class Cycle:
    """All that one update is made from.

    Attributes:
        finished: The number of updates before it. `position` is the schedule's, which a dialect may count otherwise.
        costs: The metrics of the validations so far, signed so that lower is better.
        resumed_at, epoch_began_at, validated_at: `finished` when that last happened, if it has.
        previous: The update before this one, unless a resume came between them.
    """

    scenario: Scenario
    dialect: Dialect
    variables: Arrays
    shares: Sequence[Share]
    finished: int
    position: int
    costs: Sequence[float] = ()
    epoch: int = 0
    resumed_at: int | None = None
    epoch_began_at: int = 0
    validated_at: int | None = None
    previous: Update | None = None

    def but(self, **changes: Any) -> Cycle:
        return dataclasses.replace(self, **changes)

    @property
    def rate(self) -> float:
        lr, curve = rate_at(self.scenario.optimizer.rate, self.scenario.schedule, self.position), self.scenario.curve
        return lr * factor_at(curve, self.position, self.costs) if curve else lr

    def backward(self) -> Backward:
        scenario, frozen = self.scenario, frozen_layers(self.scenario, self.dialect)
        gradients = {name: np.zeros_like(self.variables[name]) for name in scenario.problem.trainable}
        total = Backward(gradients, 0.0, [], {}, {})
        for share in self.shares:
            one = Pass(scenario.problem, {**self.variables, **total.statistics}, self.dialect, frozen)
            total.losses.append(one.run(share.batch, share.kept, scenario.weight_penalty, scenario.activity_penalty))
            gradients.update({name: each + share.weight * one.gradients[name] for name, each in gradients.items()})
            total.statistics.update(one.statistics)
            if scenario.data is None:
                total.looked_up.update(one.looked_up)
        return total._replace(loss=sum(share.weight * loss for share, loss in zip(self.shares, total.losses)))

    def update(self, backward: Backward | None = None) -> Update:
        gradients, loss, _, statistics, looked_up = backward or self.backward()
        scenario = self.scenario
        if (scenario.skip_overflows or scenario.loss_scale) and overflows(scenario, gradients):
            return Update({}, scenario.optimizer, self.rate, loss)
        update = update_from(scenario, gradients, self.rate, self.dialect)
        return update._replace(loss=loss, statistics=statistics, looked_up=looked_up)


# How a trainer makes an update. The right way is `Cycle.update`, and `mistakes` has others.
Rule = Callable[[Cycle], Update]


def overflows(scenario: Scenario, gradients: Arrays) -> bool:
    return not all(np.isfinite(gradients[name]).all() for name in scenario.trained)


def descend(
    start: Mapping[str, Numbers],
    steps: Iterable[_Input],
    update_at: Callable[[Arrays, _Input], Update],
    **dialect: DialectValue,
) -> list[Step]:
    """The oracle's one loop. For each of `steps`, `update_at(variables, step)` says what to apply."""
    variables, trace = {name: np.asarray(value) for name, value in start.items()}, []
    states: dict[str, OptimizerState] = {}
    for number, step in enumerate(steps, 1):
        update = update_at(variables, step)
        states = {name: state.resumed_with(update.optimizer) for name, state in states.items()}
        variables = {**variables, **update.statistics}
        for name, gradient in update.gradients.items():
            states[name] = states.get(name) or OptimizerState(update.optimizer, dialect)
            if update.tamper:
                update.tamper(name, states[name])
            old, lr = variables[name], update.rate * update.factors.get(name, 1)
            new = states[name].apply(old, gradient, lr, update.looked_up.get(name, True))
            new = new - lr * update.decays.get(name, 0) * old
            variables[name] = np.maximum(new, update.floors.get(name, -np.inf))
        trace.append(Step(number, update.loss, variables))
    return trace


def expected_trace(
    segments: Sequence[Segment],
    declared_dialect: Dialect | None = None,
    examples: Sequence[Sequence[int]] = (),
    rule: Rule = Cycle.update,
) -> list[Step]:
    """`examples` are the ids in each step's batch, if the adapter has reported them."""
    dialect = complete(declared_dialect or {})
    plan: list[tuple[Scenario, int | None]] = []
    for asked, until_step in segments:
        scenario = _resumed(asked, plan[-1][0], dialect["restored_settings"]) if plan else asked
        plan += [(scenario, len(plan) or None)] * (until_step - len(plan))
    made: list[Update] = []

    def update_at(variables: Arrays, finished: int) -> Update:
        scenario, resumed_at = plan[finished]
        batch = scenario.problem.rows(examples[finished]) if examples else scenario.problem.batch(finished + 1)
        cycle = Cycle(scenario, dialect, variables, [Share(batch)], finished, finished, resumed_at=resumed_at)
        made.append(rule(cycle.but(previous=made[-1]) if made and resumed_at != finished else cycle))
        return made[-1]

    return descend(segments[0][0].problem.initial, range(len(plan)), update_at, **dialect)


def frozen_layers(scenario: Scenario, dialect: Dialect) -> set[str]:
    """The batch norm layers that run on their moving statistics."""
    layers = {layer.name for layer in scenario.problem.layers if isinstance(layer, BatchNorm)}
    untrained = layers - {name.split("/")[0] for name in scenario.trained}
    return untrained if scenario.frozen_statistics or dialect["frozen_batch_norm"] == "freezes_statistics" else set()


def update_from(scenario: Scenario, gradients: Mapping[str, np.ndarray], lr: float, dialect: Dialect) -> Update:
    return Update(
        _transformed(scenario, gradients, cast(float, dialect["clip_epsilon"])),
        scenario.optimizer,
        lr,
        factors=scenario.group_rates,
        decays={name: scenario.weight_decay for name in scenario.trained if name not in scenario.no_decay},
        floors=dict.fromkeys(scenario.non_negative, 0.0),
    )


def _resumed(asked: Scenario, saved: Scenario, restored_settings: DialectValue) -> Scenario:
    """What a segment runs with, once the checkpoint of the segment before has been loaded."""
    if restored_settings == "all":
        return asked.but(optimizer=saved.optimizer, schedule=saved.schedule)
    if restored_settings == "constant_rate" and asked.schedule is None and saved.schedule is None:
        return asked.but(optimizer=asked.optimizer._replace(rate=saved.optimizer.rate))
    return asked


def _transformed(scenario: Scenario, all_gradients: Mapping[str, np.ndarray], epsilon: float) -> Arrays:
    def clipped(gradients: Arrays, limit: float) -> Arrays:
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values())) + epsilon
        return {name: gradient * limit / max(norm, limit) for name, gradient in gradients.items()}

    gradients = {name: all_gradients[name] * scenario.multipliers.get(name, 1) for name in scenario.trained}
    if scenario.clip_value:
        gradients = {name: np.clip(each, -scenario.clip_value, scenario.clip_value) for name, each in gradients.items()}
    if scenario.clip_norm:
        gradients = {name: clipped({name: gradient}, scenario.clip_norm)[name] for name, gradient in gradients.items()}
    return clipped(gradients, scenario.clip_global_norm) if scenario.clip_global_norm else gradients
