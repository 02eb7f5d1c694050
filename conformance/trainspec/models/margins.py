"""Tells a real difference between two runs from rounding that the training itself has magnified.

Adam turns a gradient that is pure rounding error into full-sized updates, so no fixed tolerance suits every
variable. The margin of each is measured instead, by runs whose weights start a few roundings away.
"""

from __future__ import annotations

from typing import Any, Dict, Mapping, Sequence

import numpy as np

from trainspec.comparison import LOSS, Divergence, worst_entry
from trainspec.scenario import Step
from trainspec.tolerances import Tolerance

# By variable, or None for the loss: how far rounding may have moved it by each step.
Margins = Dict[Any, np.ndarray]

_ROUNDINGS = 4
# Two reruns are a small sample of what rounding can do.
_SAFETY = 8


def nudged(values: Mapping[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    random = np.random.RandomState(seed)
    floats = {name: value for name, value in values.items() if value.dtype.kind == "f"}
    return {
        name: (value * (1 + _ROUNDINGS * np.finfo(value.dtype).eps * random.uniform(-1, 1, value.shape))).astype(
            value.dtype
        )
        for name, value in floats.items()
    }


def _value(step: Step, key: str | None) -> np.ndarray:
    return np.asarray(step.loss if key is None else step.variables[key])


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    finite = np.isfinite(one) & np.isfinite(other)
    return float(np.abs(one[finite] - other[finite]).max(initial=0))


def rounding_margins(trace: Sequence[Step], reruns: Sequence[Sequence[Step]]) -> Margins:
    margins = {}
    for key in [None, *trace[0].variables] if reruns else ():
        if _value(reruns[0][0], key).shape == _value(trace[0], key).shape:
            gaps = [
                [_gap(_value(one, key), _value(other, key)) for one, other in zip(trace, rerun)] for rerun in reruns
            ]
            margins[key] = _SAFETY * np.maximum.accumulate(np.max(gaps, axis=0))
    return margins


def first_beyond_margin(
    expected: Sequence[Step], actual: Sequence[Step], tolerance: Tolerance, margins: Margins
) -> Divergence | None:
    """As `first_divergence`, with each variable's margin added to the tolerance."""
    for at, (wanted, got) in enumerate(zip(expected, actual)):
        for key in [None, *wanted.variables]:
            margin = margins[key][at] if key in margins else 0.0
            widened = tolerance._replace(absolute=tolerance.absolute + margin)
            entry = worst_entry(_value(wanted, key), _value(got, key), widened)
            if entry is not None:
                traces = expected[: len(actual)], actual
                courses = ([float(_value(step, key)[entry]) for step in trace] for trace in traces)
                shown = () if key is None and np.size(wanted.loss) == 1 else entry
                return Divergence(wanted.number, key or LOSS, shown, [step.number for step in actual], *courses)
    return None
