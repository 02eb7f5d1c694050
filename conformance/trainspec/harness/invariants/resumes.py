"""A resumed run equals the uninterrupted one, as far as its trainer promises."""

from __future__ import annotations

from typing import Iterator

from trainspec.harness.invariants.examples import noise_of
from trainspec.harness.invariants.registry import require
from trainspec.harness.invariants.run import Run, invariant
from trainspec.harness.invariants.updates import ORACLE
from trainspec.harness.invariants.validation import validation_of
from trainspec.spec.comparison import assert_close, assert_same_trace
from trainspec.spec.errors import AdapterError
from trainspec.spec.events import Ended, Logged
from trainspec.spec.runs import assert_same_batches, assert_same_updates
from trainspec.spec.tolerances import EXACT, ROUNDING
from trainspec.spec.traces import Trace

RESUMES = "RESUME-006"
_LENGTH = "DATA-001 DATA-003 STOP-001 STOP-002 STOP-003 STOP-016"


def _twins(run: Run) -> Iterator[tuple[Trace, Trace]]:
    """Each replica's uninterrupted run, and its resumed one."""
    require(run.data and run.trace.resumes, "a resume")
    require(run.keeps_its_place and run.keeps_its_rng, "resumes that promise their place and their RNG state")
    require(run.keeps_its_metrics or not run.scenario.stopping, "resumes that keep patience")
    # A loader may go on through its data where an epoch was cut, and a resume then has a place to keep.
    require(not run.data.batches_per_epoch or "resume_position" in run.features, "epochs that begin at the top")
    return zip(run.uninterrupted().replicas, run.trace.replicas)


@invariant("RESUME-011", after=_LENGTH)
def shuffles_resume(run: Run) -> None:
    require(run.data.shuffle, "a shuffle")
    for whole, resumed in _twins(run):
        assert_same_batches(whole, resumed, samples=())


@invariant("RESUME-012", after=f"{_LENGTH} RESUME-011 RESUME-034")
def dropout_resumes(run: Run) -> None:
    require("dropout" in run.scenario.features, "dropout")
    for whole, resumed in _twins(run):
        assert_same_batches(whole, resumed, samples=["kept"])


@invariant("RESUME-034", after=f"{_LENGTH} RESUME-011")
def augmentation_resumes(run: Run) -> None:
    require(run.data.augment, "augmentation")
    for whole, resumed in _twins(run):
        assert_same_batches(whole, resumed, samples=["noise"])
    sampled = noise_of(run.trace.batches)
    assert len(sampled) < 3 or len(set(sampled)) > 1, "The augmentation drew the same number for every example."


@invariant("RESUME-035", after=f"{_LENGTH} VALID-009 VALID-010 RESUME-034")
def validation_shuffle_resumes(run: Run) -> None:
    require(validation_of(run).shuffle, "shuffled validation")
    whole, resumed = next(_twins(run))
    wanted, found = ({each.place: each.examples for each in trace.rounds} for trace in (whole, resumed))
    # Five or more examples keep their order in three rounds once in a million runs.
    if len(wanted) > 2 and all(len(order) > 4 and order == sorted(order) for order in wanted.values()):
        raise AdapterError("With Validation.shuffle, the held-out examples must not come in the table's order.")
    # A trainer may also validate as it starts.
    for place in sorted(wanted.keys() - {0, *run.resumed_at}):
        assert found.get(place) == wanted[place], (
            f"After the resume, validation at micro-batch {place} took the examples {found.get(place)}, "
            f"not {wanted[place]}."
        )


@invariant(RESUMES, after=f"{_LENGTH} RESUME-011 RESUME-012 RESUME-034 {ORACLE}")
def resumed_run_is_the_same(run: Run) -> None:
    __tracebackhide__ = True
    scenario = run.scenario
    require(run.keeps_its_gradients, "resumes that keep an accumulation cycle's gradients")
    require(run.keeps_its_metrics or "plateau" not in scenario.features, "resumes that keep a plateau's count")
    for whole, resumed in _twins(run):
        assert_same_batches(whole, resumed)
        # A trainer may swap the average in for validation by adding and subtracting, as Keras does.
        tolerance = ROUNDING if scenario.average and scenario.validation else EXACT
        assert_same_updates(whole, resumed, tolerance)
        if whole.of(Ended) and whole.end.averages and not (scenario.restore_best and not run.keeps_its_metrics):
            assert_close(resumed.end.averages, dict(whole.end.averages), "the averages", tolerance)


@invariant("RESUME-027", after=f"{RESUMES} LOG-006 LOG-001")
def logs_resume(run: Run) -> None:
    every, length = run.scenario.log_every or 0, run.scenario.epoch_length
    require(every and not run.may_skip_updates and run.keeps_its_gradients, "logs of a run without overflows")
    # Elsewhere a mean may leave out what came before the resume.
    at_logs = {0, *run.updates_at[every - 1 :: every]}
    require(all(place in at_logs and place % length == 0 for place in run.resumed_at), "resumes at a log and an epoch")
    require(run.keeps_its_metrics or "plateau" not in run.scenario.features, "resumes that keep a plateau's count")
    wanted, found = ({entry.step: entry.loss for entry in trace.of(Logged)} for trace in next(_twins(run)))
    assert_close(found, wanted, "the logged loss of each step")


@invariant("RESUME-004", after=ORACLE)
def restarted_run_is_the_same(run: Run) -> None:
    __tracebackhide__ = True
    require(run.job.cuts and not run.scenario.data, "a restart on given batches")
    whole = run.uninterrupted()
    # An adapter that reports its batches has put them through a loader, which may not keep its place.
    require(
        "RESUME-004" in run.asked or [one.rows for one in whole.batches] == [one.rows for one in run.trace.batches],
        "a restart that goes on with the next batch",
    )
    assert_same_trace(whole.steps, run.trace.steps, EXACT)
