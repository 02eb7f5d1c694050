"""What an adapter reports of a run, in the order in which it happened."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, NamedTuple, Sequence


class Step(NamedTuple):
    """One finished update.

    Attributes:
        number: Counts from 1, across resumes.
        loss: From before the update. It is not judged in a scenario with `data`, where `Logged` has the loss.
        variables: Arrays from after it, by name, moving statistics included.
        device: Where the update ran, "cpu" or "gpu". A run on the GPU must say so.
    """

    number: int
    loss: float
    variables: Mapping[str, Any]
    device: str = "cpu"


@dataclasses.dataclass
class Batch:
    """The model was run on these rows, of training or of validation. A replica whose share is empty reports no rows.

    Attributes:
        training: Whether the model was in training mode.
        kept: If it has dropout, where that layer's output is not zero.
        noise: With `Data.augment`, the number that the input pipeline drew for each example.
    """

    rows: Sequence[int]
    training: bool = True
    kept: Any = None
    noise: Sequence[float] | None = None


@dataclasses.dataclass
class EpochEnded:
    """By the framework's own account."""


@dataclasses.dataclass
class Validated:
    """A round of validation has ended, with this mean loss by the framework's own account."""

    loss: float


@dataclasses.dataclass
class Logged:
    """What the framework's logger got. `step` is the framework's count of updates, this one included."""

    step: int
    loss: float | None = None
    rate: float | None = None


@dataclasses.dataclass
class Saved:
    """This replica wrote the weights to a checkpoint."""


@dataclasses.dataclass
class Ended:
    """A call of `fit` has returned.

    Attributes:
        variables: As the model holds them now.
        best: As the best checkpoint holds them.
        averages: The moving averages of the trained variables.
        best_files: The contents of the best checkpoint's files, by name. `Recorder.read_files` gives them.
    """

    variables: Mapping[str, Any]
    best: Mapping[str, Any] | None = None
    averages: Mapping[str, Any] | None = None
    best_files: Mapping[str, bytes] | None = None


@dataclasses.dataclass
class OnReplica:
    """An event of another replica than the first, where one process runs them all."""

    index: int
    event: Any


class CutOff(Exception):
    """Stands for the death of the process, at `Scenario.cut_after`. It carries the events so far."""

    def __init__(self, events: Sequence[Any]) -> None:
        super().__init__("The run is cut off here, as its scenario asks.")
        self.events = events
