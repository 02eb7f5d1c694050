"""A resumed run, lined up with the uninterrupted one from the checkpoint that it has loaded."""

from __future__ import annotations

import functools
from typing import Iterator, Sequence

import numpy as np

from trainspec.watch.comparing.gaps import OF_SCRIPTS, Excess, distances, first_difference, first_excess, gaps_between
from trainspec.watch.comparing.settings import Change, changes
from trainspec.watch.comparing.snapshots import DATA, curves_of, finite, trace_of
from trainspec.watch.events import Resumed, Tensors, Update
from trainspec.watch.findings import Curves
from trainspec.watch.run import Run

_ROUNDING = 1e-6


def differing(ours: Tensors, theirs: Tensors) -> Iterator[str]:
    for name, one in ours.items():
        if name not in theirs or np.linalg.norm(distances(one, theirs[name])) > _ROUNDING * np.linalg.norm(finite(one)):
            yield name


class Pair:
    """Attributes:
    saved: The checkpoint that was loaded.
    expected, actual: The two traces from that checkpoint on.
    first: The first update after it, in both runs. `firsts` has that of each optimizer.
    """

    def __init__(self, resumed: Run) -> None:
        ((events, checkpoints),) = resumed.all(Resumed)
        self.uninterrupted, self.resumed = Run(events), resumed
        updates = self.uninterrupted.updates
        # The last save may be a best model, which the script does not resume from.
        alike = [
            at for at, update in enumerate(updates) if not any(differing(update.before, resumed.updates[0].before))
        ]
        # A save in the background ends some updates after the one that it is of.
        self._at = max([at for at in alike if at in checkpoints] or [at for at in alike[:1] if at] or checkpoints)
        self.saved = checkpoints[min((at for at in checkpoints if at >= self._at), default=max(checkpoints))]
        self.killed_at = max(checkpoints) if self._at in checkpoints else self._at
        self._whole = trace_of(self.uninterrupted)
        self.expected, self.actual = self._whole[self._at :], trace_of(resumed)
        gaps = gaps_between(self.expected, self.actual)
        self._first_gaps = {
            stage: first_excess(gaps, OF_SCRIPTS._replace(tolerances={stage: tolerance}))
            for stage, tolerance in OF_SCRIPTS.tolerances.items()
        }
        self._first_gaps[""] = first_excess(gaps, OF_SCRIPTS)
        self.starts_afresh = not first_difference(self._whole[:1], self.actual[:1])
        firsts: dict[str, tuple[Update, Update]] = {}
        for old, new in zip(updates[self._at :], resumed.updates):
            firsts.setdefault(old.optimizer, (old, new))
        self.firsts = list(firsts.values())
        self.first = self.firsts[0]

    def first_gap(self, stage: str = "") -> Excess | None:
        return self._first_gaps[stage]

    def changes(self, kind: str, pairs: Sequence[tuple[Update, Update]] = ()) -> list[Change]:
        found = (change for old, new in pairs or self.firsts for change in changes(old.settings, new.settings))
        return [change for change in found if change.kind == kind and change.matters]

    def matters(self, generator: str) -> bool:
        """A loader uses a generator once an epoch, for its workers, whether or not anything comes of it."""
        states = [update.rng.get(generator) for update in self.uninterrupted.updates]
        is_used_each_step = all(one != later for one, later in zip(states, states[1:]))
        return is_used_each_step or (bool(self.first_gap(DATA)) and self.is_in_place())

    def is_in_place(self) -> bool:
        """Whether it goes on at the same place of an epoch, and for as long, as far as that can be seen."""
        was, now = (
            [one.epoch.taken for one in run.forwards_of(update) if one.epoch][:1]
            for run, update in zip((self.uninterrupted, self.resumed), self.first)
        )
        return was == now and not self.extra_updates()

    def extra_updates(self) -> int:
        extra = len(self.actual) - len(self.expected)
        return extra if (self.uninterrupted if extra > 0 else self.resumed).has_ended else 0

    def replayed(self) -> str:
        """How the resumed run's batches repeat earlier ones, if they do."""
        if not self.first_gap(DATA):
            return ""
        for start in range(self._at):
            count = 0
            for old, new in zip(self._whole[start : self._at], self.actual[: len(self.expected)]):
                if any(differing(old.parts[DATA], new.parts[DATA])):
                    break
                count += 1
            if count:
                return f", so it replays {count} of its batches, from step {self._whole[start].step} on"
        return ""

    def curves(self) -> Curves:
        skipped: list[float | None] = [None] * self.uninterrupted.steps_in(self._at)
        return {title: [old, [*skipped, *new]] for title, (old, new) in curves_of(self._whole, self.actual).items()}


pair_of = functools.lru_cache(maxsize=1)(Pair)
