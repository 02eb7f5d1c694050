"""Compares two updates' hyperparameters and counters, whose effect may be too small or too late to see."""

from __future__ import annotations

import itertools
import math
from typing import Iterator, NamedTuple, Sequence

from trainspec.watch.events import Forecast, Settings, Value

_ROUNDING = 1e-6


class Change(NamedTuple):
    """`kind` is that of `Settings`. It `matters` unless a scheduler will give the same learning rates all the same."""

    kind: str
    owner: str
    key: str
    was: Value
    now: Value
    matters: bool

    def __str__(self) -> str:
        was, now = (f"{value:.9g}" if isinstance(value, float) else value for value in (self.was, self.now))
        return f"{self.key} is {now}, not {was}"


def changes(old: Sequence[Settings], new: Sequence[Settings], tolerance: float = 0.0) -> Iterator[Change]:
    """Of what both have: a framework's next release may add a hyperparameter."""
    earlier = {(settings.kind, owner): settings for settings in old for owner in settings.owners}
    for settings in new:
        for owner in settings.owners:
            before = earlier.get((settings.kind, owner))
            if before is None or (before.values, before.forecast) == (settings.values, settings.forecast):
                continue
            apart = _first_apart(before.forecast, settings.forecast, tolerance)
            matters = bool(apart) or not (before.forecast and settings.forecast)
            for key, value in settings.values.items():
                if not _are_equal(before.values.get(key, value), value, tolerance):
                    yield Change(settings.kind, owner, key, before.values[key], value, matters)
            if apart:
                distance, was, now = apart
                yield Change(settings.kind, owner, f"its value {distance} of its steps later", was, now, True)


def measured(updates: Sequence[Sequence[Settings]]) -> set[tuple[str, str]]:
    """The kinds and keys that may hold a measurement, such as a best loss: fractions that vary over the run."""
    seen: dict[tuple[str, str, str], set[Value]] = {}
    for settings in itertools.chain.from_iterable(updates):
        for key, value in settings.values.items():
            seen.setdefault((settings.kind, key, "".join(settings.owners[:1])), set()).add(value)
    return {
        (kind, key)
        for (kind, key, _), values in seen.items()
        if len(values) > 1 and any(isinstance(value, float) and not value.is_integer() for value in values)
    }


def _first_apart(one: Forecast | None, other: Forecast | None, tolerance: float) -> tuple[int, Value, Value] | None:
    """The first distance at which two schedules differ, and their values. Each holds a value until its next sample."""
    was = now = None
    if one and other:
        for distance in sorted({*one, *other}):
            was, now = one.get(distance, was), other.get(distance, now)
            if not _are_equal(was, now, tolerance):
                return distance, "None" if was is None else was, "None" if now is None else now
    return None


def _are_equal(one: Value | None, other: Value | None, tolerance: float) -> bool:
    if isinstance(one, float) and isinstance(other, float) and not math.isnan(one):
        return math.isclose(one, other, rel_tol=max(tolerance, _ROUNDING))
    return str(one) == str(other)
