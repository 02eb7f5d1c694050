"""Describes a model's batches, and for one that keeps coming, looks for the data that it was cut from."""

from __future__ import annotations

import collections
import importlib
import sys
import threading
from typing import Any, Iterator

import numpy as np

from trainspec.watch.inside import summaries
from trainspec.watch.inside.events import Rows
from trainspec.watch.inside.places import frames, is_users
from trainspec.watch.inside.witness import witness

_SUSPICIOUS_REPEATS, _MOST_ITEMS, _MOST_ENTRIES = 8, 16, 2**27
_repeats: collections.Counter[int] = collections.Counter()


def rows_of(arrays: list[np.ndarray]) -> Rows | None:
    rows = summaries.rows_of(arrays, whole=not witness.auditing)
    if rows and rows.digests:
        key = hash(frozenset(rows.digests))
        _repeats[key] += 1
        if _repeats[key] == _SUSPICIOUS_REPEATS and arrays[0].ndim and arrays[0].size:
            return rows._replace(cut_from=max((_rows_if_holding(one, arrays[0]) for one in _variables()), default=0))
    return rows


def _variables() -> Iterator[Any]:
    """The script's own, and what they hold directly. A graph calls back on another thread than the script's."""
    for frame in frames(sys._current_frames()[threading.main_thread().ident or 0]):
        for value in (
            [*frame.f_locals.values(), *frame.f_globals.values()] if is_users(frame.f_code.co_filename) else ()
        ):
            yield value
            if isinstance(value, (tuple, list, dict)) and len(value) <= _MOST_ITEMS:
                yield from value.values() if isinstance(value, dict) else value


def _rows_if_holding(value: Any, batch: np.ndarray) -> int:
    is_array = isinstance(value, np.ndarray) or type(value).__name__ in ("Tensor", "EagerTensor")
    if not is_array or tuple(value.shape)[1:] != batch.shape[1:] or not len(value.shape):
        return 0
    if not len(batch) < len(value) <= _MOST_ENTRIES // batch[0].size:
        return 0
    if hasattr(value, "detach"):
        value = importlib.import_module("trainspec.watch.inside.pytorch.tensors").as_array(value)
    table = np.asarray(value).reshape(len(value), -1)
    return len(table) if (table.astype(batch.dtype, copy=False) == batch[0].ravel()).all(1).any() else 0
