"""What `fit` returns, and writes for TensorBoard."""

from __future__ import annotations

import math
import time
from typing import Any, Mapping

import numpy as np

from trainlib.core.handlers import MetricLog
from trainlib.core.messages import IterationMessage
from trainlib.core.outline import Run
from trainlib.eager import outcomes
from trainlib.eager.step import TrainStep


class History(MetricLog):
    """An entry has the mean losses of the updates since the one before, and the last one's learning rate."""

    def __init__(self, step: TrainStep, interval: int) -> None:
        self.interval, self._names = interval, [objective.name for objective in step.objectives]
        self.lists: dict[str, list[Any]] = {name: [] for name in ("step", "epoch", *self._names, "learning_rate")}
        self._sums = np.zeros((len(self._names), 2))
        self._latest: dict[str, Any] = {}
        self._shown: dict[str, float | list[float]] = {}

    def begin(self, driver: Run) -> None:
        super().begin(driver)
        self._added_at = time.perf_counter()
        self._timed = driver.iteration, self._added_at

    def add(self, updates: np.ndarray, step_before: int, epoch: int) -> dict[str, float | list[float]]:
        """Take the records of the updates after `step_before`. Return the latest loss, as handlers are shown it."""
        if not len(updates):
            return self._shown
        started, self._added_at, step = self._added_at, time.perf_counter(), step_before
        losses = updates[:, outcomes.FIRST_LOSS :]
        # In NumPy, since a Python loop over the updates would take a tenth as long as small steps do.
        counted = np.stack([np.nan_to_num(losses), ~np.isnan(losses)], -1)
        for part in np.split(counted, range(self.interval - step % self.interval, len(updates), self.interval)):
            # `cumsum` adds in order, so that the sums do not depend on where a call ended.
            self._sums, step = np.vstack([[self._sums], part]).cumsum(0)[-1], step + len(part)
            learning_rate = float(updates[step - step_before - 1, outcomes.LEARNING_RATE])
            self._latest = {"step": step, "epoch": epoch, "learning_rate": learning_rate}
            self._latest_at = started + (self._added_at - started) * (step - step_before) / len(updates)
            if step % self.interval == 0:
                self._enter()
        latest = [_last_number(column) for column in losses.T]
        self._shown = {"loss": latest if len(latest) > 1 else latest[0]}
        return self._shown

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        super().after_validation(message, scores)
        for name, value in {"step": message.current_iter, **scores}.items():
            self.lists.setdefault(f"val_{name}", []).append(value)

    def end(self, driver: Run) -> None:
        if self._latest:
            self._enter()

    def _enter(self) -> None:
        entry = {**self._latest, **dict(zip(self._names, _means(self._sums)))}
        for name, value in entry.items():
            self.lists[name].append(value)
        step = entry.pop("step")
        entry["global_step/sec"] = (step - self._timed[0]) / (self._latest_at - self._timed[1])
        self._run.write_scalars("", entry, step)
        self._sums[:], self._latest, self._timed = 0, {}, (step, self._latest_at)


def _last_number(losses: np.ndarray) -> float:
    numbers = losses[~np.isnan(losses)]
    return float(numbers[-1]) if len(numbers) else math.nan


def _means(sums: np.ndarray) -> list[float]:
    """NaN for a network that had no turn, or only updates that overflowed."""
    return [float(total / count) if count else float("nan") for total, count in sums]
