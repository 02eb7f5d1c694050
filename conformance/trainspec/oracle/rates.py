"""Learning rate schedules."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import numpy as np

from trainspec.spec.errors import check_name
from trainspec.spec.scenario import Schedule
from trainspec.spec.settings import Curve

# The factor on the learning rate, from the decay rate and the number of periods.
_DECAYS: dict[str, Callable[[float, float], float]] = {
    "exponential_decay": lambda decay, periods: decay**periods,
    "natural_exp_decay": lambda decay, periods: math.exp(-decay * periods),
    "inverse_time_decay": lambda decay, periods: 1 / (1 + decay * periods),
}


def rate_at(lr: float, schedule: Schedule | None, finished_steps: int) -> float:
    if schedule is None:
        return lr
    check_name("schedule", schedule.kind, _DECAYS)
    capped = finished_steps if schedule.stop is None else min(finished_steps, schedule.stop)
    steps = max(capped - schedule.start, 0)
    periods = steps // schedule.decay_steps if schedule.staircase else steps / schedule.decay_steps
    return max(lr * _DECAYS[schedule.kind](schedule.decay_rate, periods), schedule.floor or 0)


def _falling(shape: Callable[[Curve, float], float]) -> Callable[[Curve, int], float]:
    return lambda curve, at: curve.end + (1 - curve.end) * shape(curve, min(at / curve.length, 1))


_cosine = _falling(lambda curve, part: (1 + math.cos(math.pi * part)) / 2)


def _restarts(curve: Curve, at: int) -> float:
    later = curve._replace(length=curve.length * curve.growth)
    return _cosine(curve, at) if at < curve.length else _restarts(later, at - curve.length)


def _interpolated(curve: Curve, at: int) -> float:
    points = {0: 1.0, **{boundary: curve.factor**n for n, boundary in enumerate(curve.boundaries, 1)}}
    return float(np.interp(at, list(points), list(points.values())))


_CURVES: dict[str, Callable[[Curve, int], float]] = {
    "constant": lambda curve, at: 1.0,
    "linear": _falling(lambda curve, part: 1 - part),
    "polynomial": _falling(lambda curve, part: (1 - part) ** curve.power),
    "cosine": _cosine,
    "cosine_restarts": _restarts,
    "piecewise": lambda curve, at: curve.factor ** sum(boundary <= at for boundary in curve.boundaries),
    "interpolated": _interpolated,
}


def factor_at(curve: Curve, finished: int, costs: Sequence[float] = ()) -> float:
    """`costs` are the metrics of the validations so far, signed so that lower is better."""
    if finished < curve.warmup:
        return finished / curve.warmup
    if curve.kind == "plateau":
        best, waited, reductions = math.inf, 0, 0
        for cost in costs:
            best, waited = (cost, 0) if cost < best else (best, waited + 1)
            waited, reductions = (0, reductions + 1) if waited == curve.patience else (waited, reductions)
        return curve.factor**reductions
    check_name("curve", curve.kind, _CURVES)
    return _CURVES[curve.kind](curve, finished - curve.warmup)
