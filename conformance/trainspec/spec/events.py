"""What an adapter reports of a run, in the order in which it happened."""

from __future__ import annotations

import dataclasses
from typing import Mapping, NamedTuple, Sequence, Union

import numpy as np


class Step(NamedTuple):
    """The optimizer has made one update.

    Attributes:
        number: Counts from 1, across resumes.
        loss: From before the update. It is not judged in a scenario with `data`, where `Logged` has the loss.
        variables: Arrays from after it, by name, moving statistics included.
        device: Where the update ran, "cpu" or "gpu". A run on the GPU must say so.

    >>> step = Step(1, loss=0.69, variables={"unit/bias": np.zeros(1)})
    """

    number: int
    loss: float
    variables: Mapping[str, np.ndarray]
    device: str = "cpu"


@dataclasses.dataclass
class Batch:
    """The model was run on one micro-batch, of training or of validation. `Recorder.batch` makes these.

    Attributes:
        rows: The ids of its examples, from the table's column "row". A replica whose share is empty reports none.
        training: Whether the model was in training mode.
        kept: If it has dropout, where that layer's output is not zero.
        noise: With `Data.augment`, the random number that the input pipeline sampled for each example.
    """

    rows: Sequence[int]
    training: bool = True
    kept: np.ndarray | None = None
    noise: Sequence[float] | None = None


@dataclasses.dataclass
class EpochEnded:
    """The framework says that an epoch has ended."""


@dataclasses.dataclass
class Validated:
    """A round of validation has ended. `loss` is the mean validation loss, as the framework computed it."""

    loss: float


@dataclasses.dataclass
class Logged:
    """The framework wrote to its logger.

    Attributes:
        step: The framework's count of updates, this one included.
        rate: The learning rate.

    >>> event = Logged(step=10, loss=0.42, rate=1e-3)
    """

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
        variables: The arrays that the model holds now, by name.
        best: The arrays that the best checkpoint holds.
        averages: The moving averages of the trained variables.
        best_files: The contents of the best checkpoint's files, by name. `Recorder.read_files` gives them.

    >>> event = Ended({"unit/bias": np.ones(1)}, best={"unit/bias": np.zeros(1)})
    """

    variables: Mapping[str, np.ndarray]
    best: Mapping[str, np.ndarray] | None = None
    averages: Mapping[str, np.ndarray] | None = None
    best_files: Mapping[str, bytes] | None = None


@dataclasses.dataclass
class OnReplica:
    """Wraps the event of a replica other than the first, where one process runs them all.

    >>> event = OnReplica(1, EpochEnded())
    """

    index: int
    event: Event


Event = Union[Step, Batch, EpochEnded, Validated, Logged, Saved, Ended, OnReplica]
"""The type of whatever an adapter's `run` gives."""


class CutOff(Exception):
    """A simulated crash, which `Recorder.batch` raises at `Scenario.cut_after`. It carries the events so far.

    An adapter lets it through, and saves nothing on the way out.
    """

    def __init__(self, events: Sequence[Event]) -> None:
        super().__init__("The run has a simulated crash here, as its scenario asks.")
        self.events = events
