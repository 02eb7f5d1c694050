"""Repeats a function's recorded run with the user's model, for the comparer."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from typing import Iterator, Mapping

import numpy as np

from trainspec.spec import tolerances
from trainspec.spec.comparison import worst_entry
from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.gaps import VALUE, Precision, first_difference
from trainspec.watch.comparing.replay import Incomparable, Noise, Perturbation, Replay, new_name, renamed
from trainspec.watch.comparing.snapshots import LOSS, UPDATE, Trace
from trainspec.watch.findings import listed
from trainspec.watch.recordings.archive import is_uniform
from trainspec.watch.recordings.recording import ANCHORED, FEED, FREE, PARAMETER, PYTHON, Inputs, Recording, Source
from trainspec.watch.run import grouped
from trainspec.watch.runners.graph.matching import match_sources, match_variables, traced_variables, unmatched_streams
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.rerun import PERTURBATIONS, Rerun, weights_of
from trainspec.watch.runners.graph.session import NumericsError, Session
from trainspec.watch.runners.graph.streams import seed_hidden_sources
from trainspec.watch.runners.graph.structure import Variable, is_variable, parents
from trainspec.watch.summaries import variable_of, wide_summaries
from trainspec.watch.traversal import reached

# Smaller constants are shapes, axes and hyperparameters.
_SMALLEST_DATA = 8
_UNREACHABLE = (
    "Values are sampled inside a conditional, a loop or a tf.function, where they cannot be replayed: {}. "
    "If the recording is of version 1, record again. Otherwise sample them outside and pass them in."
)
_UNREPEATABLE = (
    "The model does not repeat itself on the same inputs and random samples. Look for a py_func that keeps state or "
    "is random, and for ops that are not deterministic."
)


def data_constants(model: Model) -> dict[str, np.ndarray]:
    data = {name: one for name, one in model.constants.items() if one.size >= _SMALLEST_DATA and not is_uniform(one)}
    return wide_summaries(data)


class GraphReplay(Replay):
    perturbations, sees_gradients = PERTURBATIONS, False

    def __init__(self, model: Model, recording: Recording, inputs: Inputs, renames: Mapping[str, str]) -> None:
        self._model, self._recording, self._inputs, self.notes = model, recording, inputs, []
        # A recording that seeded none of its hidden sources has those of the graph's own seed, as the model has now.
        streams = [] if inputs.hidden and not inputs.streams else seed_hidden_sources(model)
        with Session(model, optimised=True) as session:
            present, essential = traced_variables(session)
            self._names = match_variables(inputs, present, essential, renames)
            origin = {new: inputs.initial[old] for old, new in self._names.items()}
            self.start = {name: self._start_of(name, then, present[name]) for name, then in origin.items()}
            self._sources, self._obstacles = match_sources(inputs.samples[0], model)
            session.write(self.start)
            try:
                for recorded in inputs.samples:
                    fed = {new: recorded[old] for new, old in self._sources.items() if not _is_knob(new, recorded[old])}
                    session.step(origin, fed)
            except NumericsError as error:
                self.stopped = str(error)
        self._samples = session.samples
        alone = sorted({*inputs.initial, *present} - {*self._names, *origin})
        if alone:
            self.notes.append(f"Left out, since only one side has them: {listed(alone)}.")
        if model.hidden_sources or inputs.hidden:
            self._obstacles.append(_UNREACHABLE.format(listed(model.hidden_sources or inputs.hidden)))
        self._obstacles += unmatched_streams(inputs.streams, streams)
        self.weights = [self._names[old] for old in inputs.weights if old in self._names] or weights_of(model, origin)
        self._rerun = rerun = Rerun(model, self.start, origin, self._samples, list(self.weights))
        is_double = {model.variables[name].dtype.name for name in self.weights} == {"float64"}
        of_values = tolerances.TOLERANCES["float64" if is_double else "float32"]
        self.precision = Precision(
            tolerances={UPDATE: tolerances.UPDATE, VALUE: of_values, LOSS: of_values},
            norm=np.inf,
            epsilon=lambda key: model.coarsest if key[0] == LOSS else rerun.ulp_of(variable_of(key[1])),
        )
        self._set_traces(FREE, session.trace)

    def _start_of(self, name: str, then: np.ndarray, now: np.ndarray) -> np.ndarray:
        variable = self._model.variables[name]
        if variable.trainable or not _starts_at_a_constant(variable):
            return then
        # A hyperparameter, such as Adagrad's initial accumulator. To inject it would hide its change.
        if now.size < _SMALLEST_DATA or (is_uniform(now) and is_uniform(then)):
            return now
        if worst_entry(then, now, tolerances.ONE_STEP) is not None:
            self.notes.append(f"{name} was taken for data and set to its recorded start, though it has another now.")
        return then

    def _set_traces(self, which: str, actual: Trace) -> None:
        """The recording's are of what both sides have, under the new names."""
        recorded, expected = self._recording.traces[which], []
        then, now = ([loss.shape for loss in one[0].tensors(LOSS).values()] for one in (recorded, actual or recorded))
        if then != now:
            self.notes = [*self.notes, "The losses are left out, since only one side's train op gives its loss."]
        for one in recorded:
            after = {name: value for name, value in one.tensors(UPDATE).items() if variable_of(name) in self._names}
            expected.append(one._replace(parts={UPDATE: after, LOSS: one.tensors(LOSS) if then == now else {}}))
        self.expected = self._rerun.with_starts(renamed(expected, self._names))
        self.actual = self._rerun.with_starts(actual)
        noise = self._inputs.noise.get(which, {})
        self.recorded_noise = {(stage, new_name(name, self._names)): one for (stage, name), one in noise.items()}

    def check_comparable(self) -> None:
        if self._obstacles:
            raise Incomparable(" ".join([*self._obstacles, *self.causes()]))

    def noise(self, perturbation: Perturbation, steps: int) -> Noise:
        return self._rerun.noise(self.actual, perturbation, steps)

    def anchored(self) -> Replay | None:
        if ANCHORED not in self._recording.traces:
            return None
        other = copy.copy(self)
        other.is_anchored, other._rerun = True, dataclasses.replace(self._rerun, is_anchored=True)
        try:
            other._set_traces(ANCHORED, other._rerun.trace())
        except UsageError:
            return None
        return other

    def final_doubt(self, doubt: str) -> str:
        if doubt:
            exactly = Precision({UPDATE: tolerances.UPDATE, LOSS: tolerances.UPDATE}, np.inf, lambda key: 0.0)
            again = self._rerun.with_starts(self._rerun.trace())
            return _UNREPEATABLE if first_difference(self.actual, again, exactly) else doubt
        # A replayed sample hides a change in its distribution. In the first step, training has magnified nothing.
        tolerance = tolerances.Tolerance(max(tolerances.UPDATE.relative, 8 * self._model.coarsest), 1e-6)
        for new, old in self._sources.items():
            then, now = self._inputs.samples[0][old], self._samples[0][new]
            if new.kind == PARAMETER and (then.shape != now.shape or worst_entry(then, now, tolerance) is not None):
                return f"A random op takes {new.name}, which has changed. The recorded sample cannot stand in for it."
        return ""

    def causes(self) -> Iterator[str]:
        for new, old in self._sources.items():
            for step, (then, now) in enumerate(zip(self._inputs.samples, self._samples), 1):
                if _is_knob(new, then[old]) and np.any(then[old] != now[new]):
                    yield f"{new.name} is {now[new]} at step {step}, and was {then[old]}."
                    break
        by_size = grouped(self._inputs.constants.values(), np.size)
        known = {value.tobytes() for value in self._inputs.constants.values()}
        changed = (
            variable_of(name)
            for name, now in data_constants(self._model).items()
            if now.size in by_size and now.tobytes() not in known
            if all(worst_entry(then.ravel(), now, tolerances.ONE_STEP) is not None for then in by_size[now.size])
        )
        for name in sorted(set(itertools.islice(changed, 5))):
            advice = "If it is random data, seed it or feed it: until then the runs cannot be compared."
            yield f"The constant {name} holds other values than in the recording. {advice}"


def _is_knob(source: Source, value: np.ndarray) -> bool:
    """A lone number from Python, such as a fed learning rate, is a hyperparameter too, and is not replayed."""
    return source.kind in (FEED, PYTHON) and value.ndim == 0


def _starts_at_a_constant(variable: Variable) -> bool:
    inputs = (op for op in reached([variable.initializer], parents) if op is not variable.op)
    return bool(variable.initializer) and not any(
        is_variable(op) or "Random" in op.type or "Normal" in op.type for op in inputs
    )
