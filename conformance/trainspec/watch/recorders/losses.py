"""Emits what a loss function of Keras or TensorFlow is fed, the first few times."""

from __future__ import annotations

import collections
from typing import Callable

import numpy as np

from trainspec.watch import summaries
from trainspec.watch.events import LossInput
from trainspec.watch.recorders.watcher import Watcher

_EMITTED_AT, _MOST_ENTRIES = (1, 2, 8), 2**20


class Losses:
    """Attributes:
    on_targets: What to call with the classes that a loss was given as its target.
    sees_regularizers: Whether a regularization loss that was not seen being made was not made.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._times: collections.Counter[object] = collections.Counter()
        self.sees_regularizers = False
        self.on_targets: list[Callable[[np.ndarray], None]] = []

    def see(self, event: LossInput, arrays: list[np.ndarray]) -> None:
        """`arrays` may hold the prediction, with its classes on the last axis, and then the target."""
        site = event.where, event.function, event.expects, event.shape, event.target_shape
        self._times[site] += 1
        if self._times[site] not in _EMITTED_AT:
            return
        if arrays and arrays[0].size and arrays[0].ndim:
            some = arrays[0][: max(2, _MOST_ENTRIES // arrays[0][0].size)]
            event = summaries.with_values(event._replace(shape=arrays[0].shape), some, -1)
        self._watcher.emit(event)
        if len(arrays) > 1:
            for action in self.on_targets:
                action(arrays[1])
