"""Keeps an adapter's events, and acts out what a scenario scripts."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Collection, Iterable, Mapping

import numpy as np

from trainspec.spec.events import Batch, CutOff, Step
from trainspec.spec.scenario import CPU, Scenario


class Recorder:
    """Return its `events` from `run`.

    Attributes:
        finished: The number of updates so far. After a resume, set it from the framework's own counter.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.events: list[Any] = []
        self.finished = 0
        self._scenario = scenario
        self._training_rows = len(scenario.problem.table["row"])
        self._batches = 0

    def add(self, event: Any) -> None:
        self.events.append(event)

    def batch(
        self, rows: Collection[int], training: bool = True, kept: Any = None, noise: Iterable[float] | None = None
    ) -> None:
        """Call this as the model runs. It raises `CutOff` where the scenario asks for that: let it through."""
        if min(rows, default=0) < self._training_rows:
            self.cut_if_due()
            self._batches += 1
        mask = None if kept is None else np.array(kept)
        drawn = None if noise is None else [float(number) for number in noise]
        self.add(Batch([int(row) for row in rows], bool(training), mask, drawn))

    def cut_if_due(self) -> None:
        """For a model that cannot raise, call this before each micro-batch of training."""
        if self._batches == self._scenario.cut_after:
            raise CutOff(self.events)

    def step(self, loss: float, variables: Mapping[str, Any], device: str = CPU) -> None:
        self.finished += 1
        self.add(Step(self.finished, loss, {name: np.array(value) for name, value in variables.items()}, device))

    def score(self) -> float:
        """The scripted score of a validation that is held now."""
        return self._scenario.score_after(self.finished)

    @staticmethod
    def read_files(path: str | Path) -> dict[str, bytes]:
        """The contents of a file, or of every file under a folder, by name."""
        path = Path(path)
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        return {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
