"""The runner of a function that builds a TensorFlow graph."""

from __future__ import annotations

import platform
import tempfile
from pathlib import Path
from typing import Iterator, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.spec.errors import UsageError
from trainspec.watch import debug
from trainspec.watch.comparing.replay import Replay, noise_between
from trainspec.watch.comparing.snapshots import LOSS, UPDATE, Trace
from trainspec.watch.events import Event, Remark, Unchecked
from trainspec.watch.findings import listed
from trainspec.watch.recordings.archive import Writer
from trainspec.watch.recordings.recording import ANCHORED, FREE, NOISE_OF, Inputs, Recording
from trainspec.watch.run import Run
from trainspec.watch.runners.graph import inspection
from trainspec.watch.runners.graph.audit import History, take_steps
from trainspec.watch.runners.graph.matching import traced_variables
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.replay import PERTURBATIONS, GraphReplay, data_constants
from trainspec.watch.runners.graph.rerun import Rerun, snapshot, weights_of
from trainspec.watch.runners.graph.resume import try_resume
from trainspec.watch.runners.job import AUDITED_GRAPH_STEPS, RECORDED_GRAPH_STEPS, Build


class GraphRunner:
    audited_steps, recorded_steps = AUDITED_GRAPH_STEPS, RECORDED_GRAPH_STEPS

    def __init__(self, build: Build) -> None:
        self._model = Model(build)

    def watch(self, steps: int) -> Run:
        events = []
        with tempfile.TemporaryDirectory(prefix="trainspec-") as folder:
            for event in self._events(steps, Path(folder)):
                debug.log_event("graph", event)
                events.append(event)
        return Run(events)

    def _events(self, steps: int, folder: Path) -> Iterator[Event]:
        model = self._model
        with model.session() as session:
            history = History(session.read(), model.saved(), checkpoint_step=steps // 2)
            yield from take_steps(model, session, history, steps, folder)
            yield from inspection.idle_updates(model)
            yield from inspection.losses(model)
            if not history.is_finite:
                yield Unchecked("The audit", "ended at the first value that is not finite, with checks left undone.")
                return
            yield from inspection.still_weights(model, session, history)
        yield from inspection.still_statistics(model, history)
        yield from inspection.fixed_masks(model, history)
        if model.global_step is None:
            yield Remark("The graph has no global step.")
        yield from try_resume(model, history)

    def record(self, steps: int, max_megabytes: float) -> Recording:
        model, trace, samples = self._model, [], []
        streams = model.seed_hidden_sources()
        # A trial of the file's largest parts, so that too large a run ends as soon as it is too large.
        trial = Writer(max_megabytes)
        with model.session(optimised=True) as session:
            initial, essential = traced_variables(model, session)
            for value in initial.values():
                trial.add(value)
            while session.finished < steps:
                losses, sampled = session.step()
                values = session.read()
                trace.append(snapshot(session.finished, {name: values[name] for name in initial}, losses))
                samples.append(sampled)
                trial.subject = f"With {session.finished} of the steps, the recording"
                trial.spend(sum(value.nbytes // 2 for value in trace[-1].tensors(UPDATE).values()))
                for value in sampled.values():
                    trial.add(value)
        weights = weights_of(model, initial)
        inputs = Inputs(initial, essential, samples, model.hidden_sources, data_constants(model), streams, weights)
        environment = f"TensorFlow {tf.__version__}, Python {platform.python_version()}"
        recording = Recording(environment, steps, {FREE: trace}, inputs)
        for which in (FREE, ANCHORED):
            rerun = Rerun(model, initial, initial, samples, weights, is_anchored=which == ANCHORED)
            try:
                plain = trace if which == FREE else rerun.trace()
                recording.traces.update({which: plain, NOISE_OF[which]: _noise(rerun, plain)})
            except UsageError:  # The model's own checks may refuse weights that it did not reach by training.
                continue
        if inputs.hidden:
            recording.notes.append(
                f"{listed(inputs.hidden)} cannot be recorded inside a conditional, a loop or a tf.function. "
                "On another TensorFlow version, the runs may not be comparable."
            )
        return recording

    def replay(self, recording: Recording, renames: Mapping[str, str]) -> Replay:
        assert recording.inputs
        return GraphReplay(self._model, recording, recording.inputs, renames)


def _noise(rerun: Rerun, plain: Trace) -> Trace:
    """What the first perturbation does here, in the form of a trace."""
    perturbed = rerun.trace(perturbation=PERTURBATIONS[0])
    noise = noise_between(rerun.with_starts(plain), rerun.with_starts(perturbed), np.inf)
    return [
        one._replace(
            parts={stage: {name: noise[stage, name][at] for name in one.parts[stage]} for stage in (LOSS, UPDATE)}
        )
        for at, one in enumerate(plain)
    ]
