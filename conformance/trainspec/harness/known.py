"""Whether a broken invariant is a fault that the target's deviations file already lists.

An entry with `features` says so itself. Any other names fixed cases, so their runs show which invariants its fault
breaks, and with which features.
"""

from __future__ import annotations

import functools
import unittest
from typing import Collection, Iterator, NamedTuple, Sequence

from trainspec.harness import failures
from trainspec.harness.checker import Checker
from trainspec.harness.deviations import Deviation
from trainspec.harness.dry_runs import Asked, cases_of, dry_run
from trainspec.harness.failures import Failure
from trainspec.harness.invariants.behaviour import ORACLE
from trainspec.harness.invariants.registry import Verdict
from trainspec.harness.parity import Parity
from trainspec.harness.target import Target
from trainspec.spec.jobs import AnyJob, Job
from trainspec.spec.outcomes import ERRORED, FAILED, Unsupported
from trainspec.spec.requirement import catalogue
from trainspec.spec.tiers import BEHAVIOUR, PARITY

# So many cases are run to see whether a fault reaches past the listed ones.
_MOST_UNLISTED = 3


class _Case(NamedTuple):
    """One job of a fixed case, and the entries that list that case."""

    asked: Asked
    traits: frozenset[str]
    listed: Sequence[Deviation]


class Known:
    """`deviations` are those that hold for the target's versions and device."""

    def __init__(self, target: Target, variant: str, deviations: Sequence[Deviation], device: str) -> None:
        self._root, self._variant, self._deviations, self._device = target, variant, deviations, device
        self._target = target.variant(variant) if variant else target
        self._suffix = f"@{variant}" if variant else ""
        self._cases = functools.lru_cache(maxsize=None)(self._cases_of)
        self._broken: dict[int, dict[str, str]] = {}

    def excuses(self, verdict: Verdict, job: AnyJob) -> bool:
        """For a fixed case that is about something else. Some other case is about this invariant, and has no excuse."""
        assert verdict.error
        if self._entry_for(verdict.requirement, failures.describe(verdict.error, None), job.traits):
            return True
        listed = sorted(self._listed(FAILED), key=lambda case: -len(case.traits & job.traits))
        return any(self._breaks(case).get(verdict.requirement) == FAILED for case in listed)

    def explains(self, invariant: str, failure: Failure, needs: Collection[str]) -> Deviation | None:
        """For a failure that a search has shrunk until it `needs` all the features that it has.

        A listed case must have them all, and fail in the same way. An unlisted case that has them must not, and may
        differ from the listed one only in its numbers. Otherwise the listed fault needs something else.
        """
        entry = self._entry_for(invariant, failure, needs)
        if entry:
            return entry

        def shows_it(case: _Case) -> bool:
            return self._breaks(case).get(invariant) == failure.kind

        candidates = (case for case in self._listed(failure.kind) if case.traits.issuperset(needs))
        found = next(filter(shows_it, candidates), None)
        if found is None:
            return None
        if failure.kind == ERRORED:  # Every error is under one requirement, so its words must tell.
            return next((each for each in found.listed if each.expects(ERRORED, failure.message)), None)
        everything = (case for id in catalogue() for case in self._cases(id))
        unlisted = [
            case
            for case in everything
            if not case.listed and invariant in case.asked.invariants and case.traits.issuperset(needs)
        ]
        if not all(found.traits <= case.traits for case in unlisted) or any(map(shows_it, unlisted[:_MOST_UNLISTED])):
            return None
        return found.listed[0]

    def likely_needs(self, invariant: str, failure: Failure, traits: Collection[str]) -> list[frozenset[str]]:
        """The features of the known faults that a failure may be, before it is shrunk. The likeliest come first."""
        entry = self._entry_for(invariant, failure, traits)
        listed = {case.traits for case in self._listed(failure.kind)}
        # A case may have one feature that its fault does not need, such as its optimizer.
        near = [each for each in listed if len(each.difference(traits)) <= min(1, len(each) - 2) or each <= set(traits)]
        near.sort(key=lambda each: (len(each.difference(traits)), -len(each), sorted(each)))
        return [frozenset(entry.features), *near] if entry else near

    def _entry_for(self, invariant: str, failure: Failure, traits: Collection[str]) -> Deviation | None:
        for entry in self._deviations:
            if entry.features and set(entry.features) <= set(traits) and entry.expects(failure.kind, failure.message):
                if entry.covers(invariant, self._suffix):
                    return entry
        return None

    def _listed(self, kind: str) -> Iterator[_Case]:
        for id in sorted({entry.requirement for entry in self._deviations if entry.kind == kind}):
            yield from (case for case in self._cases(id) if any(entry.kind == kind for entry in case.listed))

    def _cases_of(self, requirement: str) -> list[_Case]:
        if catalogue()[requirement].tier not in (BEHAVIOUR, PARITY):
            return []
        if self._variant not in self._root.variants_for(requirement):
            return []
        found = []
        for name, test, parameters in cases_of(requirement):
            listed = [each for each in self._deviations if not each.features]
            listed = [each for each in listed if each.covers(requirement, name + self._suffix)]
            try:
                jobs = dry_run(test, parameters, self._target).jobs
            except Unsupported:
                continue
            found += [_Case(asked, asked.job.traits, listed) for asked in jobs]
        return found

    def _breaks(self, case: _Case) -> dict[str, str]:
        """The kind of failure of each invariant that its job breaks."""
        if id(case) not in self._broken:
            job, asked = case.asked
            broken = self._broken[id(case)] = {}
            try:
                if isinstance(job, Job):
                    verdicts = Checker(self._target, self._device).verdicts(job, asked)
                else:
                    verdicts = Parity(self._target, self._device).verdicts(job, asked)
                broken.update((name, FAILED) for name, error in verdicts if isinstance(error, AssertionError))
            except unittest.SkipTest:
                pass
            except Exception as error:
                broken[ORACLE] = failures.describe(error, None).kind
        return self._broken[id(case)]
