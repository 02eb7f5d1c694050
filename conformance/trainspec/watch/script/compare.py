"""Records a script, and finds the first step in which it departs from a recording."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Mapping, Sequence

from trainspec.spec.errors import UsageError
from trainspec.watch.findings import Curves, counted, listed
from trainspec.watch.inside.events import OPTIMIZER
from trainspec.watch.limits import MAX_MEGABYTES
from trainspec.watch.matching import Incomparable
from trainspec.watch.recording import check_request
from trainspec.watch.script import recording as files
from trainspec.watch.script.launch import Script, watch
from trainspec.watch.script.recording import ScriptRecording
from trainspec.watch.script.repeating import check_repeats
from trainspec.watch.script.run import Run
from trainspec.watch.script.settings import changes, measured
from trainspec.watch.script.steps import (
    DATA,
    GRADIENT,
    LOSS,
    RATE,
    START,
    STATE,
    UPDATE,
    Gap,
    Moment,
    gaps,
    moments,
    renamed,
)

# A difference counts if it is so many times as large as those which a nudge of so many roundings makes.
_MARGIN, _NUDGE = 8, 16
_COARSE = 0.05
_WHAT = {
    START: "the initial weights",
    DATA: "the data",
    RATE: "the rate",
    LOSS: "the loss, on the same data",
    GRADIENT: "the gradient, on the same data",
    UPDATE: "the update, from the same gradient and rate",
    STATE: "the model's other state",
}


@dataclasses.dataclass
class Difference:
    """`kind` is "start", "data", "rate", "loss", "gradient", "update", "state", "settings" or "steps"."""

    step: int
    kind: str
    tensor: str
    text: str


@dataclasses.dataclass
class ScriptComparison:
    steps: int
    verdict: str
    difference: Difference | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    curves: Curves = dataclasses.field(default_factory=dict, repr=False)

    @property
    def equal(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        return "\n".join([*(f"Note: {note}" for note in self.notes), self.verdict])


def record_script(script: Script, path: Path, steps: int, max_megabytes: float = MAX_MEGABYTES) -> Run:
    check_request(path, steps, max_megabytes)
    script.check()
    run = _run(script, steps, "first run")
    check_repeats(script, moments(run), moments(_run(script, steps, "second run")))
    files.save(ScriptRecording(run.versions, steps, run.has_ended, moments(run)), path, max_megabytes)
    return run


def _run(script: Script, steps: int, label: str, **more: int) -> Run:
    run = watch(script, steps, auditing=False, label=f"{script.path}, {label}", **more).require_whole(script.path)
    if not run.updates:
        raise UsageError(f"{script.path} took gradients, but made no update.")
    return run


def compare_script(
    script: Script, recording: ScriptRecording, renames: Mapping[str, str] | None = None, relative: float | None = None
) -> ScriptComparison:
    script.check()
    run = _run(script, recording.steps, "first run")
    actual, notes = moments(run), run.remarks
    expected = renamed(recording.course, _new_names(recording.course, actual, renames or {}, notes))
    found = [list(gaps(*pair)) for pair in zip(expected, actual)]
    is_exact = not any(gap.share for step in found for gap in step)
    margins = _Margins(found, relative)
    difference = _first_difference(expected, actual, found, margins)
    if difference:
        # One step more, since each step takes its margin from the next.
        again = moments(_run(script, recording.steps + 1, "second run"))
        check_repeats(script, actual, again[: len(actual)])
        if margins.may_be_rounding(difference.kind) and relative is None:
            nudged = moments(_run(script, recording.steps + 1, "nudged run", nudge=_NUDGE))
            margins.measure([list(gaps(*pair)) for pair in zip(again, nudged)])
            difference = _first_difference(expected, actual, found, margins)
    ignored = set() if is_exact else measured([moment.settings for moment in actual])
    changed = _changed_setting(expected, actual, relative or 0.0, ignored)
    if changed and difference:
        notes.append(f"From step {changed.step} on, there is a difference in {changed.text}.")
    difference = difference or changed
    if not recording.has_settings:
        notes.append(
            "The recording is of version 1, which holds no hyperparameters. Record again to compare those too."
        )
    coarse = margins.first_coarse()
    if coarse is not None and not difference:
        if actual[coarse].step <= 1:
            raise Incomparable(
                "Rounding alone moves the first gradient or update so far that a change could hide in it."
            )
        notes.append(
            f"From step {actual[coarse].step} on, rounding could hide a change of {_COARSE:.0%} in a gradient."
        )
    tensors = counted(len({name for moment in actual for name in moment.parts[UPDATE]}), "tensor")
    how = "to the last digit kept" if is_exact else "within rounding"
    verdict = f"Equal to the recording ({recording.environment}), {how}: {tensors} over {counted(run.steps, 'step')}."
    if difference:
        verdict = f"First difference at step {difference.step}, in {difference.text}."
    return ScriptComparison(run.steps, verdict, difference, notes, _curves(expected, actual))


class _Margins:
    """How far each tensor may differ in each update."""

    def __init__(self, found: Sequence[Sequence[Gap]], relative: float | None) -> None:
        self._relative = relative or 0.0
        self._measured: list[dict[tuple[str, str], float]] = []
        self._typical: list[float] = []
        self._exact_for = next((at for at, step in enumerate(found) if any(gap.share for gap in step)), len(found))
        self._last = 0

    def allow(self, at: int, gap: Gap) -> bool:
        self._last = at
        measured = self._measured[min(at + 1, len(self._measured) - 1)] if self._measured else {}
        typical = self._typical[min(at + 1, len(self._typical) - 1)] if self._typical else 0.0
        margin = (
            _MARGIN * max(measured.get((gap.kind, gap.name), 0.0), typical) if self.may_be_rounding(gap.kind) else 0.0
        )
        return gap.share <= max(gap.floor, margin, self._relative)

    def may_be_rounding(self, kind: str) -> bool:
        """Other arithmetic shows in the first update. What parts the runs after an exact one is a change."""
        return kind in (LOSS, GRADIENT, UPDATE, STATE) and not 0 < self._exact_for == self._last

    def measure(self, nudged: Sequence[Sequence[Gap]]) -> None:
        """A nudge comes after an update, so each step takes its margin from the next."""
        largest: dict[tuple[str, str], float] = {}
        for step in nudged:
            largest = {**largest, **{gap[:2]: max(gap.share, largest.get(gap[:2], 0.0)) for gap in step}}
            self._measured.append(largest)
            # Rounding may take a ReLU across zero in one layer here, and in another there.
            shares = sorted(share for (kind, _), share in largest.items() if kind == GRADIENT)
            self._typical.append(shares[len(shares) * 3 // 4] if shares else 0.0)

    def first_coarse(self) -> int | None:
        return next((max(at - 1, 0) for at, share in enumerate(self._typical) if _MARGIN * share > _COARSE), None)


def _first_difference(
    expected: Sequence[Moment], actual: Sequence[Moment], found: Sequence[Sequence[Gap]], margins: _Margins
) -> Difference | None:
    for at, (old, new) in enumerate(zip(expected, actual)):
        for gap in found[at]:
            if not margins.allow(at, gap):
                return Difference(new.step, gap.kind, gap.name, _described(gap, old, new))
        for kind, does in ((UPDATE, "is trained"), (GRADIENT, "gets a gradient")):
            for name in sorted(old.parts[kind].keys() ^ new.parts[kind].keys()):
                side = "now" if name in new.parts[kind] else "in the recording"
                return Difference(new.step, kind, name, f"what is trained: {name} {does} only {side}")
    if len(expected) == len(actual):
        return None
    step = max(expected, actual, key=len)[min(len(expected), len(actual))].step
    return Difference(
        step, "steps", "", f"the number of updates: {len(expected)} were recorded, and it makes {len(actual)}"
    )


def _changed_setting(
    expected: Sequence[Moment], actual: Sequence[Moment], tolerance: float, ignored: set[tuple[str, str]]
) -> Difference | None:
    """Its effect may be below rounding, or come after the recorded steps."""
    for old, new in zip(expected, actual):
        for change in changes(old.settings, new.settings, tolerance):
            if (change.kind, change.key) not in ignored:
                owner = f"{new.optimizer}, for {change.owner}" if change.kind == OPTIMIZER else change.owner
                return Difference(new.step, "settings", change.owner, f"the settings ({owner}): {change}")
    return None


def _described(gap: Gap, old: Moment, new: Moment) -> str:
    if gap.kind in (RATE, LOSS):
        was, now = (moment.parts[gap.kind][gap.name][1:] for moment in (old, new))
        at = int(abs(was - now).argmax())
        detail = f"expected {was[at]:.9g}, got {now[at]:.9g}"
    else:
        detail = f"{gap.name} differs by {gap.share:.2g} of its size"
    drawn = [
        name for name, state in new.chance.items() if old.chance.get(name, state) != state and name in _used(old, new)
    ]
    cause = f". {listed(drawn)} is in another state" if drawn and gap.kind in (START, DATA, LOSS, GRADIENT) else ""
    return f"{_WHAT[gap.kind]} ({new.optimizer}): {detail}{cause}"


def _used(old: Moment, new: Moment) -> list[str]:
    """Python's and NumPy's generators differ from run to run wherever a script has no use for them."""
    return [name for name in new.chance if not name.startswith(("Python", "NumPy"))]


def _new_names(
    old: Sequence[Moment], new: Sequence[Moment], renames: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """By `renames`, then by name, and what is left over by order."""
    names = {}
    for kind in (UPDATE, STATE):
        was, now = (list(dict.fromkeys(name for moment in side for name in moment.parts[kind])) for side in (old, new))
        for name in was:
            prefix = max(
                (key for key in renames if name == key or name.startswith((f"{key}.", f"{key}/"))), key=len, default=""
            )
            names[name] = renames[prefix] + name[len(prefix) :] if prefix else name
        gone, come = (
            [name for name in was if names[name] not in set(now)],
            [name for name in now if name not in set(names.values())],
        )
        if gone and len(gone) == len(come):
            names.update(zip(gone, come))
            notes.append(
                f"{counted(len(gone), 'tensor')} with new names were paired in order, such as {gone[0]} with {come[0]}."
            )
    for key in renames:
        if not any(name == key or name.startswith((f"{key}.", f"{key}/")) for name in names):
            raise UsageError(f"--rename {key}: the recording has no such tensor. It has {listed(list(names))}.")
    return names


def _curves(*sides: Sequence[Moment]) -> Curves:
    curves: Curves = {}
    for optimizer in dict.fromkeys(moment.optimizer for moment in sides[1]):
        own = [[old, new] for old, new in zip(*sides) if new.optimizer == optimizer]
        for kind in (LOSS, RATE):
            courses = [[next((float(v[-1]) for v in m.parts[kind].values()), None) for m in side] for side in zip(*own)]
            curves[f"{kind} ({optimizer})"] = courses
        curves[f"size of the update ({optimizer})"] = [[_size(moment) for moment in side] for side in zip(*own)]
    return curves


def _size(moment: Moment) -> float:
    before, after = moment.parts[START], moment.parts[UPDATE]
    return float(sum(((after[name] - before[name])[1:] ** 2).sum() for name in before if name in after) ** 0.5)
