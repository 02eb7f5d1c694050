"""Learns what a case would ask of a target, by running it on a checker that trains nothing."""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
import unittest
import warnings
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence
from unittest import mock

import pytest

from trainspec.harness.abilities import Abilities
from trainspec.harness.checker import Checker
from trainspec.harness.collection import import_from_suite
from trainspec.harness.parity import Parity
from trainspec.harness.stream_reader import StreamReader
from trainspec.harness.target import Target
from trainspec.spec.dialects import DialectValue
from trainspec.spec.jobs import Job
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.recipes import Outcome, Recipe, RecipeJob
from trainspec.spec.requirement import catalogue
from trainspec.spec.streams import Stream
from trainspec.spec.traces import Trace


class Asked(NamedTuple):
    """A job of a case, with the ids of the invariants that the case is about."""

    job: Job | RecipeJob
    invariants: Sequence[str]


class DryRun(NamedTuple):
    """What a case uses, up to where it first looks at a result."""

    features: frozenset[str] = frozenset()
    jobs: Sequence[Asked] = ()


def dry_run(test: Callable[..., object], parameters: Mapping[str, object], target: Target) -> DryRun:
    """Raises `Unsupported` as the case would."""
    names = inspect.signature(test).parameters
    kinds = [kind for fixture, kind in _DRY.items() if fixture in names]
    if not kinds:
        return DryRun()
    checker = kinds[0](target)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            test(**{name: parameters.get(name, checker) for name in names})
        except Unsupported:
            raise
        except (Exception, unittest.SkipTest):
            pass  # It has come to look at the results, and there are none.
    return DryRun(frozenset(checker.uses), checker.jobs)


def cases_of(requirement: str) -> Iterator[tuple[str, Callable[..., object], dict[str, object]]]:
    """Each case's name as pytest gives it, with its test and its parameters."""
    module = import_from_suite(catalogue()[requirement].path)
    (test,) = (each for each in vars(module).values() if getattr(each, "requirement_id", None) == requirement)
    axes = [list(_rows_of(mark)) for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    for rows in itertools.product(*axes):
        yield "-".join(name for name, _ in rows), test, {k: v for _, values in rows for k, v in values.items()}


def _rows_of(mark: pytest.Mark) -> Iterator[tuple[str, dict[str, object]]]:
    names, rows = mark.args
    ids = mark.kwargs.get("ids", str)
    for index, row in enumerate(rows):
        values = {names: row} if isinstance(names, str) else dict(zip(names, row))
        yield "-".join(map(ids, values.values())) if callable(ids) else ids[index], values


class _Dry(Abilities):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.uses: set[str] = set()
        self.jobs: list[Asked] = []

    def needs(self, *features: str, **dialect: DialectValue) -> None:
        super().needs(*features, **dialect)
        self.uses.update(features)


class _DryChecker(_Dry, Checker):
    def _checked(self, job: Job, new_process: bool, asked: Sequence[str] = ()) -> Trace:
        self.needs(*job.features)
        self.jobs.append(Asked(job, asked))
        return mock.MagicMock(scenario=job.scenario)

    _conforming = _checked


class _DryParity(_Dry, Parity):
    def conforms(self, *segments: Recipe, to: str = "") -> None:
        self.jobs.append(Asked(RecipeJob(segments), to.split()))
        super().conforms(*segments, to=to)

    def _train(self, segments: list[Recipe]) -> Outcome:
        self.jobs.append(Asked(RecipeJob(segments), ()))
        return mock.MagicMock()


class _DryReader(_Dry, StreamReader):
    def _read(self, segments: list[Stream]) -> list[list[int]]:
        return mock.MagicMock()


# By the name of the fixture that each stands in for.
_DRY: dict[str, type[_Dry]] = {"checker": _DryChecker, "parity": _DryParity, "reader": _DryReader}
