"""Kills a script just after one of its own checkpoints, starts it again, and names what it did not restore."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import numpy as np

from trainspec.spec.errors import UsageError
from trainspec.watch.findings import KINDS, Curves, Located, Report, check_patterns, listed
from trainspec.watch.inside.events import CLIPPING, OPTIMIZER, SCALER, SCHEDULER, Restored, Saved, Update
from trainspec.watch.inside.orders import MOST_UPDATES
from trainspec.watch.script.launch import SCRIPT_STEPS, Script, launcher, watch
from trainspec.watch.script.repeating import check_repeats
from trainspec.watch.script.run import Run
from trainspec.watch.script.settings import Change, changes
from trainspec.watch.script.steps import DATA, RATE, STATE, Moment, gaps, moments, share

# By the second checkpoint, a schedule has more often moved.
_CHECKPOINTS = 2
_REMEDIES = {
    "weights": "Load the model's state at the start. If the script resumes only on request, give --resume-args. "
    "If it resumes from a file that it saves later than this one, raise --steps.",
    "optimizer": "Save the optimizer's state with the weights, and load it after the optimizer has been made.",
    "schedule": "Save and load the scheduler's state, or compute the rate from a step count that is saved.",
    "scaler": "Save the GradScaler's state_dict() with the weights, and load it.",
    "data": "Save the epoch and the place in it, and make each epoch's order from the seed and the epoch's number.",
    "random": "Save the generators' states, and set them last of all, just before training goes on.",
    "resume": "Look for other state that the step depends on, such as an average or a running total.",
}
KINDS.update(_REMEDIES)
_ROUNDING = 1e-6


def resume_script(
    script: Script, resume_args: Sequence[str] = (), allow: Sequence[str] = (), steps: int = SCRIPT_STEPS
) -> Report:
    check_patterns(allow)
    if steps < 2:
        raise UsageError(f"A resume needs at least 2 steps to go by, not {steps}.")
    script.check()
    unbroken = watch(script, steps, auditing=False, saves=_CHECKPOINTS, label=f"{script.path}, unbroken")
    unbroken.require_whole(script.path)
    saves = _checkpoints(unbroken)
    usable = _up_to_the_kill({at: save for at, save in saves.items() if at + 2 <= len(unbroken.updates)})
    if not usable:
        never = f"saved no checkpoint in {min(unbroken.steps, MOST_UPDATES)} steps"
        cause = "saves a checkpoint only at its end" if saves else never
        advice = unbroken.held_back or "Have it save sooner."
        raise UsageError(f"{script.path} {cause}, so there is nothing to resume from. {advice}")
    with launcher(script) as started:
        killed = started.run(script, 1, auditing=False, saves=len(usable), label=f"{script.path}, to be killed")
        check_repeats(script, moments(unbroken), moments(killed.require_whole(script.path)), whole=False)
        again = script._replace(args=[*script.args, *resume_args])
        try:
            resumed = started.run(again, steps, auditing=False, label=f"{script.path}, resumed")
            resumed.require_whole(script.path)
        except UsageError as error:
            raise UsageError(f"When it was started again after its checkpoint, {error}") from None
    if not resumed.updates:
        raise UsageError(f"When it was started again after its checkpoint, {script.path} made no update.")
    pair = _Pair(unbroken, resumed, {at: saves[at][-1] for at in usable})
    findings = [
        Located.of(kind, subject, text, pair.saved.where, _REMEDIES[kind]) for kind, subject, text in pair.lost()
    ]
    if killed.held_back and any(finding.kind == "weights" for finding in findings):
        raise UsageError(
            f"{script.path} did not find its checkpoint, which it may keep on a server. {killed.held_back}"
        )
    notes = [f"It was killed after the checkpoint of step {unbroken.steps_in(pair.killed_at)}.", *resumed.remarks]
    notes = list(dict.fromkeys([*notes, *filter(None, [killed.held_back])]))
    report = Report(resumed.steps, list(findings), notes=notes, curves=pair.curves())
    report.allow(allow)
    return report


def _checkpoints(run: Run) -> dict[int, list[Saved]]:
    """By the number of updates before them."""
    found: dict[int, list[Saved]] = {}
    updates = 0
    for event in run.events:
        updates += isinstance(event, Update)
        if isinstance(event, Saved) and updates:
            found.setdefault(updates, []).append(event)
    return found


def _up_to_the_kill(saves: Mapping[int, list[Saved]]) -> list[int]:
    """It comes once each line that saves has done so, since one may write only a best model."""
    firsts = {save.where: at for at in reversed(list(saves)) for save in saves[at]}
    last = max([*firsts.values(), *list(saves)[:_CHECKPOINTS]], default=0)
    return [at for at in saves if at <= last]


def _differing(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> list[str]:
    return [name for name in ours if name not in theirs or share(ours[name], theirs[name]) > _ROUNDING]


def _are_alike(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> bool:
    """It stops at the first tensor that differs."""
    return not any(_differing({name: tensor}, theirs) for name, tensor in ours.items())


class _Pair:
    """The resumed run, beside the unbroken one from the checkpoint that it has loaded."""

    def __init__(self, unbroken: Run, resumed: Run, saves: Mapping[int, Saved]) -> None:
        self._unbroken, self._resumed = unbroken, resumed
        # The last save may be a best model, which the script does not resume from.
        first = resumed.updates[0].before
        alike = [at for at, update in enumerate(unbroken.updates) if _are_alike(update.before, first)]
        # A save in the background ends some updates after the one that it is of.
        self._at = max([at for at in alike if at in saves] or [at for at in alike[:1] if at] or saves)
        self.saved = saves[min((at for at in saves if at >= self._at), default=max(saves))]
        self.killed_at = max(saves) if self._at in saves else self._at
        self._earlier = moments(unbroken)
        self._moments = list(zip(self._earlier[self._at :], moments(resumed)))
        self._updates = list(zip(unbroken.updates[self._at :], resumed.updates))
        self._firsts = list({old.optimizer: (old, new) for old, new in reversed(self._updates)}.values())[::-1]

    def lost(self) -> Iterator[tuple[str, str, str]]:
        """Causes, and not what follows from them."""
        if not any(gap.share > gap.floor for gap in gaps(self._earlier[0], self._moments[0][1])):
            yield "weights", "the run", "starts afresh: its first step is that of the unbroken run."
            return
        state = [*self._weights(), *self._optimizers()]
        random = list(self._random()) if self._first_gap() else []
        lost = [
            *state,
            *self._schedules(is_explained=bool(state)),
            *self._scalers(),
            *self._clipping(),
            *self._data(bool(random)),
            *random,
        ]
        yield from lost or self._unexplained()

    def _first_gap(self, *kinds: str) -> tuple[Moment, Moment, str, str] | None:
        for old, new in self._moments:
            for gap in gaps(old, new):
                if gap.share > gap.floor and (not kinds or gap.kind in kinds):
                    return old, new, gap.kind, gap.name
        return None

    def _weights(self) -> Iterator[tuple[str, str, str]]:
        old, new = self._updates[0]
        names = _differing(old.before, new.before)
        if names:
            is_afresh = not _differing(self._unbroken.updates[0].before, new.before)
            problem = "start afresh" if is_afresh else f"are not those of the checkpoint: {listed(names, 3)}"
            yield "weights", "the weights", f"{problem}."

    def _optimizers(self) -> Iterator[tuple[str, str, str]]:
        for old, new in self._firsts:
            names = _differing(old.state, new.state)
            if names:
                yield "optimizer", old.optimizer, f"does not get its state back: {listed(names, 3)}."
                continue
            # A scheduler may set a hyperparameter, as OneCycleLR does the momentum.
            changed = self._changes(OPTIMIZER, [(old, new)])
            if changed and not self._changes(SCHEDULER):
                yield "optimizer", old.optimizer, f"does not get its hyperparameters back: {changed[0]}."

    def _changes(self, kind: str, pairs: Sequence[tuple[Update, Update]] = ()) -> list[Change]:
        found = (change for old, new in pairs or self._firsts for change in changes(old.settings, new.settings))
        return [change for change in found if change.kind == kind and change.matters]

    def _scalers(self) -> Iterator[tuple[str, str, str]]:
        for change in self._changes(SCALER)[:1]:
            yield "scaler", change.owner, f"does not get its state back: {change}."

    def _clipping(self) -> Iterator[tuple[str, str, str]]:
        old, new = self._moments[0]
        for change in [change for change in changes(old.settings, new.settings) if change.kind == CLIPPING][:1]:
            yield "optimizer", change.owner, f"is not as before the resume: {change}."

    def _schedules(self, is_explained: bool) -> Iterator[tuple[str, str, str]]:
        """An optimizer's state holds its rate, and a rate may follow the scores."""
        for change in self._changes(SCHEDULER):
            if change.key == "last_epoch":
                yield "schedule", change.owner, f"goes on from its step {change.now:g}, not from {change.was:g}."
            else:
                yield "schedule", change.owner, f"does not get its state back: {change}."
            return
        found = self._first_gap(RATE)
        if found and not is_explained and (found == self._first_gap() or found[1].step == 1):
            was, now = (moment.parts[RATE]["the rate"][-1] for moment in found[:2])
            yield "schedule", "the rate", f"is {now:.6g} at step {found[0].step}, where the unbroken run has {was:.6g}."

    def _random(self) -> Iterator[tuple[str, str, str]]:
        old, new = self._updates[0]
        restored = [event.chance for event in self._resumed.all(Restored)]
        for name, state in old.chance.items():
            is_used = len({update.chance.get(name) for update in self._unbroken.updates}) > 1
            was_set = any(chance.get(name) == self.saved.chance.get(name) for chance in restored)
            if is_used and new.chance.get(name) != state and not was_set and self._matters(name):
                yield "random", name, f"is not restored{self._replay() if self._is_in_place() else ''}."

    def _matters(self, generator: str) -> bool:
        """A loader draws once an epoch, for its workers, whether or not anything comes of it."""
        updates = self._unbroken.updates
        draws_each_step = all(
            one.chance.get(generator) != later.chance.get(generator) for one, later in zip(updates, updates[1:])
        )
        return draws_each_step or (bool(self._first_gap(DATA)) and self._is_in_place())

    def _is_in_place(self) -> bool:
        """Whether it goes on at the same place of an epoch, and for as long, as far as that can be seen."""
        places = [
            [one.lap.taken for one in run.passes_of(update) if one.lap][:1]
            for run, update in zip((self._unbroken, self._resumed), self._updates[0])
        ]
        return places[0] == places[1] and not self._extra_updates()

    def _extra_updates(self) -> int:
        extra = len(self._resumed.updates) - len(self._unbroken.updates[self._at :])
        return extra if (self._unbroken.has_ended if extra > 0 else self._resumed.has_ended) else 0

    def _replay(self) -> str:
        """How the resumed run's batches repeat earlier ones, if they do."""
        batches = [new.parts[DATA] for _, new in self._moments]
        for start in range(self._at) if self._first_gap(DATA) else ():
            pairs = zip(self._earlier[start : self._at], batches)
            count = next(
                (n for n, (old, new) in enumerate(pairs) if _differing(old.parts[DATA], new)),
                min(self._at - start, len(batches)),
            )
            if count:
                return f", so it replays {count} of its batches, from step {self._earlier[start].step} on"
        return ""

    def _data(self, random_is_lost: bool) -> Iterator[tuple[str, str, str]]:
        found, extra = self._first_gap(DATA), self._extra_updates()
        if found and not (random_is_lost and self._is_in_place()):
            yield (
                "data",
                "the place in the data",
                f"is not restored{self._replay()}. Step {found[0].step} gets other rows.",
            )
        elif extra and not (self._first_gap() and extra < 0):
            yield (
                "data",
                "the place in the run",
                f"is not restored: it makes {abs(extra)} updates too {'many' if extra > 0 else 'few'}.",
            )

    def _unexplained(self) -> Iterator[tuple[str, str, str]]:
        found = self._first_gap()
        if found:
            old, new, kind, name = found
            drawn = [key for key, state in old.chance.items() if new.chance.get(key) != state and self._matters(key)]
            if kind == STATE and new.step == 1:
                yield "weights", name, "is not that of the checkpoint."
            elif drawn:
                yield (
                    "random",
                    drawn[0],
                    f"is restored, but is in another state by step {old.step}: something draws from it in between.",
                )
            else:
                yield (
                    "resume",
                    name,
                    f"departs from the unbroken run at step {old.step}, in its {kind}, "
                    "though the weights, the optimizer, the rate and the batches are restored.",
                )

    def curves(self) -> Curves:
        unbroken, resumed = self._unbroken.curves(), self._resumed.curves()
        gap: list[float | None] = [None] * self._unbroken.steps_in(self._at)
        return {
            title: [course[0], [*gap, *resumed[title][0]]] for title, course in unbroken.items() if title in resumed
        }
