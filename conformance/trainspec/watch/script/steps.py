"""Holds the updates of two runs against each other, in the order in which a step goes."""

from __future__ import annotations

import collections
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from trainspec.watch.inside.events import CLIPPING, SCHEDULER, Clipped, Settings, Update, Value
from trainspec.watch.inside.summaries import NORM
from trainspec.watch.script.run import Run

START, DATA, RATE, LOSS, GRADIENT, UPDATE, STATE = "start", "data", "rate", "loss", "gradient", "update", "state"
# The share by which two right computations in float32 may differ, when they start alike.
_FLOORS = {START: 1e-5, DATA: 1e-5, RATE: 1e-6, LOSS: 2e-5, GRADIENT: 2e-4, UPDATE: 2e-4, STATE: 2e-5}
_ROUNDING = 2.0**-22
# A tensor's gradient that is this small beside the largest may be nothing but rounding.
_NEGLIGIBLE = 1e-3
Tensors = Mapping[str, np.ndarray]


class Moment(NamedTuple):
    """One update. `step` counts those of its optimizer, and `parts` holds the tensors of each kind, as summaries."""

    optimizer: str
    step: int
    parts: Mapping[str, Tensors]
    chance: Mapping[str, int]
    settings: Sequence[Settings] = ()


class Gap(NamedTuple):
    """`share` is the difference over the tensor's size. `floor` is what rounding in this step alone explains."""

    kind: str
    name: str
    share: float
    floor: float


def moments(run: Run) -> list[Moment]:
    found = []
    counts: collections.Counter[str] = collections.Counter()
    for update, clipping in zip(run.updates, _clipping(run)):
        counts[update.optimizer] += 1
        batches = [one.rows for one in run.passes_of(update) if one.rows]
        loss = run.loss_of(update)
        parts = {
            START: {name: update.before[name] for name in update.weights if name in update.before},
            # Summed, so that a batch equals its micro-batches.
            DATA: {"the batch": _with_norm(sum(rows.sums for rows in batches))} if batches else {},
            RATE: {"the rate": _with_norm(np.array([min(update.rates), max(update.rates)]))} if update.rates else {},
            LOSS: {"the loss": _with_norm(np.array([loss]))} if loss is not None else {},
            GRADIENT: update.gradients,
            UPDATE: update.weights,
            STATE: update.buffers,
        }
        schedulers = [one.owners[0].partition(" ")[0] for one in update.settings if one.kind == SCHEDULER]
        settings = [
            *update.settings,
            Settings(CLIPPING, ["clipping"], clipping),
            Settings(SCHEDULER, ["the schedule"], {"the scheduler": ", ".join(schedulers) or "None"}),
        ]
        found.append(Moment(update.optimizer, counts[update.optimizer], parts, update.chance, settings))
    return found


def _clipping(run: Run) -> Iterator[dict[str, Value]]:
    """That before each update. An infinite limit only measures the norm."""
    is_clipped = any(np.isfinite(event.limit) for event in run.all(Clipped))
    values: dict[str, Value] = {}
    for event in run.events:
        if isinstance(event, Clipped) and np.isfinite(event.limit):
            values = {"the limit": event.limit}
            if event.measure:
                values["what is limited"] = event.measure
        elif isinstance(event, Update):
            yield values if is_clipped else {"the limit": "None"}
            values = {}


def _with_norm(values: Any) -> np.ndarray:
    return np.array([np.linalg.norm(values), *values])


def share(one: np.ndarray, other: np.ndarray, least_size: float = 0.0) -> float:
    if np.array_equal(one, other) or (one.shape == other.shape and np.allclose(one, other, 0, 0, equal_nan=True)):
        return 0.0
    if one.shape != other.shape or not np.isfinite([one, other]).all():
        return float("inf")
    return float(np.linalg.norm(one - other) / np.max([np.linalg.norm(one), np.linalg.norm(other), least_size]))


def gaps(one: Moment, other: Moment) -> Iterator[Gap]:
    """Of the tensors that both have. The start counts only in the first step: after that it is the last update's."""
    for kind, floor in _FLOORS.items():
        ours, theirs = one.parts[kind], other.parts[kind]
        largest = max((float(np.linalg.norm(value)) for value in ours.values()), default=0.0)
        for name in (name for name in ours if name in theirs) if kind != START or one.step == 1 else ():
            if kind == UPDATE and name in one.parts[START] and name in other.parts[START]:
                yield _update_gap(name, one, other)
            else:
                least_size = _NEGLIGIBLE * largest if kind in (GRADIENT, STATE) else 0.0
                yield Gap(kind, name, share(ours[name], theirs[name], least_size), floor)


def _update_gap(name: str, one: Moment, other: Moment) -> Gap:
    """By the change that it made, which would be lost in a large weight."""
    with np.errstate(all="ignore"):
        ours, theirs = ((moment.parts[UPDATE][name] - moment.parts[START][name])[NORM + 1 :] for moment in (one, other))
        size = max(np.linalg.norm(ours), np.linalg.norm(theirs))
        rounding = _ROUNDING * np.linalg.norm(one.parts[UPDATE][name][NORM + 1 :]) / size if size else 0.0
    return Gap(UPDATE, name, share(ours, theirs), _FLOORS[UPDATE] + float(np.nan_to_num(rounding)))


def renamed(course: Sequence[Moment], names: Mapping[str, str]) -> list[Moment]:
    return [
        moment._replace(
            parts={kind: {names.get(n, n): v for n, v in part.items()} for kind, part in moment.parts.items()},
            settings=[one._replace(owners=[names.get(n, n) for n in one.owners]) for one in moment.settings],
        )
        for moment in course
    ]
