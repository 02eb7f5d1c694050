"""Describes a model's batches, and for one that keeps coming, looks for the data that it was cut from."""

from __future__ import annotations

import collections
import importlib
import sys
import threading
from typing import Any, Callable, Iterator

import numpy as np

from trainspec.watch import summaries
from trainspec.watch.events import Batch
from trainspec.watch.recorders.places import frames, is_users
from trainspec.watch.recorders.watcher import Watcher

_SUSPICIOUS_REPEATS, _MOST_ITEMS, _MOST_ENTRIES = 8, 16, 2**27


class Batches:
    def __init__(self, watcher: Watcher) -> None:
        self._with_sums = not watcher.auditing
        self._repeats: collections.Counter[int] = collections.Counter()

    def of(self, arrays: list[np.ndarray]) -> Batch | None:
        batch = summaries.batch_of(arrays, self._with_sums)
        if batch and batch.digests:
            key = hash(frozenset(batch.digests))
            self._repeats[key] += 1
            if self._repeats[key] == _SUSPICIOUS_REPEATS and arrays[0].ndim and arrays[0].size:
                return batch._replace(
                    cut_from=max((_length_if_holding(one, arrays[0]) for one in _variables()), default=0)
                )
        return batch


def _variables() -> Iterator[object]:
    """The script's own, and what they hold directly. A graph calls back on another thread than the script's."""
    stack = frames(sys._current_frames()[threading.main_thread().ident or 0])
    for frame in (frame for frame in stack if is_users(frame.f_code.co_filename)):
        for value in [*frame.f_locals.values(), *frame.f_globals.values()]:
            yield value
            if isinstance(value, (tuple, list, dict)) and len(value) <= _MOST_ITEMS:
                yield from value.values() if isinstance(value, dict) else value


def _length_if_holding(value: Any, batch: np.ndarray) -> int:
    is_array = isinstance(value, np.ndarray) or type(value).__name__ in ("Tensor", "EagerTensor")
    if not is_array or tuple(value.shape)[1:] != batch.shape[1:] or not len(value.shape):
        return 0
    if not len(batch) < len(value) <= _MOST_ENTRIES // batch[0].size:
        return 0
    table = as_array(value).reshape(len(value), -1)
    return len(table) if (table.astype(batch.dtype, copy=False) == batch[0].ravel()).all(1).any() else 0


def as_array(value: object) -> np.ndarray:
    """Of a tensor of any framework."""
    if hasattr(value, "detach"):
        value = importlib.import_module(f"{__package__}.pytorch.tensors").as_array(value)
    return np.asarray(value)


def tapped(watcher: Watcher, function: Callable[[list[np.ndarray]], None]) -> Callable[..., list[None]]:
    """As a callback that a compiled step hands its tensors to."""

    def callback(*tensors: object) -> list[None]:
        if not watcher.is_over:
            with watcher.guard():
                function(list(map(as_array, tensors)))
        return []

    return callback
