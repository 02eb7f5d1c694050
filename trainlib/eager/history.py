"""What `fit` returns, and writes for TensorBoard."""

from __future__ import annotations

import time
from typing import Any, Mapping

import numpy as np

from trainlib.core.handlers import MetricLog
from trainlib.core.messages import IterationMessage
from trainlib.core.outline import Run
from trainlib.eager.step import Outcome, TrainStep


class History(MetricLog):
    """An entry has the mean losses of the updates since the one before, and the last one's learning rate."""

    def __init__(self, step: TrainStep, interval: int) -> None:
        self.interval, self._names = interval, [objective.name for objective in step.objectives]
        self.lists: dict[str, list[Any]] = {name: [] for name in ("step", "epoch", *self._names, "learning_rate")}
        self._sums = np.zeros((len(self._names), 2))
        self._latest: dict[str, Any] = {}

    def begin(self, driver: Run) -> None:
        super().begin(driver)
        self._timed = driver.iteration, time.perf_counter()

    def add(self, outcome: Outcome, step: int, epoch: int) -> dict[str, Any]:
        """Return the loss as handlers are shown it."""
        if not outcome.updates:
            return {}
        self._sums += np.asarray(outcome.losses)
        self._latest = {"step": step, "epoch": epoch, "learning_rate": float(outcome.learning_rate)}
        if step % self.interval == 0:
            self._enter()
        losses = _means(np.asarray(outcome.losses))
        return {"loss": losses if len(losses) > 1 else losses[0]}

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        super().after_validation(message, scores)
        for name, value in {"step": message.current_iter, **scores}.items():
            self.lists.setdefault(f"val_{name}", []).append(value)

    def end(self, driver: Run) -> None:
        if self._latest:
            self._enter()

    def _enter(self) -> None:
        entry, now = {**self._latest, **dict(zip(self._names, _means(self._sums)))}, time.perf_counter()
        for name, value in entry.items():
            self.lists[name].append(value)
        step = entry.pop("step")
        entry["global_step/sec"] = (step - self._timed[0]) / (now - self._timed[1])
        self._run.write_scalars("", entry, step)
        self._sums[:], self._latest, self._timed = 0, {}, (step, now)


def _means(sums: np.ndarray) -> list[float]:
    """NaN for a network that had no turn, or only updates that overflowed."""
    return [float(total / count) if count else float("nan") for total, count in sums]
