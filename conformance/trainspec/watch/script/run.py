"""A script's events, sorted into what the checks ask about."""

from __future__ import annotations

import collections
from typing import Any, Iterable, Sequence, TypeVar

import numpy as np

from trainspec.spec.errors import UsageError
from trainspec.watch.findings import Curves
from trainspec.watch.inside.events import Finished, Gradient, Pass, Remark, Rows, Unchecked, Update
from trainspec.watch.inside.summaries import ENTRIES

_Event = TypeVar("_Event")
# After so many, what has not happened is taken never to happen.
_MANY_EPOCHS = 3


class Run:
    """What one process did. A launch returns that of the first rank, which holds the others.

    Attributes:
        replicas: The other ranks.
        siblings: Further processes that trained, and are no ranks of their own.
        held_back: A sentence on what the script was kept from publishing, or "".
        others: The events of processes that do not train, such as a loader's workers.
        made: Each optimizer's updates.
        step_of: For a pass's or a gradient's number, the step that it belongs to, from 1.
        trained: The passes whose gradient updated their model.
        untrained: The passes of a trained model that no gradient went through, once training had begun.
    """

    def __init__(self, told: Sequence[Any], others: Sequence[Any] = ()) -> None:
        self.events, self.others, self.held_back = told, others, ""
        self.replicas: Sequence[Run] = ()
        self.siblings: Sequence[Run] = ()
        self.updates, self.passes = self.all(Update), {one.number: one for one in self.all(Pass)}
        self.gradients = {gradient.number: gradient for gradient in self.all(Gradient)}
        self.made = grouped(self.updates, "optimizer")
        self.steps = max(map(len, self.made.values()), default=0)
        self.step_of: dict[int, int] = {}
        counts: collections.Counter[str] = collections.Counter()
        for event in told:
            if isinstance(event, Update):
                # An optimizer that comes later, as that of a second fold does, goes on from the present step.
                counts.setdefault(event.optimizer, max(counts.values(), default=1) - 1)
                counts[event.optimizer] += 1
            elif isinstance(event, (Pass, Gradient)):
                self.step_of[event.number] = max(counts.values(), default=0) + 1
        trained = {
            one.number for update in self.updates for one in self.passes_of(update) if one.model in update.models
        }
        self.trained = [self.passes[number] for number in sorted(trained)]
        reached = {number for gradient in self.gradients.values() for number in gradient.passes}
        entries = {one.entry for one in self.trained}
        unreached = (one for one in self.passes.values() if one.number not in reached and one.entry in entries)
        # The last pass of a stopped script may have been on its way to a gradient.
        self.untrained = [one for one in unreached if self.step_of[one.number] > 1 or one.declared]
        finished = self.all(Finished)
        self.has_ended = not (finished and finished[-1].stopped)
        self.versions = finished[-1].versions if finished else ""

    def all(self, kind: type[_Event]) -> list[_Event]:
        return [event for event in self.events if isinstance(event, kind)]

    def steps_in(self, updates: int) -> int:
        """Of the first so many updates, by any optimizer."""
        return max(map(len, grouped(self.updates[:updates], "optimizer").values()), default=0)

    def passes_of(self, update: Update) -> list[Pass]:
        numbers = {number for source in update.sources for number in self.gradients[source].passes}
        return [self.passes[number] for number in sorted(numbers) if number in self.passes]

    def loss_of(self, update: Update) -> float | None:
        losses = [self.gradients[source].loss for source in update.sources]
        return float(np.mean(np.array(losses))) if losses and None not in losses else None

    @property
    def epochs(self) -> int:
        """How many have been begun: laps of a loader, or else how often the usual row has come."""
        laps = {one.lap[:2] for one in self.trained if one.lap and one.lap.taken > 1}
        steps = collections.defaultdict(set)
        for one in self.trained:
            for row in one.rows.digests if one.rows else ():
                steps[row].add(self.step_of[one.number])
        repeats = int(np.median([len(seen) for seen in steps.values()])) if steps else 0
        return max(
            collections.Counter(loader for loader, _ in laps).values(), default=repeats if repeats < self.steps else 0
        )

    @property
    def is_long(self) -> bool:
        return self.has_ended or self.epochs >= _MANY_EPOCHS

    def anywhere(self, kind: type[_Event]) -> list[_Event]:
        """The distinct events of a kind, in any process."""
        told = [*(event for run in (self, *self.replicas, *self.siblings) for event in run.events), *self.others]
        return list(dict.fromkeys(event for event in told if isinstance(event, kind)))

    @property
    def remarks(self) -> list[str]:
        return [*(remark.text for remark in self.anywhere(Remark)), *filter(None, [self.held_back])]

    def require_whole(self, path: str) -> Run:
        """For a comparison, in which a gap could hide a difference or make one."""
        gaps = [f"{gap.subject} {gap.problem}" for gap in self.anywhere(Unchecked)]
        if self.siblings:
            gaps.append(f"It trains in {len(self.siblings) + 1} processes that are no ranks of one group.")
        if gaps:
            raise UsageError(f"{path} could not be watched in full, so there is no verdict. {' '.join(gaps[:3])}")
        return self

    def curves(self) -> Curves:
        curves: Curves = {}
        for name, updates in self.made.items():
            curves[f"loss ({name})"] = [[self.loss_of(update) for update in updates]]
            curves[f"rate ({name})"] = [[max(update.rates, default=None) for update in updates]]
            sizes = [_size(before, after) for before, after in zip(updates, updates[1:])]
            curves[f"size of the update, as a share of the weights ({name})"] = [[None, *sizes]]
        return curves


def batches_of(passes: Iterable[Pass]) -> list[Rows]:
    return [one.rows for one in passes if one.rows]


def grouped(items: Iterable[_Event], field: str) -> dict[Any, list[_Event]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[getattr(item, field)].append(item)
    return dict(groups)


def _size(before: Update, after: Update) -> float | None:
    names = [name for name in after.weights if name in before.weights]
    old, new = (np.array([update.weights[name][ENTRIES] for name in names]) for update in (before, after))
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(new - old) / np.linalg.norm(old)) if names else None
