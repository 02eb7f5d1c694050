"""Compares values and traces, and words the first difference."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from trainspec.scenario import Step
from trainspec.tolerances import ONE_STEP, Tolerance

LOSS = "loss"


class Divergence(NamedTuple):
    """Where two traces first differ, and that one entry's course over all the steps, for a plot."""

    step: int
    variable: str
    entry: tuple[int, ...]
    steps: list[int]
    expected: list[float]
    actual: list[float]

    def __str__(self) -> str:
        at = self.steps.index(self.step)
        where = f"{self.variable}{list(self.entry)}" if self.entry else self.variable
        values = f"expected {self.expected[at]:.9g}, got {self.actual[at]:.9g}"
        return f"First difference at step {self.step}, in {where}: {values}."


class TraceMismatch(AssertionError):
    def __init__(self, divergence: Divergence, note: str = "") -> None:
        super().__init__(f"{divergence} {note}".strip())
        self.divergence = divergence


def worst_entry(expected: Any, actual: Any, tolerance: Tolerance) -> tuple[int, ...] | None:
    """The index of the entry furthest out of tolerance, or None if all agree. NaN agrees with NaN alone."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    allowed = tolerance.absolute + tolerance.relative * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(invalid="ignore"):
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        error = np.where(same, 0, np.abs(expected - actual))
        error = np.where(np.isnan(error), np.inf, error)
    if not (error > allowed).any():
        return None
    return tuple(int(index) for index in np.unravel_index(error.argmax(), error.shape))


def first_divergence(expected: Sequence[Step], actual: Sequence[Step], tolerance: Tolerance) -> Divergence | None:
    """Compare traces of the same steps and shapes: at each step the loss, which comes first, then the variables."""

    def value(step: Step, name: str | None) -> Any:
        return np.asarray(step.loss if name is None else step.variables[name])

    for wanted, got in zip(expected, actual):
        for name in [None, *wanted.variables]:
            entry = worst_entry(value(wanted, name), value(got, name), tolerance)
            if entry is not None:
                courses = ([float(value(step, name)[entry]) for step in trace] for trace in (expected, actual))
                return Divergence(wanted.number, name or LOSS, entry, [step.number for step in expected], *courses)
    return None


def assert_same_trace(expected: Sequence[Step], actual: Sequence[Step], tolerance: Tolerance) -> None:
    __tracebackhide__ = True
    numbers = [[step.number for step in trace] for trace in (expected, actual)]
    assert numbers[0] == numbers[1], f"Expected the steps {numbers[0]}, got {numbers[1]}."
    divergence = first_divergence(expected, actual, tolerance)
    if divergence:
        raise TraceMismatch(divergence)


def assert_close(actual: Any, expected: Any, what: str = "the value", tolerance: Tolerance = ONE_STEP) -> None:
    """Compare arrays, or dicts of them by name."""
    __tracebackhide__ = True
    if isinstance(expected, dict):
        assert set(actual) == set(expected), f"{what}: expected {sorted(expected)}, got {sorted(actual)}."
        for name in expected:
            assert_close(actual[name], expected[name], f"{what}, {name}", tolerance)
        return
    assert actual is not None, f"{what}: expected {expected}, got None."
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{what}: expected shape {expected.shape}, got {actual.shape}."
    entry = worst_entry(expected, actual, tolerance)
    assert entry is None, f"{what}{list(entry) or ''}: expected {expected[entry]:.9g}, got {actual[entry]:.9g}."
