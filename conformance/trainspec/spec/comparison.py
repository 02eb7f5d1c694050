"""Compares values and traces, and words the first difference."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from trainspec.spec.events import Step
from trainspec.spec.tolerances import ONE_STEP, Tolerance

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

LOSS = "loss"
# By variable, or None for the loss: a number for each step.
Margins = Mapping[Optional[str], np.ndarray]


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
        expected, actual = self.expected[at], self.actual[at]
        digits = 17 if f"{expected:.9g}" == f"{actual:.9g}" else 9
        values = f"expected {expected:.{digits}g}, got {actual:.{digits}g}"
        return f"First difference at step {self.step}, in {where}: {values}."


class TraceMismatch(AssertionError):
    """A run's steps differ from the oracle's, or from another run's.

    Attributes:
        divergence: The `step`, `variable` and `entry` of the first difference, with that entry's values at each step.
        cause: A sentence on the mistake that explains it, or "".
    """

    def __init__(self, divergence: Divergence, note: str = "", cause: str = "") -> None:
        difference = f"{divergence} {note}".strip()
        super().__init__(f"{difference}\n{cause}" if cause else difference)
        self.divergence, self.cause = divergence, cause


def worst_entry(expected: ArrayLike, actual: ArrayLike, tolerance: Tolerance) -> tuple[int, ...] | None:
    """The index of the entry furthest out of tolerance, or None if all agree. NaN agrees with NaN alone."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    if (expected == actual).all():
        return None
    allowed = tolerance.absolute + tolerance.relative * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(invalid="ignore"):
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        error = np.where(same, 0, np.abs(expected - actual))
        error = np.where(np.isnan(error), np.inf, error)
    if not (error > allowed).any():
        return None
    return tuple(int(index) for index in np.unravel_index(error.argmax(), error.shape))


def first_divergence(
    expected: Sequence[Step], actual: Sequence[Step], tolerance: Tolerance, margins: Margins | None = None
) -> Divergence | None:
    """Compare traces: at each step its number, names and shapes, then the loss, then the variables.

    Args:
        margins: Added to the absolute tolerance.
    """
    pairs = list(itertools.takewhile(lambda pair: not _misfit(*pair), zip(expected, actual)))
    for at, (wanted, got) in enumerate(pairs):
        for name in [None, *wanted.variables]:
            margin = margins[name][at] if margins and name in margins else 0.0
            allowed = Tolerance(tolerance.relative, tolerance.absolute + margin)
            entry = worst_entry(_value(wanted, name), _value(got, name), allowed)
            if entry is not None:
                return divergence_at(pairs, at, name, entry)
    at = len(pairs)
    if at == len(expected) == len(actual):
        return None
    number = (expected if at < len(expected) else actual)[at].number
    misfit = _misfit(expected[at], actual[at]) if at < min(len(expected), len(actual)) else None
    what, wanted_count, count = misfit or ("the number of steps", len(expected), len(actual))
    return Divergence(number, what, (), [number], [wanted_count], [count])


def divergence_at(pairs: Sequence[tuple[Step, Step]], at: int, name: str | None, entry: tuple[int, ...]) -> Divergence:
    """One entry's course through pairs of an expected and an actual step, marked at the pair `at`."""
    marked = pairs[at][0]
    shape = _value(marked, name).shape
    alike = [p for p in pairs if (name is None or name in p[0].variables) and _value(p[0], name).shape == shape]
    courses = ([float(_value(step, name)[entry]) for step in trace] for trace in zip(*alike))
    shown = () if name is None and np.size(marked.loss) == 1 else entry
    return Divergence(marked.number, name or LOSS, shown, [step.number for step, _ in alike], *courses)


def _value(step: Step, name: str | None) -> np.ndarray:
    return np.asarray(step.loss if name is None else step.variables[name])


def _misfit(wanted: Step, got: Step) -> tuple[str, int, int] | None:
    """What keeps two steps from being compared entry by entry, as a count and its value in each."""
    if wanted.number != got.number:
        return "the step's number", wanted.number, got.number
    for name in sorted(set(wanted.variables) ^ set(got.variables)):
        return f"the number of variables called {name}", int(name in wanted.variables), int(name in got.variables)
    for key in [None, *wanted.variables]:
        one, other = _value(wanted, key).shape, _value(got, key).shape
        if len(one) != len(other):
            return f"the number of axes of {key or LOSS}", len(one), len(other)
        for axis, lengths in enumerate(zip(one, other)):
            if lengths[0] != lengths[1]:
                return f"the length of axis {axis} of {key or LOSS}", lengths[0], lengths[1]
    return None


def assert_same_trace(expected: Sequence[Step], actual: Sequence[Step], tolerance: Tolerance) -> None:
    __tracebackhide__ = True
    numbers = [[step.number for step in trace] for trace in (expected, actual)]
    assert numbers[0] == numbers[1], f"Expected the steps {numbers[0]}, got {numbers[1]}."
    divergence = first_divergence(expected, actual, tolerance)
    if divergence:
        raise TraceMismatch(divergence)


def assert_close(actual: object, expected: object, what: str = "the value", tolerance: Tolerance = ONE_STEP) -> None:
    """Compare arrays, or dicts of them by name."""
    __tracebackhide__ = True
    if isinstance(expected, dict):
        assert isinstance(actual, Mapping), f"{what}: expected {sorted(expected)}, got {actual}."
        assert set(actual) == set(expected), f"{what}: expected {sorted(expected)}, got {sorted(actual)}."
        for name in expected:
            assert_close(actual[name], expected[name], f"{what}, {name}", tolerance)
        return
    assert actual is not None, f"{what}: expected {expected}, got None."
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{what}: expected shape {expected.shape}, got {actual.shape}."
    entry = worst_entry(expected, actual, tolerance)
    assert entry is None, f"{what}{list(entry) or ''}: expected {expected[entry]:.9g}, got {actual[entry]:.9g}."
