"""The cases of a quick run: few, all supported by the target, and between them using each of its features."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import unittest
import warnings
from fnmatch import fnmatchcase
from typing import Any, Mapping, NamedTuple, Sequence
from unittest import mock

import pytest

from trainspec.harness.checker import Checker
from trainspec.harness.exchange import Case
from trainspec.harness.target import Target
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.scenario import Scenario


class Plan(NamedTuple):
    """By node id. `exchange.Collection` describes the last two."""

    picked: set[str]
    spares: dict[str, list[str]]
    unsupported: dict[str, str]


class _Candidate(NamedTuple):
    node: str
    name: str
    uses: frozenset[str]

    @property
    def is_variant(self) -> bool:
        return "@" in self.name


def plan(target: Target | None, cases: Mapping[pytest.Function, Case], with_slow: bool) -> Plan:
    """`cases` are one target's, in the order of collection. Without a target to ask, no case can be spared."""
    found = Plan(set(), {}, {})
    supported: dict[pytest.Function, list[_Candidate]] = collections.defaultdict(list)
    variant_of = functools.lru_cache(maxsize=None)(lambda name: target.variant(name) if target and name else target)
    for item, case in cases.items():
        try:
            uses = _dry_run(item, variant_of(case.name.partition("@")[2]))
        except Unsupported as lack:
            found.unsupported[item.nodeid] = str(lack).partition(": ")[2]
            continue
        if item.function.quick is not None or with_slow:
            supported[item.function].append(_Candidate(item.nodeid, case.name, uses))
    picked: list[_Candidate] = []
    for test, candidates in supported.items():
        candidates.sort(key=lambda each: each.is_variant)
        own = _pick(candidates, vars(test)["quick"]) if target else candidates
        found.spares[own[0].node] = [each.node for each in candidates if each not in own]
        picked += own
    # What only a variant offers is used once, and not again for each requirement.
    picked = _covering([each for candidates in supported.values() for each in candidates], picked)
    found.picked.update(each.node for each in picked)
    for spares in found.spares.values():
        spares[:] = [node for node in spares if node not in found.picked]
    return found


def _pick(candidates: list[_Candidate], patterns: str | None) -> list[_Candidate]:
    """Of one requirement: the first case that matches each pattern, and then as few as use all that the rest do."""
    matches = ([each for each in candidates if fnmatchcase(each.name, pattern)] for pattern in (patterns or "").split())
    preferred = [found[0] for found in matches if found] or candidates[:1]
    if patterns is None:
        return preferred
    return _covering([each for each in candidates if not each.is_variant], preferred)


def _covering(candidates: Sequence[_Candidate], picked: Sequence[_Candidate]) -> list[_Candidate]:
    picked = list(picked)
    missing = {name for each in candidates for name in each.uses}.difference(*(each.uses for each in picked))
    while missing:
        picked.append(max(candidates, key=lambda each: len(each.uses & missing)))
        missing -= picked[-1].uses
    return picked


def _dry_run(item: pytest.Function, target: Target | None) -> frozenset[str]:
    """What a case would ask of the target, found without training. Raises `Unsupported` as the case would."""
    if target is None or "checker" not in item.fixturenames:
        return frozenset()
    checker = _DryChecker(target)
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    arguments = {name: parameters.get(name, checker) for name in item._fixtureinfo.argnames}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            item.function(**arguments)
        except Unsupported:
            raise
        except (Exception, unittest.SkipTest):
            pass  # It has come to look at the results, and there are none.
    return frozenset(checker.uses)


class _DryChecker(Checker):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.uses: set[str] = set()

    def needs(self, *features: str, **dialect: Any) -> None:
        super().needs(*features, **dialect)
        self.uses.update(features)

    def _trace(self, legs: Sequence[tuple[Scenario, int | None]], new_process: bool) -> Any:
        for scenario, _ in legs:
            self.uses.update(_choices(scenario))
        return mock.MagicMock(scenario=legs[0][0])

    def _hold(self, *_: Any) -> None:
        """There is no trace to hold against the oracle."""


def _choices(scenario: Scenario) -> list[str]:
    """What is no feature, and still takes a trainer through other code."""
    found = [f"optimizer {scenario.optimizer.name}"]
    if scenario.schedule:
        found += [scenario.schedule.kind, f"staircase {scenario.schedule.staircase}"]
    if scenario.validation:
        found.append(f"mode {scenario.validation.mode}")
    return found
