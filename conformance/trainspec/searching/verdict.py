"""From a search to its results, and to the text that says what it found."""

from __future__ import annotations

import collections
import textwrap
from typing import Iterator

from trainspec.harness.results import CaseResult, Results, SearchSummary
from trainspec.searching.causes import Cause, Finding
from trainspec.searching.engine import Search
from trainspec.spec.outcomes import DEVIATION, ERRORED, FAILED, KINDS, PASSED
from trainspec.spec.requirement import case_name, catalogue

_MOST_REASONS = 5


def needs_in_words(finding: Finding) -> str:
    return ", ".join(finding.needs) or "no feature: the plainest run fails"


def results_of(search: Search, device: str, rerun: str) -> Results:
    tally, target = search.tally, search.description.target
    broken = [case for cases in _cases_by_cause(search, rerun) for case in cases]
    counts = {id: count for id, count in tally.held.items() if all(case.requirement != id for case in broken)}
    held = [CaseResult(id, "", PASSED, message=f"It held in {count:,} runs.") for id, count in counts.items()]
    cases = sorted([*broken, *held], key=lambda case: (case.requirement, case.case))
    possible = {(one.variant, *some) for one in search.description.domains for some in one.options.pairs_and_triples()}
    met, total = (collections.Counter(len(each) - 1 for each in some) for some in (tally.met & possible, possible))
    summary = SearchSummary(
        search.seed, tally.ran, tally.discarded, sum(tally.skipped.values()), met[2], total[2], met[3], total[3]
    )
    entries = (catalogue()[case.requirement] for case in cases)
    requirements = {entry.id: {"level": entry.level, "statement": entry.statement} for entry in entries}
    results = Results(target.name, device, target.versions, requirements, cases, paths=target.paths, search=summary)
    if not results.checked:
        results.problems.append("Nothing was checked: no scenario that the target supports ran in the time.")
    return results


def _cases_by_cause(search: Search, rerun: str) -> Iterator[list[CaseResult]]:
    """Each has one name, and a case for each requirement that it breaks. The first says all."""
    distinct = list(search.causes.distinct())
    for cause in distinct:
        first = cause.findings[0]
        name = "-".join(first.needs or ["plain"]) + (f"@{cause.variant}" if cause.variant else "")
        cases: dict[str, CaseResult] = {}
        for finding in cause.findings:
            failure, id = finding.failure, finding.symptom.requirement
            lines = [failure.message, failure.frames, f"It needs: {needs_in_words(finding)}.", finding.caveat]
            if finding is first:
                lines += _remarks(cause, distinct)
            message = "\n".join(filter(None, lines)) + f"\n\n{finding.source}"
            outcome = DEVIATION if finding.reason else KINDS[failure.kind]
            cases.setdefault(
                id, CaseResult(id, name, outcome, failure.kind, message, finding.reason, rerun, failure.divergence)
            )
        yield list(cases.values())


def _remarks(cause: Cause, distinct: list[Cause]) -> Iterator[str]:
    first, *others = cause.findings
    swapped = dict.fromkeys(name for one in others for name in one.needs if name not in first.needs and not one.caveat)
    if swapped:
        yield f"It also fails with: {', '.join(swapped)}."
    by_symptom = {one.symptom: one for one in reversed(others) if one.symptom != first.symptom}
    yield from (f"It also breaks {each.requirement}: {one.failure.message}" for each, one in by_symptom.items())
    for other in (each.findings[0] for each in distinct if each.variant == cause.variant):
        if set(other.needs) < set(first.needs):
            needs = ", ".join(other.needs) or "a plain run"
            yield f"It may be the fault of {other.symptom.requirement} that needs only {needs}."


def closing_lines(search: Search, results: Results) -> Iterator[str]:
    """Each cause in full, each known deviation in a line, what was not searched, and the verdict."""
    causes = [cases[0] for cases in _cases_by_cause(search, "")]
    for case in causes:
        if case.outcome != DEVIATION:
            yield f"\n{f' {case_name(case.requirement, case.case)} ':_^80}"
            yield f"{case.requirement}: {catalogue()[case.requirement].statement}\n{case.message}\n"
    for case in {case.reason: case for case in reversed(causes) if case.reason}.values():
        yield f"Known deviation: {case_name(case.requirement, case.case)}. {textwrap.shorten(case.reason, 200)}"
    for (outcome, reason), count in search.tally.skipped.most_common(_MOST_REASONS):
        if count:
            yield f"{count:,} {outcome}: {reason}"
    if search.description.left_out:
        names = textwrap.shorten(", ".join(search.description.left_out), 300, placeholder=" ...")
        yield f"Not searched, since they answer for only some requirements or tiers: the variants {names}"
    yield from results.problems
    rerun = next((case.rerun for case in results.cases if case.outcome in (FAILED, ERRORED)), None)
    if rerun:
        yield f"Rerun: {rerun}"
    yield results.verdict()
