"""Early stopping and the best checkpoint."""

from __future__ import annotations

import math
import os
import warnings
from typing import Mapping

from trainlib.core.arguments import check_count, check_non_negative
from trainlib.core.logdir import files, notes
from trainlib.core.messages import IterationMessage
from trainlib.core.outline import Handler, Run
from trainlib.core.scores import mode_of


class FollowsScore(Handler):
    """Goes by one validation metric. Without a `mode`, the metric's name must say which way is better."""

    def __init__(self, score: str, mode: str | None) -> None:
        self._score = score
        self._sign = 1 if mode_of(score, mode) == "min" else -1

    def _pick(self, scores: Mapping[str, float]) -> float:
        if self._score not in scores:
            raise ValueError(f"Validation gave no score called {self._score!r}, only {sorted(scores)}.")
        return scores[self._score]

    def _cost(self, score: float) -> float:
        """Lower is better, and NaN is the worst."""
        return math.inf if math.isnan(score) else self._sign * score


class ScoreHandler(FollowsScore):
    """Keeps the scores that it needs in a file, so that a resume remembers them."""

    _writes_files = True

    def __init__(self, score: str, mode: str | None, kind: str) -> None:
        super().__init__(score, mode)
        self._file_name = f"{kind}.{score}.json".replace("/", "_")
        self._path = ""
        self._history: list[tuple[int, float]] = []

    def begin(self, driver: Run) -> None:
        self._path = driver.model_dir and os.path.join(driver.model_dir, self._file_name)
        self._history, self._can_append = [], False
        if self._path:
            self._history = notes.read(self._path, "scores", lambda scores: [(int(i), float(s)) for i, s in scores])

    def _replace_history(self, history: list[tuple[int, float]]) -> None:
        is_changed, self._history = history != self._history, history
        if self._path and is_changed:
            self._write()

    def _remember(self, iteration: int, score: float) -> None:
        self._history.append((iteration, score))
        if self._can_append and files.gfile.exists(self._path):
            try:
                notes.append(self._path, [iteration, repr(score)])
            except OSError:  # Not every file system can append. Any other cause shows again.
                self._write()
        elif self._path:
            self._write()

    def _write(self) -> None:
        # As text, because JSON has no NaN.
        notes.write(self._path, "scores", [[at, repr(score)] for at, score in self._history])
        # Never to an earlier run's file, which may have an older format or end in half a line.
        self._can_append = True


class EarlyStopping(ScoreHandler):
    """Stops when `patience` validations in a row have not beaten the best `score` by more than `min_delta`."""

    def __init__(
        self, score: str = "loss", *, patience: int = 5, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        super().__init__(score, mode, "early_stopping")
        check_count("patience", patience, minimum=1)
        check_non_negative("min_delta", min_delta)
        self._patience = patience
        self._min_delta = min_delta

    def begin(self, driver: Run) -> None:
        super().begin(driver)
        # Validations after the checkpoint will be run again.
        self._replace_history([entry for entry in self._history if entry[0] <= driver.iteration])
        self._counted_at: int | None = None
        self._standing = self._standing_before = (math.inf, 0)  # The best cost, and the validations since.
        for iteration, score in self._history:
            self._count(iteration, score)
        if self._out_of_patience():
            driver.request_stop()

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        score = self._pick(scores)
        self._remember(message.current_iter, score)
        self._count(message.current_iter, score)
        if self._out_of_patience():
            message.should_stop = f"{self._score} has not improved in {self._patience} validations"

    def _count(self, iteration: int, score: float) -> None:
        # A resume may validate again at the step of its checkpoint. Then the later score replaces the earlier.
        if iteration != self._counted_at:
            self._counted_at, self._standing_before = iteration, self._standing
        best, waited = self._standing_before
        self._standing = (self._cost(score), 0) if self._cost(score) < best - self._min_delta else (best, waited + 1)

    def _out_of_patience(self) -> bool:
        return self._standing[1] >= self._patience


class BestCheckpoint(ScoreHandler):
    """Keeps the checkpoint with the best validation `score`, in a `folder` of the run's own."""

    def __init__(self, score: str = "loss", *, mode: str | None = None, folder: str = "best") -> None:
        if folder in ("", ".", "..") or os.path.basename(folder) != folder:
            raise ValueError(f"folder must be the name of one folder inside model_dir, not {folder!r}.")
        super().__init__(score, mode, folder)
        self._folder = folder

    def begin(self, driver: Run) -> None:
        if not driver.model_dir:
            raise ValueError("BestCheckpoint needs a run with a logdir or model_dir.")
        if sum(isinstance(other, BestCheckpoint) and other._folder == self._folder for other in driver.handlers) > 1:
            raise ValueError(f"Two BestCheckpoint handlers would share {self._folder!r}. Give each its own folder.")
        super().begin(driver)
        self._saving = driver.saving_in(os.path.join(driver.model_dir, self._folder), keep=1)
        self._saving.checkpoints.finish_replacing()
        if self._saving.checkpoints.newest() is None:
            self._replace_history([])
        elif not self._history:
            warnings.warn(f"{self._folder} was chosen by another score, and will be replaced.", stacklevel=2)
        elif not driver.iteration:
            warnings.warn(f"{self._folder} holds an earlier run's best, and keeps it until beaten.", stacklevel=2)
        self._saving.take_over()
        self._saving.prepare()

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        score = self._pick(scores)
        # If the folder has been removed, the best that is left to keep is this one.
        if not files.gfile.exists(self._path):
            self._history = []
        best = self._cost(self._history[-1][1]) if self._history else math.inf
        if self._cost(score) < best and self._saving.save(message.current_iter, {}):
            self._remember(message.current_iter, score)
