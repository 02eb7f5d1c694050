"""Puts a difference between two traces into words."""

from __future__ import annotations

from typing import NamedTuple

from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.gaps import VALUE, Excess, courses_of, distances, first_difference, gaps_between
from trainspec.watch.comparing.settings import changes, measured
from trainspec.watch.comparing.snapshots import DATA, GRADIENT, LOSS, RATE, START, STATE, UPDATE, Trace
from trainspec.watch.events import OPTIMIZER, Tensors
from trainspec.watch.findings import Curves, listed
from trainspec.watch.summaries import true_entry, variable_of

_STAGES = {
    START: "the initial weights",
    DATA: "the data",
    RATE: "the learning rate",
    LOSS: "the loss, on the same data",
    GRADIENT: "the gradient, on the same data",
    UPDATE: "the update, from the same gradient and learning rate",
    STATE: "the model's other state",
}
_WHY_NOT_REPEATED = {
    START: "Its initial weights differ. Seed the framework before the model is made.",
    DATA: "Its batches differ. Seed whatever makes, splits, shuffles or augments the data, and sort sets and files.",
    RATE: "Its learning rate differs. Look for a schedule that goes by the clock.",
    LOSS: "The same weights and data give another loss. Seed dropout and noise, and whatever makes the targets.",
}
_ARITHMETIC = "Look for operations that are not deterministic, and for threads that add in no fixed order."


class Difference(NamedTuple):
    """`kind` is a stage of the step, "settings" or "steps". `at` is the index of the update in the trace."""

    step: int
    kind: str
    tensor: str
    text: str
    at: int
    curves: Curves = {}

    def __str__(self) -> str:
        return f"First difference at step {self.step}, in {self.text}."


def described(found: Excess, expected: Trace, actual: Trace, variables: Tensors) -> Difference:
    """Where the `variables` themselves are known, it names the entry that differs most, and has its course."""
    at, stage, name = found
    old, new = expected[at], actual[at]
    stage = UPDATE if stage == VALUE else stage
    was, now = (courses_of(trace[: at + 1])[found.stage, name][at] for trace in (expected, actual))
    column = int(distances(was, now).argmax())
    detail = f"expected {old.parts[stage][name][column]:.9g}, got {new.parts[stage][name][column]:.9g}"
    if variables:
        entry = true_entry(name, column, variables.get(variable_of(name), was.squeeze()))
        place = f"{name}{entry or ''}"
        course = [[float(one.parts[stage][name][column]) for one in trace] for trace in (expected, actual)]
        return Difference(new.step, stage, name, f"{place}: {detail}", at, {place: course})
    if stage not in (RATE, LOSS):
        share = gaps_between([old], [new])[found.stage, name].share[0]
        detail = f"{name} differs by {share:.2g} of its size"
    # Python's and NumPy's generators differ from run to run wherever a script has no use for them.
    others = [key for key, state in new.rng.items() if old.rng.get(key, state) != state]
    others = [key for key in others if not key.startswith(("Python", "NumPy"))]
    if others and stage in (START, DATA, LOSS, GRADIENT):
        detail += f". {listed(others)} is in another state"
    return Difference(new.step, stage, name, f"{_STAGES[stage]} ({new.optimizer}): {detail}", at)


def first_mismatch(expected: Trace, actual: Trace) -> Difference | None:
    """Of what is trained, or of the number of updates."""
    for at, (old, new) in enumerate(zip(expected, actual)):
        for stage, does in ((UPDATE, "is trained"), (GRADIENT, "gets a gradient")):
            for name in sorted(old.tensors(stage).keys() ^ new.tensors(stage).keys()):
                side = "now" if name in new.tensors(stage) else "in the recording"
                return Difference(new.step, stage, name, f"what is trained: {name} {does} only {side}", at)
    if len(expected) == len(actual):
        return None
    at = min(len(expected), len(actual))
    text = f"the number of updates: {len(expected)} were recorded, and it makes {len(actual)}"
    return Difference(max(expected, actual, key=len)[at].step, "steps", "", text, at)


def first_changed_setting(expected: Trace, actual: Trace, tolerance: float, is_exact: bool) -> Difference | None:
    """Its effect may be below rounding, or come after the recorded steps."""
    ignored = set() if is_exact else measured([snapshot.settings for snapshot in actual])
    for at, (old, new) in enumerate(zip(expected, actual)):
        for change in changes(old.settings, new.settings, tolerance):
            if (change.kind, change.key) not in ignored:
                owner = f"{new.optimizer}, for {change.owner}" if change.kind == OPTIMIZER else change.owner
                return Difference(new.step, "settings", change.owner, f"the settings ({owner}): {change}", at)
    return None


def check_repeats(script: str, first: Trace, second: Trace, whole: bool = True) -> None:
    """If two runs of a script differ, a difference from a third says nothing. Unless `whole`, one may be cut short."""
    found, start = first_difference(first, second), f"{script} does not repeat itself"
    if found:
        one, other = first[found.at], second[found.at]
        used = {name for a, b in zip(first, first[1:]) for name in a.rng if a.rng[name] != b.rng.get(name)}
        differing = [name for name, state in one.rng.items() if other.rng.get(name) != state]
        unseeded = [name for name in differing if name in used]
        if not unseeded and found.stage in _WHY_NOT_REPEATED:
            unseeded = differing
        cause = _WHY_NOT_REPEATED.get(found.stage, _ARITHMETIC)
        if unseeded:
            cause += f" Not seeded: {listed(unseeded)}."
        raise UsageError(f"{start}: two runs diverge at step {one.step}, in {found.name}. {cause}")
    if whole and len(first) != len(second):
        raise UsageError(f"{start}: one run made {len(first)} updates, and one {len(second)}.")
