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
    distinct = list(search.causes.distinct())
    causes = [_case_of(cause, distinct, rerun) for cause in distinct]
    held = [CaseResult(id, "", PASSED, message=f"It held in {count:,} runs.") for id, count in tally.held.items()]
    cases = sorted([*causes, *held], key=lambda case: (case.requirement, case.case))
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


def _case_of(cause: Cause, distinct: list[Cause], rerun: str) -> CaseResult:
    first, *others = cause.findings
    lines = [first.failure.message, first.failure.frames, f"It needs: {needs_in_words(first)}.", first.caveat]
    swapped = dict.fromkeys(name for one in others for name in one.needs if name not in first.needs and not one.caveat)
    if swapped:
        lines.append(f"It also fails with: {', '.join(swapped)}.")
    by_symptom = {one.symptom: one for one in reversed(others) if one.symptom != first.symptom}
    lines += [f"It also breaks {each.requirement}: {one.failure.message}" for each, one in by_symptom.items()]
    for other in (each.findings[0] for each in distinct if each.variant == cause.variant):
        if set(other.needs) < set(first.needs):
            lines.append(f"It may follow from the failure that needs {needs_in_words(other)}.")
    message = "\n".join(filter(None, lines)) + f"\n\n{first.source}"
    name = "-".join(first.needs or ["plain"]) + (f"@{cause.variant}" if cause.variant else "")
    outcome = DEVIATION if first.reason else KINDS[first.failure.kind]
    return CaseResult(
        first.symptom.requirement,
        name,
        outcome,
        first.failure.kind,
        message,
        first.reason,
        rerun,
        first.failure.divergence,
    )


def closing_lines(search: Search, results: Results) -> Iterator[str]:
    """Each failure in full, each known deviation in a line, what was not searched, and the verdict."""
    for case in results.cases:
        if case.outcome in (FAILED, ERRORED):
            yield f"\n{f' {case_name(case.requirement, case.case)} ':_^80}"
            yield f"{case.requirement}: {catalogue()[case.requirement].statement}\n{case.message}\n"
    for case in results.cases:
        if case.outcome == DEVIATION:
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
