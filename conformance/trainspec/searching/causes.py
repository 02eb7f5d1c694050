"""The distinct causes that a search has found."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from trainspec.harness.failures import Failure
from trainspec.searching.examiner import Domain, Symptom
from trainspec.searching.options import Plan


class Finding(NamedTuple):
    """A scenario that fails.

    Attributes:
        space: Its domain's index.
        needs: The names of its options. It passes without any one of them, unless there is a `caveat`.
        reason: That of the known deviation that it is, or "".
        source: A pytest module that shows it.
    """

    space: int
    plan: Plan
    needs: Sequence[str]
    symptom: Symptom
    failure: Failure
    reason: str = ""
    source: str = ""
    caveat: str = ""


class Cause(NamedTuple):
    """Findings whose needs are of the same kinds, and differ only in their optimizer, say. The simplest comes first."""

    variant: str
    findings: list[Finding]


class Causes:
    def __init__(self, domains: Sequence[Domain]) -> None:
        self._domains = domains
        self.findings: list[Finding] = []

    def _kinds(self, finding: Finding) -> frozenset[str]:
        return self._domains[finding.space].options.kinds_of(finding.needs)

    def _alike(self, space: int, symptom: Symptom) -> list[Finding]:
        variant = self._domains[space].variant
        return [one for one in self.findings if one.symptom == symptom and self._domains[one.space].variant == variant]

    def explaining(self, space: int, plan: Plan, symptom: Symptom) -> list[str] | None:
        """The options of the plan by which a cause that has been found gives this symptom, if one does."""
        options, alike = self._domains[space].options, self._alike(space, symptom)
        for finding in alike:
            # The alternatives of a new cause need not be tried in every combination. Those of a known one must be.
            others = [one for one in alike if self._kinds(one) == self._kinds(finding) and not one.reason]
            seen = {name for one in ([finding] if finding.reason else others) for name in one.needs}
            present = [name for name in options.names_in(plan) if name in seen]
            if options.kinds_of(present) == self._kinds(finding):
                return present
        return None

    def distinct(self) -> Iterator[Cause]:
        """Known deviations apart from the rest. A finding that needs more than another with its symptom is left out."""
        merged: dict[object, list[Finding]] = {}
        for one in sorted(self.findings, key=self._order):
            if not any(set(other.needs) < set(one.needs) for other in self._alike(one.space, one.symptom)):
                # What could not be shrunk has no needs to go by.
                identity = one.symptom if one.caveat else self._kinds(one)
                merged.setdefault((self._domains[one.space].variant, identity, one.reason), []).append(one)
        return (Cause(self._domains[each[0].space].variant, each) for each in merged.values())

    def _order(self, finding: Finding) -> tuple[int, int, list[int]]:
        names = list(self._domains[finding.space].options.by_name)
        return len(finding.needs), finding.space, [names.index(name) for name in finding.needs]
