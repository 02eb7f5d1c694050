"""Handlers that follow validation's metrics: to log them, stop early, keep the best or lower the learning rate."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from typing import Any, Iterable, Mapping, Tuple

from trainlib.core.arguments import check_count, check_non_negative, is_number
from trainlib.core.logdir import files, notes
from trainlib.core.messages import VALID, IterationMessage
from trainlib.core.outline import Handler, Run, logger
from trainlib.core.scores import mode_of

# The best value so far, negated if higher is better, and the validations since.
Standing = Tuple[float, int]
_NO_BEST: Standing = (math.inf, 0)


class MetricLog(Handler):
    def begin(self, driver: Run) -> None:
        self._run = driver

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        logger.info("validation at step %d: %s", message.current_iter, dict(scores))
        self._run.write_scalars(VALID, scores, message.current_iter)


class MetricHandler(Handler):
    """Goes by one validation metric. Without a `mode`, the metric's name must say which way is better."""

    def __init__(self, score: str, mode: str | None, patience: int = 1, min_delta: float = 0.0) -> None:
        self._metric = score
        self._sign = 1 if mode_of(score, mode) == "min" else -1
        check_count("patience", patience, minimum=1)
        check_non_negative("min_delta", min_delta)
        self._patience, self._min_delta = patience, min_delta
        self._standing = _NO_BEST

    def _pick(self, metrics: Mapping[str, float]) -> float:
        if self._metric not in metrics:
            raise ValueError(f"Validation gave no score called {self._metric!r}. Its metrics are {sorted(metrics)}.")
        return metrics[self._metric]

    def _after(self, standing: Standing, value: float) -> Standing:
        best, waited = standing
        improves = self._sign * value < best - self._min_delta  # NaN never does.
        return (self._sign * value, 0) if improves else (best, waited + 1)


def check_metric_names(handlers: Iterable[Handler], names: Iterable[str]) -> None:
    """Refuse a misspelt metric before any step."""
    for handler in handlers:
        if isinstance(handler, MetricHandler):
            handler._pick(dict.fromkeys(names, 0.0))


class HistoryHandler(MetricHandler):
    """Keeps the metric's values in a file. Unlike a saved state, that outlives a run that writes no checkpoint."""

    _writes_files = True

    def _open_history(self, driver: Run, kind: str) -> None:
        name = f"{kind}.{self._metric}.json".replace("/", "_")
        self._path = driver.model_dir and os.path.join(driver.model_dir, name)
        self._history: list[tuple[int, float]] = []
        # Never to an earlier run's file, which may have an older format or end in half a line.
        self._can_append = False
        if self._path:
            self._history = notes.read(self._path, "scores", lambda pairs: [(int(at), float(v)) for at, v in pairs])

    def _replace_history(self, history: list[tuple[int, float]]) -> None:
        if history != self._history:
            self._history = history
            self._write()

    def _remember(self, iteration: int, value: float) -> None:
        self._history.append((iteration, value))
        if self._can_append and files.gfile.exists(self._path):
            with contextlib.suppress(OSError):  # Not every file system can append. Any other cause shows again.
                return notes.append(self._path, [iteration, repr(value)])
        self._write()

    def _write(self) -> None:
        if self._path:
            # As text, because JSON has no NaN.
            notes.write(self._path, "scores", [[at, repr(value)] for at, value in self._history])
            self._can_append = True


class EarlyStopping(HistoryHandler):
    """Stops when `patience` validations in a row have not beaten the best of the metric `score` by over `min_delta`.

    Example:
        fit(step, dataset, "run", epochs=100, validation=held_out, handlers=[EarlyStopping("loss", patience=3)])
    """

    def __init__(
        self, score: str = "loss", *, patience: int = 5, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        super().__init__(score, mode, patience, min_delta)

    def begin(self, driver: Run) -> None:
        self._open_history(driver, "early_stopping")
        # Validations after the checkpoint will be run again.
        self._replace_history([entry for entry in self._history if entry[0] <= driver.iteration])
        self._counted_at: int | None = None
        self._standing = self._standing_before = _NO_BEST
        for iteration, value in self._history:
            self._count(iteration, value)
        if self._standing[1] >= self._patience:
            driver.request_stop()

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        value = self._pick(scores)
        self._remember(message.current_iter, value)
        self._count(message.current_iter, value)
        if self._standing[1] >= self._patience:
            message.should_stop = f"{self._metric} has not improved in {self._patience} validations"

    def _count(self, iteration: int, value: float) -> None:
        # A resume may validate again at the step of its checkpoint. Then the later value replaces the earlier.
        if iteration != self._counted_at:
            self._counted_at, self._standing_before = iteration, self._standing
        self._standing = self._after(self._standing_before, value)


class BestCheckpoint(HistoryHandler):
    """Keeps the checkpoint at which the metric `score` was best, in a `folder` of the logdir.

    Example:
        fit(step, dataset, "run", epochs=10, validation=held_out, handlers=[BestCheckpoint()], restore_best=True)
    """

    def __init__(self, score: str = "loss", *, mode: str | None = None, folder: str = "best") -> None:
        if folder in ("", ".", "..") or os.path.basename(folder) != folder:
            raise ValueError(f"folder must be the name of one folder inside model_dir, not {folder!r}.")
        super().__init__(score, mode)
        self.folder = folder

    def begin(self, driver: Run) -> None:
        if not driver.model_dir:
            raise ValueError("BestCheckpoint needs a run with a logdir or model_dir.")
        if sum(isinstance(other, BestCheckpoint) and other.folder == self.folder for other in driver.handlers) > 1:
            raise ValueError(f"Two BestCheckpoint handlers would share {self.folder!r}. Give each its own folder.")
        self._open_history(driver, self.folder)
        self._saving = driver.saving_in(os.path.join(driver.model_dir, self.folder), keep=1)
        self._saving.checkpoints.finish_replacing()
        if self._saving.checkpoints.newest() is None:
            self._replace_history([])
        elif not self._history:
            warnings.warn(f"{self.folder} was chosen by another score, and will be replaced.", stacklevel=2)
        elif not driver.iteration:
            warnings.warn(f"{self.folder} holds an earlier run's best, and keeps it until beaten.", stacklevel=2)
        self._saving.take_over()
        self._saving.prepare()

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        value = self._pick(scores)
        # If the folder has been removed, the best that is left to keep is this one.
        if not files.gfile.exists(self._path):
            self._history = []
        standing = self._after(_NO_BEST, self._history[-1][1]) if self._history else _NO_BEST
        _, waited = self._after(standing, value)
        if not waited and self._saving.save(message.current_iter, {}):
            self._remember(message.current_iter, value)


class ReduceRateOnPlateau(MetricHandler):
    """For `fit`. Multiplies the learning rate by `factor` each time that `EarlyStopping` would stop.

    Example:
        fit(step, dataset, "run", epochs=50, validation=held_out, handlers=[ReduceRateOnPlateau(factor=0.1)])
    """

    def __init__(
        self,
        score: str = "loss",
        *,
        factor: float = 0.5,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(score, mode, patience, min_delta)
        if not (is_number(factor) and 0 < factor < 1):
            raise ValueError(f"factor must lie between 0 and 1, not {factor!r}.")
        self._factor = factor

    def begin(self, driver: Run) -> None:
        if not hasattr(driver, "step"):
            raise TypeError("ReduceRateOnPlateau works with fit alone, and cannot change a graph's learning rate.")
        self._learning_rates = driver.step.learning_rates
        self._learning_rates.check_are_numbers("ReduceRateOnPlateau")
        if not driver.iteration:
            self._standing = _NO_BEST

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        best, waited = self._after(self._standing, self._pick(scores))
        self._standing = best, waited % self._patience
        if waited and not self._standing[1]:
            for learning_rate in self._learning_rates.variables:
                learning_rate.assign(learning_rate * self._factor)

    def state_to_save(self) -> list[Any]:
        return [repr(self._standing[0]), self._standing[1]]  # As text, because JSON has no infinity.

    def restore_state(self, state: list[Any]) -> None:
        self._standing = float(state[0]), state[1]
