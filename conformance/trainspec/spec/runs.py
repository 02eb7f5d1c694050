"""Holds two runs with `data` against each other."""

from __future__ import annotations

import functools
import operator
from typing import Collection, Sequence

import numpy as np

from trainspec.spec.comparison import TraceMismatch, first_divergence
from trainspec.spec.diagnosis import kind_of_update, miscounted, place_of
from trainspec.spec.events import Step
from trainspec.spec.tolerances import EXACT, ROUNDING, Tolerance
from trainspec.spec.traces import Trace

# The fields of a `Batch` that hold random samples.
_SAMPLES = {"kept": "dropout mask", "noise": "augmentation"}


def assert_same_updates(expected: Trace, actual: Trace, tolerance: Tolerance = ROUNDING) -> None:
    __tracebackhide__ = True
    found = first_divergence(expected.steps, actual.steps, tolerance)
    if found:
        place = place_of(actual, lambda event: isinstance(event, Step) and event.number == found.step)
        kind = kind_of_update(found, expected.steps, actual.steps, actual.scenario.problem.initial)
        raise TraceMismatch(found, f"{place} {kind}".strip())


def assert_same_batches(expected: Trace, actual: Trace, samples: Collection[str] = tuple(_SAMPLES)) -> None:
    """The same examples in the same order, and the same random samples."""
    __tracebackhide__ = True
    for number, (wanted, got) in enumerate(zip(expected.orders, actual.orders), 1):
        is_comparable = len(set(wanted)) == len(wanted)  # Padding may repeat an example.
        assert not (is_comparable and miscounted(got, wanted)), f"In epoch {number}, {miscounted(got, wanted)}."
    for number, (one, other) in enumerate(zip(expected.batches, actual.batches), 1):
        place = functools.partial(place_of, actual, functools.partial(operator.is_, other))
        assert one.rows == other.rows, f"Micro-batch {number} held the examples {other.rows}, not {one.rows}. {place()}"
        for field in samples:
            is_same = np.array_equal(np.asarray(getattr(one, field)), np.asarray(getattr(other, field)))
            assert is_same, f"Micro-batch {number} drew another {_SAMPLES[field]}. {place()}"
    lengths = [list(map(len, trace.epochs)) for trace in (expected, actual)]
    assert lengths[0] == lengths[1], wrong_epochs(lengths[0], actual)


def wrong_epochs(expected: Sequence[int], actual: Trace) -> str:
    held = list(map(len, actual.epochs))
    text = f"The epochs should hold {list(expected)} micro-batches, and held {held}."
    if actual.resumes and len(held) != len(expected):
        slip = "repeat" if len(held) > len(expected) else "skip"
        text += f" The run was resumed: check that a resume does not {slip} an epoch."
    return text


def assert_same_run(expected: Trace, actual: Trace) -> None:
    """To the bit."""
    __tracebackhide__ = True
    assert_same_batches(expected, actual)
    assert_same_updates(expected, actual, EXACT)
