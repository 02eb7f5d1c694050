"""Judges one target's cases against its known deviations, and gathers its results."""

from __future__ import annotations

import argparse
import collections
import contextlib
from typing import Collection, Iterator

from trainspec.harness.deviations import Deviation, is_built_in, load_deviations
from trainspec.harness.exchange import TargetInfo
from trainspec.harness.failures import Failure
from trainspec.harness.inputs import PastLimit
from trainspec.harness.options import device_of
from trainspec.harness.regex_limit import regex_limit
from trainspec.harness.results import CaseResult, Results
from trainspec.spec.dialects import EXCUSED_BY
from trainspec.spec.errors import UsageError
from trainspec.spec.outcomes import DEVIATION, ERRORED, FAILED, KINDS, NOT_RUN, PASSED, UNSUPPORTED, lacking_in
from trainspec.spec.requirement import catalogue


def deviations_of(target: TargetInfo, device: str, listed: list[Deviation] | None = None) -> list[Deviation]:
    """Those of its file, or of `listed`, that hold for its versions and its model on this device."""
    if listed is None:
        listed = load_deviations(target.deviations) if target.deviations else []
    return [each for each in listed if each.holds_for(target.versions, device, target.model_type)]


class Judge:
    """Its methods raise `UsageError` if a deviation's pattern takes too long to match."""

    def __init__(self, target: TargetInfo, options: argparse.Namespace) -> None:
        self.target = target
        self._options = options
        self._all_deviations = load_deviations(target.deviations) if target.deviations else []
        holding = deviations_of(target, device_of(options), self._all_deviations)
        self._deviations = [each for each in holding if not each.features]
        # A user cannot edit our files, so an upstream fix must not fail their run.
        self._is_strict = options.trainspec_strict_deviations or not (
            target.deviations and is_built_in(target.deviations)
        )
        self._cases: dict[tuple[str, str], CaseResult] = {}
        self._notes: set[str] = set()

    def add(self, result: CaseResult) -> None:
        """A case's failure stands, whatever its teardown does."""
        earlier = self._cases.get((result.requirement, result.case))
        if earlier is None or earlier.outcome not in (FAILED, ERRORED):
            self._cases[result.requirement, result.case] = result

    def judge(self, requirement: str, case: str, failure: Failure | None) -> CaseResult:
        """The result of a case that was run to its end."""
        with self._matching():
            listed = [each for each in self._deviations if each.covers(requirement, case)]
            if failure is None:
                return self._judge_pass(CaseResult(requirement, case, PASSED), listed)
            kind, message, raw, _, divergence = failure
            expected = [each for each in listed if each.expects(kind, message) or each.expects(kind, raw or message)]
        result = CaseResult(requirement, case, KINDS[kind], kind, message, divergence=divergence)
        if expected:
            result.outcome, result.reason = DEVIATION, expected[0].reason
        elif listed:
            wanted = listed[0].kind + (f" matching {listed[0].match!r}" if listed[0].match else "")
            result.message += f"\nThe deviation {listed[0]} expects the kind {wanted}, but this is {kind}."
        else:
            named = {name for each in self._all_deviations if each.requirement == requirement for name in each.versions}
            for name in named - set(self.target.versions):
                self._notes.add(
                    f"No deviation for {name} applies: it is not installed, or the target does not declare it."
                )
        return result

    def _judge_pass(self, result: CaseResult, listed: list[Deviation]) -> CaseResult:
        excuse = EXCUSED_BY.get(result.requirement)
        if listed and excuse in self.target.declared:
            self._notes.add(f"The deviation {listed[0]} can go: the target declares {excuse}.")
        elif listed and not self._is_strict:
            self._notes.add(f"Fixed in this release, though trainspec knows it as a deviation: {listed[0]}.")
        elif listed:
            result.outcome = FAILED
            result.message = f"It passes, but is listed as the deviation {listed[0]}. Remove that entry."
        return result

    def stale_deviations(self, collected: Collection[tuple[str, str]]) -> list[str]:
        """A sentence for each entry that covers none of the supported cases. `collected` has all of a requirement's."""
        if not self._is_strict or self.target.lacks_variants:
            return []
        unsupported = {key for key, result in self._cases.items() if result.outcome == UNSUPPORTED}
        names = collections.defaultdict(list)
        for requirement, case in {*collected, *unsupported}:
            names[requirement].append(case)
        with self._matching():
            return [
                f"The deviation {each} matches no case that the target supports. Remove or correct it."
                for each in self._deviations
                # An entry for all models may be of a case that this one does not support.
                if each.requirement in names
                and (each.models or not self.target.model_type)
                and all(
                    (each.requirement, case) in unsupported
                    for case in names[each.requirement]
                    if each.covers(each.requirement, case)
                )
            ]

    @contextlib.contextmanager
    def _matching(self) -> Iterator[None]:
        """Whether a pattern backtracks without end shows only against the text at hand."""
        try:
            with regex_limit("matching its patterns"):
                yield
        except PastLimit as error:
            self._deviations = []
            raise UsageError(
                f"The deviations file {self.target.deviations} is past a limit: {error}. "
                "Simplify its `match` or `cases`."
            ) from None

    def results(self) -> Results:
        target, cases = self.target, [self._cases[key] for key in sorted(self._cases)]
        entries = (catalogue()[case.requirement] for case in cases)
        return Results(
            target.name,
            device_of(self._options),
            target.versions,
            {entry.id: {"level": entry.level, "statement": entry.statement} for entry in entries},
            cases,
            quick=bool(self._options.trainspec_quick),
            paths=target.paths,
        )

    def closing_lines(self, results: Results) -> list[str]:
        not_run = {f"Not run: {case.message}" for case in results.cases if case.outcome == NOT_RUN}
        if self.target.lacks_variants:
            not_run.add("Not run: the target's variants, since its `implementation` fixture takes arguments")
        return [*sorted(not_run), *_most_missed(results), *sorted(self._notes), *results.problems, results.verdict()]


def _most_missed(results: Results) -> list[str]:
    """A line on what the target would have to offer for more requirements to be checked."""
    checked, lacking = results.checked, collections.defaultdict(set)
    for case in results.cases:
        if case.outcome == UNSUPPORTED and case.can_apply and case.requirement not in checked:
            for name in lacking_in(case.message):
                lacking[name].add(case.requirement)
    most = sorted(lacking, key=lambda name: (-len(lacking[name]), name))[:5]
    listed = ", ".join(f"{name} ({len(lacking[name])})" for name in most)
    return [f"Unchecked requirements most often need: {listed}."] if most else []
