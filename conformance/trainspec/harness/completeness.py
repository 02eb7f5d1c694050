"""Whether a run did, and reported, all that its scenario asks. Its numbers are judged elsewhere."""

from __future__ import annotations

from typing import Collection, Sequence

from trainspec.spec.errors import AdapterError
from trainspec.spec.events import Ended, EpochEnded, Event, Logged, Saved, Validated
from trainspec.spec.jobs import Job
from trainspec.spec.settings import BATCH, EPOCH, UPDATE, Every
from trainspec.spec.traces import Trace


def check_numbers(given: Sequence[int], resumed_at: int, until_step: int) -> None:
    __tracebackhide__ = True
    wanted = list(range(resumed_at + 1, until_step + 1))
    if given == wanted:
        return
    problem = "Wrong step numbers"
    if len(given) != len(wanted):
        problem = "Too few steps" if len(given) < len(wanted) else "Too many steps"
    resumed = f", resuming after step {resumed_at}," if resumed_at else ""
    due = f"steps {resumed_at + 1} to {until_step}" if wanted else f"no step, as its limit is {until_step}"
    shown = given if len(given) <= 8 else f"{len(given)} steps, numbered {given[0]} to {given[-1]}"
    is_from_1 = resumed_at and len(given) == len(wanted) and given[0] == 1
    hint = ""
    if is_from_1:
        hint = " Either the trainer did not restore its count, or the adapter did not set `Recorder.finished` from it."
    if given and given[-1] > until_step + 1:
        hint = " The suite stopped it there."
    raise AssertionError(f"{problem}: the run{resumed} should give {due}, and gave {shown}.{hint}")


def check_crash(trace: Trace, events: Sequence[Event], cut_after: int | None) -> None:
    """A segment that runs to its end leaves the resume nothing to get wrong."""
    if cut_after is not None and sum(map(trace.trains, events)) > cut_after:
        raise AdapterError(
            f"The run was to die after {cut_after} micro-batches, and went on. "
            "Report each through Recorder.batch, and let the CutOff that it raises leave run()."
        )


def check_events(trace: Trace, features: Collection[str], job: Job) -> None:
    __tracebackhide__ = True
    scenario, until_step = trace.scenario, job.until_step
    # The harness stops such a run, so that it has not Ended.
    is_past_its_limit = until_step is not None and len(trace.steps) > until_step + 1 and not trace.of(Ended)
    assert not is_past_its_limit, f"With a limit of {until_step} steps, it trained on past step {len(trace.steps) - 1}."
    assert trace.batches or not trace.of(Ended), "The run trained on no batch, or reported none."
    if not trace.of(Ended):
        raise AdapterError("With `data`, run() must report each Batch of training, and that the run has Ended.")
    intervals = {
        EpochEnded: Every(scenario.epoch_length + 1, BATCH),
        Validated: scenario.validation and scenario.validation.every,
        # A log that falls on a skipped update may be left out.
        Logged: scenario.log_every and not job.overflows and Every(scenario.log_every, UPDATE),
        Saved: "save_events" in features and scenario.saving,
    }
    counts = {EPOCH: len(trace.batches) // scenario.epoch_length, UPDATE: len(trace.steps), BATCH: len(trace.batches)}
    # A run that is stopped may leave out what is due at its very end.
    spared = bool(until_step or scenario.stopping)
    for kind, every in intervals.items():
        if isinstance(every, Every) and counts[every.unit] >= every.n + spared and not scenario.request_stop:
            assert trace.of(kind), (
                f"The run gave no {kind.__name__} event after {len(trace.batches)} micro-batches. "
                "Does the adapter report them?"
            )
