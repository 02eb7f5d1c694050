"""The cases of a quick run: few, all supported by the target, and between them using each feature and value."""

from __future__ import annotations

import collections
import functools
from fnmatch import fnmatchcase
from typing import Callable, Mapping, NamedTuple, Sequence

import pytest

from trainspec.harness.dry_runs import dry_run
from trainspec.harness.exchange import Case
from trainspec.harness.results import CaseResult
from trainspec.harness.target import Target
from trainspec.spec.outcomes import NOT_RUN, UNSUPPORTED, Unsupported
from trainspec.spec.requirement import catalogue
from trainspec.spec.tiers import API


class Plan(NamedTuple):
    """`picked` are node ids. `exchange.Collection` describes the rest."""

    picked: set[str]
    spares: dict[str, list[str]]
    left_out: list[CaseResult]


class _Candidate(NamedTuple):
    """`values` are those of its parameters, which are the words of its name."""

    node: str
    name: str
    features: frozenset[str]
    values: frozenset[str]

    @property
    def uses(self) -> frozenset[str]:
        return self.features | self.values

    def likeness(self, other: _Candidate) -> int:
        return len(self.uses & other.uses)

    @property
    def is_variant(self) -> bool:
        return "@" in self.name


def plan(target: Target | None, cases: Mapping[pytest.Function, Case], with_slow: bool) -> Plan:
    """`cases` are one target's, in the order of collection. With no target to ask, it picks all that are not slow."""
    left_out, slow = [], set()
    by_test: dict[object, list[_Candidate]] = collections.defaultdict(list)
    variant_of = functools.lru_cache(maxsize=None)(lambda name: target.variant(name) if target and name else target)
    for item, case in cases.items():
        name, _, variant = case.name.partition("@")
        tried, parameters = variant_of(variant), item.callspec.params if hasattr(item, "callspec") else {}
        try:
            features = dry_run(item.function, parameters, tried).features if tried else frozenset()
        except Unsupported as lack:
            left_out.append(CaseResult(case.requirement, case.name, UNSUPPORTED, message=lack.reason))
            continue
        # The API tier has too many cases, and too slow ones, for each value to get its own.
        values = name.split("-") if catalogue()[case.requirement].tier != API else []
        if item.function.quick is not None or with_slow:
            by_test[item.function].append(_Candidate(item.nodeid, case.name, features, frozenset(values)))
        else:
            slow.add(case.requirement)
    left_out += [CaseResult(id, "", NOT_RUN, message="what a quick run leaves out") for id in slow]
    picked: list[_Candidate] = []
    alternatives = collections.defaultdict(list)
    for test, candidates in by_test.items():
        candidates.sort(key=lambda each: each.is_variant)
        own = _pick(candidates, vars(test)["quick"]) if target else candidates
        for each in candidates:
            # It is a spare of the one pick that is most like it.
            alternatives[max(own, key=each.likeness).node].append(each)
        picked += own
    # What only a variant offers is used once, and not again for each requirement.
    everything = [each for candidates in by_test.values() for each in candidates]
    nodes = {each.node for each in _covering(everything, picked, lambda each: each.features)}
    spares = {node: [each.node for each in others if each.node not in nodes] for node, others in alternatives.items()}
    return Plan(nodes, spares, left_out)


def _pick(candidates: list[_Candidate], patterns: str | None) -> list[_Candidate]:
    """Of one requirement: the first case that matches each pattern, and then as few as use all that the rest do."""
    matches = ([each for each in candidates if fnmatchcase(each.name, pattern)] for pattern in (patterns or "").split())
    preferred = [found[0] for found in matches if found] or candidates[:1]
    if patterns is None:
        return preferred
    own = [each for each in candidates if not each.is_variant] or candidates
    return _covering(own, preferred, lambda each: each.uses)


def _covering(
    candidates: Sequence[_Candidate], picked: Sequence[_Candidate], uses: Callable[[_Candidate], frozenset[str]]
) -> list[_Candidate]:
    picked = list(picked)
    missing = {name for each in candidates for name in uses(each)}.difference(*map(uses, picked))
    while missing:
        picked.append(max(candidates, key=lambda each: len(uses(each) & missing)))
        missing -= uses(picked[-1])
    return picked
