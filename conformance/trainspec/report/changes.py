"""What changed between the results of two runs."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple

from trainspec.harness.results import CaseResult, Results
from trainspec.spec.diagnosis import CAUSE
from trainspec.spec.outcomes import DEVIATION, ERRORED, FAILED, PASSED
from trainspec.spec.requirement import case_name

BROKE, UNCHECKED, FIXED = "Broke", "No longer checked", "Fixed"
STILL_FAILING, NEWLY_CHECKED = "Still failing", "Newly checked"
_MOST_NAMES, _LONGEST_REASON = 6, 300


class Change(NamedTuple):
    """`kind` is one of the five headings above."""

    kind: str
    case: str
    why: str


def changes(old: Results, new: Results) -> list[Change]:
    before, after = ({(case.requirement, case.case): case for case in run.cases} for run in (old, new))
    # Which of a requirement's cases a quick run picks follows the target's features. A search has one for each cause.
    may_differ = new.checked if (old.quick and new.quick) or (old.search and new.search) else set()
    found = []
    if old.search and new.search:
        _add_passes(before, after)
    for key in sorted({*before, *after}):
        was, now = _state(before.get(key)), _state(after.get(key))
        if now is None:
            if was is None or (key not in after and key[0] in may_differ):
                continue
            result = after.get(key) or after.get((key[0], ""))
            why = result.message if result and not result.is_checked else "the new run does not have it"
            found.append(Change(UNCHECKED, case_name(*key), why))
        elif now == PASSED and was != PASSED:
            found.append(Change(NEWLY_CHECKED if was is None else FIXED, case_name(*key), ""))
        elif now == FAILED:
            found.append(Change(STILL_FAILING if was == FAILED else BROKE, case_name(*key), after[key].message))
        elif now == DEVIATION and was in (PASSED, None):
            why = f"It is now a known deviation: {after[key].reason}"
            found.append(Change(BROKE if was == PASSED else NEWLY_CHECKED, case_name(*key), why))
    return found


def _add_passes(*runs: dict[tuple[str, str], CaseResult]) -> None:
    """A search has one case for an invariant that held. That stands for each cause that the other search found."""
    keys = {key for cases in runs for key in cases}
    for cases in runs:
        cases.update({key: cases[key[0], ""] for key in keys if key not in cases and (key[0], "") in cases and key[1]})
    for id, _ in keys:
        if any(other == id and case for other, case in keys):
            for cases in runs:
                cases.pop((id, ""), None)


def _state(case: CaseResult | None) -> str | None:
    """Passed, failed or a known deviation. None if it was not checked."""
    if case is None or not case.is_checked:
        return None
    # Without a kind of failure, it passed while a deviation said that it would not.
    if case.outcome == FAILED and not case.kind:
        return PASSED
    return FAILED if case.outcome == ERRORED else case.outcome


def describe(old: Results, new: Results, found: list[Change]) -> Iterator[str]:
    """What differs in the runs' settings and versions, and then the changes, with each reason once."""
    settings = [{"target": run.target, "device": run.device, "quick": run.quick, **run.versions} for run in (old, new)]
    for name in {**settings[0], **settings[1]}:
        was, now = (each.get(name, "absent") for each in settings)
        if was != now:
            yield f"{name}: {was} -> {now}"
    for name, run in [("old", old), ("new", new)]:
        for problem in run.problems:
            yield f"The {name} run: {problem}"
    for kind in (BROKE, UNCHECKED, FIXED):
        by_reason = collections.defaultdict(list)
        for change in found:
            if change.kind == kind:
                by_reason[_gist(change.why)].append(change.case)
        if by_reason:
            yield f"{kind}:"
        for why, names in by_reason.items():
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            yield f"  {', '.join(names[:_MOST_NAMES])}{more}"
            if why:
                yield f"      {why}"


def _gist(message: str) -> str:
    """The line that names the cause, or else the first."""
    lines = message.splitlines() or [""]
    return next((line for line in lines if line.startswith(CAUSE)), lines[0])[:_LONGEST_REASON]
