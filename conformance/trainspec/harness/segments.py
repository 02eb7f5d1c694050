"""Runs a job segment by segment, from its start and from each resume. It checks the form of the events."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import tempfile
from pathlib import Path
from typing import Iterable, Iterator, Mapping

import numpy as np

from trainspec.harness import devices
from trainspec.harness.completeness import check_crash, check_events, check_numbers
from trainspec.harness.processes import in_new_process
from trainspec.harness.replicas import in_replicas, require_cpu, sendable
from trainspec.harness.target import Target
from trainspec.spec.errors import AdapterError
from trainspec.spec.events import Batch, CutOff, Ended, EpochEnded, Event, Logged, OnReplica, Saved, Step, Validated
from trainspec.spec.jobs import Job
from trainspec.spec.scenario import Scenario, restarted
from trainspec.spec.settings import EPOCH, Data, Every
from trainspec.spec.traces import Trace
from trainspec_fixtures.problems import Arrays

# Far more than any run gives, so that an endless one still ends.
_EVENTS_PER_EXAMPLE = 100


def run_job(target: Target, job: Job, device: str, new_process: bool) -> Trace:
    """The first replica's trace. With `new_process`, each resume is in one."""
    __tracebackhide__ = True
    batch_dtype = "float64" if job.scenario.dtype == "float64" else "float32"
    traces = [Trace(job.scenario) for _ in range(job.scenario.replicas)]
    segments = job.segments or _segments_with_data(job, traces[0], "resume_finished" in target.features)
    with tempfile.TemporaryDirectory(prefix="trainspec-") as workdir:
        for index, (scenario, until_step) in enumerate(segments):
            arguments = scenario.but(device=device), until_step, Path(workdir), new_process and index > 0
            for trace, events in zip(traces, _run_segment(target, *arguments, batch_dtype)):
                trace.replicas = traces
                check_crash(trace, events, scenario.cut_after)
                trace.add_segment(events)
                if scenario.data and job.overflows:
                    _number_the_steps(trace)
                    continue
                given = [event.number for event in events if isinstance(event, Step)]
                resumed_at = len(trace.steps) - len(given)
                check_numbers(given, resumed_at, len(trace.steps) if scenario.data else until_step or 0)
    if job.scenario.data:
        check_events(traces[0], target.features, job)
    return traces[0]


def _number_the_steps(trace: Trace) -> None:
    """The counter that a framework resumes from may or may not count the updates that it has skipped."""
    numbers = itertools.count(1)
    trace.events = [each._replace(number=next(numbers)) if isinstance(each, Step) else each for each in trace.events]


def _segments_with_data(job: Job, trace: Trace, restarts_when_finished: bool) -> Iterator[tuple[Scenario, int | None]]:
    """Each depends on the `trace` of those before it."""
    for crash_after in [*job.cuts, None]:
        if trace.of(Ended) and not (restarts_when_finished and _has_saved_its_end(trace)):
            return
        # Until there is a checkpoint, a run starts again from its own initial values.
        start = restarted(job.scenario) if trace.saved_events else job.scenario
        yield start.but(cut_after=crash_after), job.until_step


def _has_saved_its_end(trace: Trace) -> bool:
    scenario = trace.scenario
    is_cut_short = (scenario.saving or Every()).unit == EPOCH and len(trace.batches) % scenario.epoch_length
    return len(trace.saved_events) == len(trace.events) and not (is_cut_short or scenario.request_stop)


def _run_segment(
    target: Target, scenario: Scenario, until_step: int | None, workdir: Path, new_process: bool, batch_dtype: str
) -> list[list[Event]]:
    """The events of each replica."""
    run = functools.partial(_events_of, target, scenario, until_step, workdir, batch_dtype)
    if scenario.replicas > 1:
        require_cpu(scenario.device)
        if getattr(target.adapter, "one_process_per_replica", False):
            return in_replicas(target, scenario.replicas, scenario.device, run)
    if new_process:
        with sendable(target):
            events = in_new_process(run, preload=target.modules)
    else:
        events = run()
    placed = [event if isinstance(event, OnReplica) else OnReplica(0, event) for event in events]
    return [[each.event for each in placed if each.index == index] for index in range(scenario.replicas)]


def _events_of(target: Target, scenario: Scenario, until_step: int | None, workdir: Path, dtype: str) -> list[Event]:
    if scenario.device == devices.GPU:
        devices.make_gpu_exact()
    events = []
    data = scenario.data or Data()
    most = (
        _EVENTS_PER_EXAMPLE
        * _examples_in(scenario)
        * (until_step * data.accumulate if until_step else data.epochs or 1)
    )
    try:
        # A copy, since an adapter may train its initial arrays in place.
        given = target.adapter.run(scenario.but(problem=scenario.problem.copy(dtype)), until_step, workdir)
        if not hasattr(given, "__iter__"):
            raise AdapterError(f"run() must yield each Step, or return a Recorder's events, but returned {given!r}.")
        for event in given:
            events.append(_checked(event, scenario, target))
            if until_step is not None and isinstance(events[-1], Step) and events[-1].number > until_step + 1:
                break
            assert len(events) <= most, f"The run had not ended after {most:,} events."
    except CutOff as crash:
        return [_checked(event, scenario, target) for event in crash.events]
    return events


def _examples_in(scenario: Scenario) -> int:
    return len(scenario.problem.table["row"]) + len(scenario.problem.held_out.get("row", ()))


def _checked(event: object, scenario: Scenario, target: Target) -> Event:
    """A copy of the event, since a framework may hand out views of its live variables."""
    if isinstance(event, type):
        raise AdapterError(f"An event must be an instance, such as {event.__name__}(), and not its class.")
    if isinstance(event, OnReplica):
        return OnReplica(event.index, _checked(event.event, scenario, target))
    if isinstance(event, Batch):
        known = _examples_in(scenario)
        if not all(isinstance(row, numbers.Integral) and 0 <= int(row) < known for row in event.rows):
            raise AdapterError(f'A Batch must hold ids from the table\'s column "row", not {event.rows!r:.200}.')
        return dataclasses.replace(event, rows=list(map(int, event.rows)))
    if isinstance(event, Ended):
        parts = {"variables": scenario.problem.initial, "best": scenario.problem.initial, "averages": scenario.trained}
        found = {part: getattr(event, part) for part in parts if getattr(event, part) is not None}
        arrays = {part: _arrays(found[part], parts[part], f"Ended.{part}", scenario, target) for part in found}
        return Ended(**arrays, best_files=event.best_files)
    if isinstance(event, (EpochEnded, Validated, Logged, Saved)):
        return event
    return _checked_step(event, scenario, target)


def _checked_step(yielded: object, scenario: Scenario, target: Target) -> Step:
    if not isinstance(yielded, tuple) or len(yielded) not in (3, 4) or not hasattr(yielded[2], "keys"):
        raise AdapterError(f"run() must yield Step(number, loss, variables by name), not {yielded!r:.200}.")
    step = Step(*yielded)
    if not isinstance(step.number, numbers.Integral):
        raise AdapterError(f"A step's number must be an integer, not {step.number!r:.200}.")
    loss = _array(0.0 if scenario.data else step.loss, f"The loss of step {step.number}")
    if loss.shape != ():
        raise AdapterError(f"The loss of step {step.number} must be one number, but has shape {loss.shape}.")
    variables = _arrays(step.variables, scenario.problem.initial, f"step {step.number}", scenario, target)
    if step.device != scenario.device:
        raise AssertionError(f"Step {step.number} was to run on the {scenario.device}, and ran on the {step.device}.")
    return Step(int(step.number), float(loss), variables, step.device)


def _arrays(
    given: Mapping[str, object], names: Iterable[str], where: str, scenario: Scenario, target: Target
) -> Arrays:
    if target.has_own_model:
        names = given
    arrays = {}
    for name in names:
        if name not in given:
            raise AdapterError(f"{where[0].upper()}{where[1:]} lacks the variable {name}. It has {sorted(given)}.")
        arrays[name] = _array(given[name], f"{name} in {where}")
        if not target.has_own_model and arrays[name].shape != scenario.problem.initial[name].shape:
            wanted = scenario.problem.initial[name].shape
            raise AdapterError(f"{name} has shape {arrays[name].shape} in {where}, not {wanted}.")
    return arrays


def _array(value: object, what: str) -> np.ndarray:
    try:
        if value is not None:
            return np.array(value, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AdapterError(f"{what} cannot be read as NumPy numbers: {error}") from error
    raise AdapterError(f"{what} is None.")
