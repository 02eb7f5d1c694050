"""Says what kind of failure it is, where the trace shows that."""

from __future__ import annotations

import collections
import itertools
from typing import Callable, Iterable, Mapping, Sequence

import numpy as np

from trainspec.spec.comparison import Divergence
from trainspec.spec.events import EpochEnded, Event, Step, Validated
from trainspec.spec.traces import Trace

# Begins the sentence that names the mistake behind a failure.
CAUSE = "Cause: "
# Stands between mistakes that would give the same run.
OR_ELSE = ", or else "


def kind_of_update(
    found: Divergence, expected: Sequence[Step], actual: Sequence[Step], initial: Mapping[str, np.ndarray]
) -> str:
    """A sentence on how the first wrong update differs from the right one, or ""."""
    at = next((at for at, step in enumerate(expected) if step.number == found.step), len(actual))
    if at >= len(actual) or found.variable not in (expected[at - 1].variables if at else initial):
        return ""
    wanted, got = (
        np.ravel(steps[at].variables[found.variable] - (steps[at - 1].variables if at else initial)[found.variable])
        for steps in (expected, actual)
    )
    if not np.isfinite(got).all():
        return "The variable is not finite."
    if not wanted.any():
        return "The variable should not have moved."
    stuck = int(np.sum((np.abs(got) < 0.01 * np.abs(wanted)) & (np.abs(wanted) > 0.1 * np.abs(wanted).max())))
    if not got.any() or stuck > got.size / 8:
        return f"{stuck} or more of its {got.size} entries did not move." if got.any() else "The variable did not move."
    ratio = got @ wanted / (wanted @ wanted)
    is_scaled = np.linalg.norm(got - ratio * wanted) < 0.02 * np.linalg.norm(got) and abs(ratio - 1) > 0.005
    return f"The update is {ratio:#.3g} times the expected." if is_scaled else ""


def place_of(trace: Trace, is_it: Callable[[Event], bool]) -> str:
    """A sentence on what came just before the first event for which `is_it` holds, or ""."""
    at = next((at for at, event in enumerate(trace.events) if is_it(event)), 0)
    since = max((index for index, event in enumerate(trace.events[:at]) if isinstance(event, Step)), default=-1)
    if any(since < resume <= at for resume in trace.resumes):
        return "This is the first step after the resume."
    resumed = max((resume for resume in trace.resumes if resume <= at), default=None)
    if resumed is not None:
        return f"The run was resumed after step {sum(isinstance(event, Step) for event in trace.events[:resumed])}."
    kinds = set(map(type, trace.events[since + 1 : at]))
    after = [words for kind, words in [(Validated, "a validation"), (EpochEnded, "an epoch's end")] if kind in kinds]
    return f"This is the first step after {' and '.join(after)}." if after else ""


def miscounted(examples: Iterable[int], wanted: Iterable[int], done: str = "trained") -> str:
    """As in "examples 8-11 were trained twice", or "" if each wanted example came once."""
    counts = collections.Counter(examples)
    by_count = collections.defaultdict(list)
    for example in sorted(set(wanted)):
        by_count[counts[example]].append(example)
    words = {0: f"never {done}", 2: f"{done} twice"}
    return " and ".join(
        f"{spans(some)} {'were' if len(some) > 1 else 'was'} {words.get(count, f'{done} {count} times')}"
        for count, some in sorted(by_count.items(), reverse=True)
        if count != 1
    )


def spans(examples: Sequence[int]) -> str:
    runs = ([id for _, id in run] for _, run in itertools.groupby(enumerate(examples), lambda pair: pair[1] - pair[0]))
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"example{'' if len(examples) == 1 else 's'} {listed}"
