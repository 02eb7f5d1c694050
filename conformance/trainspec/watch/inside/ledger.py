"""What is known of each variable of Keras or TensorFlow, to be told at the end."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterable, Sequence

import numpy as np

from trainspec.watch.inside import events, summaries
from trainspec.watch.inside.witness import witness


@dataclasses.dataclass
class Entry:
    """The fields of `events.Parameter`, with the variable and its first summary.

    Attributes:
        sources: The gradients that have been taken since its last update.
    """

    variable: Any
    name: str
    where: str = ""
    model: str = ""
    optimizer: str = ""
    has_gradient: bool = False
    moved: bool = False
    loaded: bool = False
    fate: str = ""
    is_statistic: bool = False
    _firsts: dict[bool, np.ndarray] = dataclasses.field(default_factory=dict)
    sources: list[int] = dataclasses.field(default_factory=list)

    def see(self, value: Any) -> np.ndarray:
        return self.note(summaries.summary(value, whole=not witness.auditing))

    def note(self, summary: np.ndarray, from_graph: bool = False) -> np.ndarray:
        """A graph rounds a norm otherwise than NumPy does, so only like is compared with like."""
        self.moved = self.moved or not np.array_equal(summary, self._firsts.setdefault(from_graph, summary))
        return summary


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self._names: dict[str, int] = {}

    def entry(self, key: Any, name: str, variable: Any) -> Entry:
        if id(key) not in self.entries:
            if not self.entries:
                witness.closing.append(self._tell)
            self.entries[id(key)] = Entry(variable, self.unique(name))
        return self.entries[id(key)]

    def unique(self, name: str) -> str:
        self._names[name] = self._names.get(name, 0) + 1
        return name if self._names[name] == 1 else f"{name} {self._names[name]}"

    def of(self, variable: Any) -> Entry:
        """One for a Keras variable and TensorFlow's inside it."""
        inner = getattr(variable, "_value", None)
        key = inner if hasattr(inner, "handle") else variable
        return self.entry(key, getattr(variable, "path", None) or variable.name.partition(":")[0], variable)

    def _tell(self) -> None:
        for one in self.entries.values():
            if one.is_statistic:
                witness.tell(events.Statistic(one.name, one.where, one.moved))
            elif one.optimizer or one.has_gradient:
                facts = one.optimizer, one.has_gradient, one.moved, one.loaded
                witness.tell(events.Parameter(one.name, one.where, *facts, fate=one.fate))


def seen(entries: Iterable[Entry], values: Iterable[Any]) -> dict[str, np.ndarray]:
    return {entry.name: entry.see(value) for entry, value in zip(entries, values)}


def summarised(names: Iterable[str], values: Iterable[Any]) -> dict[str, np.ndarray]:
    return {name: summaries.summary(value, whole=not witness.auditing) for name, value in zip(names, values)}


def update_of(optimizer: str, where: str, entries: Sequence[Entry], **fields: Any) -> events.Update:
    """It takes up the gradients that are waiting."""
    sources = sorted({number for entry in entries for number in entry.sources} or witness.loose_gradients)
    witness.loose_gradients = []
    for entry in entries:
        entry.sources, entry.optimizer = [], optimizer
        if witness.orders.saves:
            witness.weight_shapes.add(tuple(map(int, entry.variable.shape)))
    models = sorted({entry.model for entry in entries})
    return events.Update(optimizer, where, sources=sources, models=models, weights={}, **{"rates": [], **fields})


ledger = Ledger()
