"""Takes a few steps with a graph, and emits events as a script's recorders do."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Iterator

import numpy as np

from trainspec.watch.comparing.snapshots import Snapshot
from trainspec.watch.events import Event, Gradient, NotFinite, Remark, Tensors, Update
from trainspec.watch.recordings.recording import Samples
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.rerun import snapshot
from trainspec.watch.runners.graph.session import InputEnded, NumericsError, Session
from trainspec.watch.summaries import summary


@dataclasses.dataclass
class History:
    """What the steps did. The variables are kept whole only at the start and the checkpoint, so that large models fit.

    Attributes:
        saved: The variables that a checkpoint holds. `trace` has only these.
        checkpoint_step: The step after which `checkpoint` was written, when the variables held `at_checkpoint`.
        changed: The variables that left their initial value.
    """

    initial: Tensors
    saved: set[str]
    checkpoint_step: int
    checkpoint: str = ""
    at_checkpoint: Tensors = dataclasses.field(default_factory=dict)
    trace: list[Snapshot] = dataclasses.field(default_factory=list)
    samples: list[Samples] = dataclasses.field(default_factory=list)
    changed: set[str] = dataclasses.field(default_factory=set)
    is_finite: bool = True

    @property
    def still(self) -> Tensors:
        return {name: value for name, value in self.initial.items() if name not in self.changed}


def take_steps(model: Model, session: Session, history: History, steps: int, folder: Path) -> Iterator[Event]:
    """Fill in the history. It ends early with the input, or at the first value that is not finite."""
    counter = "" if model.global_step is None else model.global_step.op.name
    for name, value in history.initial.items():
        if model.variables[name].trainable and not np.isfinite(value).all():
            history.is_finite = False
            yield NotFinite(name, f"holds {value[~np.isfinite(value)].flat[0]} from the start.")
    while session.finished < steps and history.is_finite:
        try:
            losses, samples = session.step()
        except NumericsError as error:
            history.is_finite = False
            yield NotFinite(error.op_name, f"raised an error. {error}")
            return
        except InputEnded:
            if session.finished < 2:
                raise
            yield Remark(f"The input ended after {session.finished} steps.")
            return
        values, number = session.read(), session.finished
        history.trace.append(snapshot(number, {name: values[name] for name in values if name in history.saved}))
        history.samples.append(samples)
        history.changed.update(name for name, old in history.still.items() if values[name].tobytes() != old.tobytes())
        # A train op's value need not be the loss, so only one that is not finite is evidence.
        loss = next((float(one) for one in losses if not np.isfinite(one)), None)
        weights = _summaries(model, history.initial, values)
        history.is_finite = loss is None and all(np.isfinite(values[name]).all() for name in weights)
        yield Gradient(number, "", loss)
        count = int(values[counter]) if counter in values else None
        yield Update("", "", sources=[number], weights=weights, step_count=count, counter=counter)
        if number == history.checkpoint_step and history.saved:
            history.checkpoint, history.at_checkpoint = session.save(str(folder / "model")), values


def _summaries(model: Model, initial: Tensors, values: Tensors) -> Tensors:
    """Of the trainable variables, and of other state that has ceased to be finite."""
    found = {}
    for name, value in values.items():
        variable, is_finite = model.variables[name], np.isfinite(value)
        # Other state may start at a marker, as a best loss so far starts at infinity.
        has_broken = (
            variable.collection != "local" and not is_finite.all() and (np.isfinite(initial[name]) > is_finite).any()
        )
        if variable.trainable or has_broken:
            found[name] = summary(value, with_sums=True)
    return found
