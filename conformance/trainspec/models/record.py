"""Makes a recording of the user's model."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.errors import UsageError
from trainspec.models.defaults import MAX_MEGABYTES, RECORDED_STEPS
from trainspec.models.model import Build, Model
from trainspec.models.recording import Initial, Packer, Recording, check_size, is_uniform, save
from trainspec.models.running import Draws, Run
from trainspec.models.sketch import sketch
from trainspec.models.sources import constants, hidden_sources
from trainspec.outputs import RECORDING, check_writable
from trainspec.scenario import Step

# Smaller constants are shapes, axes and hyperparameters.
_SMALLEST_DATA = 8


def environment() -> str:
    return f"TensorFlow {tf.__version__}, Python {platform.python_version()}"


def initial_values(run: Run) -> dict[str, Initial]:
    """The variables worth tracing. A local one that the step does not use may be counting a pipeline's epochs."""
    found = {}
    for name, value in run.read().items():
        variable = run.model.variables[name]
        used, local = variable.op in run.model.ops, variable.collection == "local"
        if used or not local:
            found[name] = Initial(value, essential=used and (variable.trainable or not local))
    return found


def data_constants(model: Model) -> dict[str, np.ndarray]:
    values = {op.name: tf.make_ndarray(op.get_attr("value")) for op in constants(model)}
    return sketch({name: v for name, v in values.items() if v.size >= _SMALLEST_DATA and not is_uniform(v)})


def traced_step(run: Run, names: Any, replay: Draws | None = None) -> tuple[Step, Draws]:
    losses, draws = run.step(replay)
    values = run.read()
    loss: Any = losses
    return Step(run.finished, loss, sketch({name: values[name] for name in names})), draws


def record(build: Build, path: Path, steps: int = RECORDED_STEPS, max_megabytes: float = MAX_MEGABYTES) -> Recording:
    if steps < 1:
        raise UsageError(f"A recording needs at least 1 step, not {steps}.")
    if not max_megabytes > 0:
        raise UsageError(f"--max-mb must be positive, not {max_megabytes:g}.")
    check_writable(path, RECORDING)
    model = Model(build)
    with Run(model, rewrite=True) as run:
        recording = Recording(environment(), initial_values(run), [], [], hidden_sources(model), data_constants(model))
        # A running count, so that too large a run ends before it fills the memory.
        so_far = Packer()
        for value, _ in recording.initial.values():
            so_far.add(value)
        while run.finished < steps:
            step, draws = traced_step(run, recording.initial)
            recording.trace.append(step)
            recording.draws.append(draws)
            for value in draws.values():
                so_far.add(value)
            check_size(so_far.size, 1e6 * max_megabytes, run.finished)
    save(recording, path, 1e6 * max_megabytes)
    return recording
