"""A scenario without the features that only make its case stronger, for a target that lacks them."""

from __future__ import annotations

import dataclasses
from typing import Callable, Collection

from trainspec.spec.scenario import Scenario, Schedule, loading
from trainspec.spec.settings import UPDATE, Curve
from trainspec_fixtures.problems import BatchNorm, Dropout

# The kinds of curve that can stand for one another in a rule on schedules in general.
_FALLING = ("linear", "cosine", "polynomial", "cosine_restarts", "piecewise", "interpolated")


def _without_layers(kind: type) -> Callable[[Scenario], Scenario]:
    def without(scenario: Scenario) -> Scenario:
        problem = scenario.problem
        layers = tuple(layer for layer in problem.layers if not isinstance(layer, kind))
        names = {layer.name for layer in layers}
        initial = {name: value for name, value in problem.initial.items() if name.partition("/")[0] in names}
        spared = tuple(name for name in scenario.no_decay if name in initial)
        return scenario.but(problem=dataclasses.replace(problem, layers=layers, initial=initial), no_decay=spared)

    return without


_WITHOUT: dict[str, Callable[[Scenario], Scenario]] = {
    "batch_norm": _without_layers(BatchNorm),
    "dropout": _without_layers(Dropout),
    "accumulate": lambda scenario: loading(scenario, accumulate=1),
    "shuffle": lambda scenario: loading(scenario, shuffle=False),
    "warmup": lambda scenario: scenario.but(curve=scenario.curve and scenario.curve._replace(warmup=0)),
    "curve": lambda scenario: scenario.but(curve=None),
    "schedule": lambda scenario: scenario.but(schedule=None),
    "no_decay": lambda scenario: scenario.but(no_decay=()),
    "train_only": lambda scenario: scenario.but(train_only=None),
    "keep_best": lambda scenario: scenario.but(keep_best=False),
}
OPTIONAL = (*_WITHOUT, *_FALLING, "resume")


def reduced(scenario: Scenario, optional: Collection[str], offered: Collection[str]) -> Scenario:
    lacking = set(optional).difference(offered)
    if not lacking:
        return scenario
    if lacking.intersection(scenario.features, {*_FALLING, "schedule"}):
        scenario = _with_another_schedule(scenario, offered)
    if scenario.curve and scenario.curve.kind in lacking and "curve" in optional:
        lacking.add("curve")
    for feature, without in _WITHOUT.items():
        if feature in lacking and feature in scenario.features:
            scenario = without(scenario)
    return scenario


def _with_another_schedule(scenario: Scenario, offered: Collection[str]) -> Scenario:
    """One that the target offers, if it has any."""
    curve = scenario.curve or Curve("linear", length=20)
    for kind in _FALLING:
        if kind in offered and "curve" in offered:
            return scenario.but(curve=curve._replace(kind=kind, boundaries=(1, 2, 7)), schedule=None)
    if "schedule" in offered and curve.unit == UPDATE:
        return scenario.but(curve=None, schedule=Schedule())
    return scenario
