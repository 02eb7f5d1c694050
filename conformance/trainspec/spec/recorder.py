"""Keeps an adapter's events, and acts out what a scenario scripts."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Collection, Iterable, Mapping

import numpy as np

from trainspec.spec.events import Batch, CutOff, Event, Step
from trainspec.spec.scenario import CPU, Scenario

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Recorder:
    """Collects an adapter's events, and acts out the crash and the metrics that a scenario scripts.

    Call its methods as the trainer runs, and return its `events` from `run`.

    Attributes:
        finished: The number of updates so far. After a resume, set it from the framework's own counter.

    >>> from trainspec_fixtures import tables
    >>> scenario = Scenario(tables.mlp(), data=Data())
    >>> recorder = Recorder(scenario)
    >>> recorder.batch([0, 1, 2, 3])
    >>> recorder.step(0.69, scenario.problem.initial)
    >>> recorder.add(EpochEnded())
    >>> [type(event).__name__ for event in recorder.events]
    ['Batch', 'Step', 'EpochEnded']
    """

    def __init__(self, scenario: Scenario) -> None:
        self.events: list[Event] = []
        self.finished = 0
        self._scenario = scenario
        self._training_examples = len(scenario.problem.table["row"])
        self._batches = 0

    def add(self, event: Event) -> None:
        self.events.append(event)

    def batch(
        self,
        rows: Collection[int],
        training: bool = True,
        kept: ArrayLike | None = None,
        noise: Iterable[float] | None = None,
    ) -> None:
        """Call this as the model runs. It raises `CutOff` where the scenario asks for that: let it through."""
        if min(rows, default=0) < self._training_examples:
            self.cut_if_due()
            self._batches += 1
        mask = None if kept is None else np.array(kept)
        numbers = None if noise is None else [float(number) for number in noise]
        self.add(Batch([int(row) for row in rows], bool(training), mask, numbers))

    def cut_if_due(self) -> None:
        """For a model that cannot raise, call this before each micro-batch of training."""
        if self._batches == self._scenario.cut_after:
            raise CutOff(self.events)

    def step(self, loss: float, variables: Mapping[str, ArrayLike], device: str = CPU) -> None:
        """Call this after each update. It copies the variables."""
        self.finished += 1
        self.add(Step(self.finished, loss, {name: np.array(value) for name, value in variables.items()}, device))

    def score(self) -> float:
        """The scripted metric of a validation that is held now."""
        return self._scenario.score_after(self.finished)

    @staticmethod
    def read_files(path: str | Path) -> dict[str, bytes]:
        """The contents of a file, or of every file under a folder, by name."""
        path = Path(path)
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        return {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
