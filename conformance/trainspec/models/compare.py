"""Repeats a recorded run with the user's model, and finds the first difference."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

import numpy as np

from trainspec.comparison import LOSS, Divergence, worst_entry
from trainspec.models.findings import counted, listed
from trainspec.models.margins import first_beyond_margin, nudged, rounding_margins
from trainspec.models.matching import Incomparable, match_sources, match_variables
from trainspec.models.model import Build, Model
from trainspec.models.record import data_constants, initial_values, traced_step
from trainspec.models.recording import Recording, is_uniform
from trainspec.models.running import Arrays, Draws, NotFinite, Run
from trainspec.models.sketch import true_entry, variable_of
from trainspec.models.sources import FEED, PYTHON, Source, hidden_sources
from trainspec.models.structure import Variable, ancestors, is_variable
from trainspec.scenario import Step
from trainspec.tolerances import ONE_STEP, TOLERANCES, Tolerance

_NO_LOSS: Any = np.zeros(0)
_UNREACHABLE = (
    "Values are drawn inside a conditional, a loop or a tf.function, where they cannot be replayed: {}. "
    "Draw them outside and pass them in, or use a stateless op seeded by the global step."
)


@dataclasses.dataclass
class Comparison:
    """Two traces under the model's names, and how they differ.

    Attributes:
        stopped: Why the model's run ended early, if it did.
    """

    environment: str
    expected: list[Step]
    actual: list[Step]
    divergence: Divergence | None = None
    stopped: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def equal(self) -> bool:
        return self.divergence is None and not self.stopped

    @property
    def verdict(self) -> str:
        if not self.equal:
            return str(self.divergence or f"First difference at step {len(self.actual) + 1}. {self.stopped}")
        variables = counted(len({variable_of(key) for key in self.expected[0].variables}), "variable")
        return f"Equal to the recording ({self.environment}): {variables} over {counted(len(self.expected), 'step')}."

    def __str__(self) -> str:
        return "\n".join([*(f"Note: {note}" for note in self.notes), self.verdict])


def compare(
    build: Build, recording: Recording, renames: Mapping[str, str] | None = None, relative: float | None = None
) -> Comparison:
    """Raises `Incomparable` where a difference would say nothing about the training.

    Args:
        renames: New names by recorded name, for variables or whole parts of their paths.
        relative: Replaces the relative tolerance of the model's float type.
    """
    model = Model(build)
    with Run(model, rewrite=True) as run:
        present = initial_values(run)
        names = match_variables(recording.initial, present, renames or {})
        start = {new: present[new].value for new in names.values()}
        for old, new in names.items():
            if not _is_setting(model.variables[new], start[new], recording.initial[old].value):
                start[new] = recording.initial[old].value
        sources, obstacles = match_sources(recording, run)
        result = Comparison(recording.environment, _renamed_trace(recording, names), [])
        draws: list[Draws] = []
        run.write(start)
        try:
            for recorded in recording.draws:
                replay = {new: recorded[old] for new, old in sources.items() if not _is_knob(new, recorded[old])}
                step, used = traced_step(run, start, replay)
                result.actual.append(step)
                draws.append(used)
        except NotFinite as error:
            result.stopped = str(error)

    alone = sorted({*recording.initial, *present} - {*names, *names.values()})
    if alone:
        result.notes.append(f"Left out, since only one side has them: {listed(alone)}.")
    hidden = hidden_sources(model) or recording.hidden
    obstacles += [_UNREACHABLE.format(listed(hidden))] if hidden else []
    _align_losses(result)
    tolerance = _tolerance(model, relative)
    suspect = first_beyond_margin(result.expected, result.actual, tolerance, {})
    if suspect:
        if obstacles:
            raise Incomparable(" ".join(obstacles))
        result.divergence = _beyond_rounding(result, model, start, draws, tolerance)
        if result.divergence is None:
            result.notes.append(
                f"From step {suspect.step} on, some values differ, first in {suspect.variable}, but by no more than "
                "rounding alone makes them. That happens when Adam trains a bias before batch norm, for instance."
            )
    if not result.equal:
        result.notes += _changed_knobs(recording, sources, draws) + _changed_data(recording, model)
    return result


def _is_setting(variable: Variable, now: np.ndarray, then: np.ndarray) -> bool:
    """Whether a start is a hyperparameter, as Adagrad's accumulator is. To inject one would hide a change in it."""
    if variable.trainable or not (is_uniform(now) and is_uniform(then)) or variable.initializer is None:
        return False
    inputs = ancestors([variable.initializer]) - {variable.op}
    return not any(is_variable(op) or "Random" in op.type or "Normal" in op.type for op in inputs)


def _is_knob(source: Source, value: np.ndarray) -> bool:
    """A lone number from Python, such as a fed rate, is a hyperparameter too, and is not replayed."""
    return source.kind in (FEED, PYTHON) and value.ndim == 0


def _renamed_trace(recording: Recording, names: Mapping[str, str]) -> list[Step]:
    keys = {key: variable_of(key) for key in recording.trace[0].variables}
    new_keys = {key: names[old] + key[len(old) :] for key, old in keys.items() if old in names}
    return [s._replace(variables={new: s.variables[key] for key, new in new_keys.items()}) for s in recording.trace]


def _align_losses(result: Comparison) -> None:
    if result.actual and np.shape(result.expected[0].loss) != np.shape(result.actual[0].loss):
        result.notes.append("The losses are left out, since only one side's train op gives its loss.")
        result.expected, result.actual = _without_losses(result.expected), _without_losses(result.actual)


def _without_losses(trace: list[Step]) -> list[Step]:
    return [step._replace(loss=_NO_LOSS) for step in trace]


def _tolerance(model: Model, relative: float | None) -> Tolerance:
    types = {variable.dtype.name for variable in model.variables.values() if variable.trainable}
    tolerance = TOLERANCES["float64" if types == {"float64"} else "float32"]
    return tolerance if relative is None else tolerance._replace(relative=relative)


def _beyond_rounding(
    result: Comparison, model: Model, start: Arrays, draws: list[Draws], tolerance: Tolerance
) -> Divergence | None:
    """The traces differ. Decide whether by more than rounding explains, and from which step on."""

    def rerun(values: Arrays) -> list[Step]:
        with Run(model, rewrite=True) as run:
            run.write(values)
            return [traced_step(run, start, replay)[0] for replay in draws]

    trainable = [name for name in start if model.variables[name].trainable]
    try:
        reruns = [rerun({**start, **nudged({name: start[name] for name in trainable}, seed)}) for seed in (0, 1)]
    except NotFinite:
        reruns = []
    margins = rounding_margins(result.actual, reruns)
    clear = first_beyond_margin(result.expected, result.actual, tolerance, margins)
    if clear is None:
        # The margins mean nothing if something other than the nudge made them.
        again = rerun(start)
        if first_beyond_margin(result.actual, again, tolerance, {}):
            raise Incomparable(
                "The model does not repeat itself on the same inputs and draws. Look for a py_func that keeps state "
                "or draws at random, and for ops that are not deterministic."
            )
        return None
    # A difference can take some steps to outgrow the tolerance. Now that it has, look more closely for its start.
    close = tolerance._replace(relative=min(tolerance.relative, ONE_STEP.relative))
    onset = first_beyond_margin(_without_losses(result.expected), _without_losses(result.actual), close, margins)
    found = onset if onset and onset.step < clear.step else clear
    if onset is None and found.variable == LOSS:
        result.notes.append("Only the loss differs. tf.contrib's train ops can give it from after the update.")
    if found.variable != LOSS:
        found = found._replace(entry=true_entry(found.variable, found.entry, start[variable_of(found.variable)].shape))
    return found


def _changed_knobs(recording: Recording, sources: Mapping[Source, Source], draws: list[Draws]) -> list[str]:
    notes = []
    for new, old in sources.items():
        values = [(number, then[old], now[new]) for number, (then, now) in enumerate(zip(recording.draws, draws), 1)]
        changes = [(number, then, now) for number, then, now in values if _is_knob(new, then) and np.any(then != now)]
        notes += [f"{new.name} is {now} at step {number}, and was {then}." for number, then, now in changes[:1]]
    return notes


def _changed_data(recording: Recording, model: Model) -> list[str]:
    def is_recorded(value: np.ndarray) -> bool:
        alike = (then for then in recording.constants.values() if then.shape == value.shape)
        return any(worst_entry(then, value, ONE_STEP) is None for then in alike)

    shapes = {value.shape for value in recording.constants.values()}
    now = data_constants(model).items()
    changed = sorted({variable_of(key) for key, value in now if value.shape in shapes and not is_recorded(value)})
    advice = "If it is random data, seed it or feed it: until then the runs cannot be compared."
    return [f"The constant {name} holds other values than in the recording. {advice}" for name in changed[:5]]
