"""Runs scenarios on a target, and holds the traces to the invariants."""

from __future__ import annotations

import contextlib
from typing import Callable, Collection, Iterator, Sequence

from trainspec.harness.abilities import Abilities
from trainspec.harness.invariants.behaviour import ORACLE, Run, invariants
from trainspec.harness.invariants.registry import Verdict
from trainspec.harness.replay import Replay, dialect_hint
from trainspec.harness.segments import run_job
from trainspec.spec import dialects, reduction
from trainspec.spec.dialects import DialectValue
from trainspec.spec.errors import AdapterError, check_name
from trainspec.spec.events import Step
from trainspec.spec.jobs import Job, Segment
from trainspec.spec.outcomes import NotRun, Unsupported
from trainspec.spec.scenario import Scenario
from trainspec.spec.tiers import BEHAVIOUR
from trainspec.spec.traces import Trace

# The runs that are kept for `diagnose`. No case makes more.
_MOST_REPLAYS = 4


class Checker(Abilities):
    """Runs scenarios on a target, and checks them against the float64 oracle.

    `target` is an adapter, its class, a module of graph-mode functions, or a name as for --target.
    `run` and `follows_oracle` take scenarios whose batches are given, and `fit` and `fits_oracle` those with `data`.
    `conforms` takes either.

    >>> from trainspec_fixtures import problems, tables
    >>> checker = Checker("torch")
    >>> scenario = Scenario(problems.mlp(), Optimizer("adam"))
    >>> len(checker.follows_oracle((scenario, 3), (scenario, 10)))  # 3 steps, a restart, and on to step 10.
    10
    >>> len(checker.fits_oracle(Scenario(tables.mlp(), data=Data(batch_size=8, epochs=2))).steps)
    6
    """

    tier = BEHAVIOUR

    def __init__(self, target: object, device: str = "cpu") -> None:
        super().__init__(target, device)
        self._optional: Collection[str] = ()
        self._replays: list[Replay] = []

    def optional(self, *features: str) -> None:
        """From here on, a scenario does without any of these features that the target lacks.

        For a kind of schedule, it takes another that the target has. Leave out "curve" if the rule needs one.
        """
        for feature in features:
            check_name("optional feature", feature, reduction.OPTIONAL)
        self._optional = features

    def diagnose(self) -> str:
        """Why two runs differ: a sentence on the mistake of one, if the other is right, or else no text."""
        with contextlib.suppress(AdapterError):  # The oracle may ask for more than the check did.
            wrong = [replay for replay in self._replays if not replay.is_right()]
            if 0 < len(wrong) < len(self._replays):
                return wrong[0].cause()
        return ""

    def run(self, *segments: Segment, new_process: bool = False) -> list[Step]:
        """Train each (scenario, until_step) in turn in one new workdir, and return the steps."""
        __tracebackhide__ = True
        return self._checked(self._job_of(segments), new_process).steps

    def follows_oracle(self, *segments: Segment, new_process: bool = False) -> list[Step]:
        """As `run`, and assert that every step is the oracle's, and that every other invariant holds."""
        __tracebackhide__ = True
        self.needs_the_oracle()
        return self._checked(self._job_of(segments), new_process, [ORACLE]).steps

    def fit(
        self, scenario: Scenario, until_step: int | None = None, cuts: Sequence[int] = (), new_process: bool = False
    ) -> Trace:
        """Run a scenario with `data` to its end. Each of `cuts` is a simulated crash, after so many micro-batches."""
        __tracebackhide__ = True
        return self._checked(self._job_with_data(scenario, until_step, cuts), new_process)

    def fits_oracle(
        self, scenario: Scenario, until_step: int | None = None, cuts: Sequence[int] = (), new_process: bool = False
    ) -> Trace:
        """As `fit`, and assert that each replica makes the oracle's updates, and that every other invariant holds."""
        __tracebackhide__ = True
        self.needs_the_oracle()
        return self._checked(self._job_with_data(scenario, until_step, cuts), new_process, [ORACLE])

    def conforms(
        self,
        scenario: Scenario,
        until_step: int | None = None,
        cuts: Sequence[int] = (),
        new_process: bool = False,
        to: str = "",
    ) -> Trace:
        """Run any scenario, and assert each invariant that applies to it.

        Args:
            cuts: As for `fit`. On given batches, the run stops and starts again after so many steps.
            to: The ids of the invariants that the scenario is meant for. They come first, and must apply.
                Without any, it raises `NotRun` if rounding errors could explain a difference.
        """
        __tracebackhide__ = True
        if scenario.data:
            job = self._job_with_data(scenario, until_step, cuts)
        elif until_step is None or sum(cuts) > until_step:
            raise ValueError("A scenario on given batches needs an `until_step`, which its `cuts` stay within.")
        else:
            job = Job(self._reduced(scenario), until_step, cuts)
        return self._conforming(job, new_process, to.split())

    def verdicts(self, job: Job, asked: Sequence[str] = ()) -> Iterator[Verdict]:
        """Run a job, and give the verdict of each invariant that applies. Only an `asked` one looks for its cause."""
        run = self._run(job, False, asked)
        run.diagnoses = ORACLE in asked
        return invariants.verdicts(run)

    def by_dialect(self, name: str, check: Callable[[DialectValue], None]) -> None:
        """Call `check` with the target's value of a dialect. If it fails, name another value that would pass."""
        __tracebackhide__ = True
        try:
            check(self.dialect[name])
        except AssertionError as error:
            for value in (value for value in dialects.DIALECTS[name] if value != self.dialect[name]):
                try:
                    check(value)
                except (AssertionError, NotRun, Unsupported):  # A skip here would hide the failure.
                    continue
                raise AssertionError(f"{str(error).splitlines()[0]} {dialect_hint({name: value})}") from None
            raise

    def needs_the_oracle(self) -> None:
        """Raise `Unsupported` if the target trains a model of its own in place of the scenario's."""
        if self._target.has_own_model:
            raise Unsupported("model that the oracle knows")

    def _reduced(self, scenario: Scenario) -> Scenario:
        return reduction.reduced(scenario, self._optional, self._target.features)

    def _job_of(self, segments: Sequence[Segment]) -> Job:
        if not (segments and all(isinstance(segment, (tuple, list)) and len(segment) == 2 for segment in segments)):
            raise TypeError("Give each segment as a pair, as in run((scenario, until_step)).")
        if any(scenario.data for scenario, _ in segments):
            raise ValueError("A scenario with `data` goes to `fit` or `fits_oracle`.")
        if "resume" in self._optional and not self.has("resume"):
            segments = [(segments[0][0], segments[-1][1])]
        edited = [(self._reduced(scenario), last) for scenario, last in segments]
        return Job(edited[0][0], edited[-1][1], edited=edited)

    def _job_with_data(self, scenario: Scenario, until_step: int | None, cuts: Sequence[int]) -> Job:
        if scenario.data is None or (scenario.data.epochs is None) == (until_step is None):
            raise ValueError("fit needs a scenario with `data`, and either its `epochs` or an `until_step`.")
        if cuts and scenario.saving is None:
            raise ValueError("A run with `cuts` needs `saving`.")
        return Job(self._reduced(scenario), until_step, cuts)

    def _checked(self, job: Job, new_process: bool, asked: Sequence[str] = ()) -> Trace:
        """A run that asks for no invariant gets them only in the suite's cases."""
        __tracebackhide__ = True
        run = self._run(job, new_process, asked)
        if asked or self.excuses:
            self._hold(invariants.verdicts(run), job, asked)
        return run.trace

    def _conforming(self, job: Job, new_process: bool, asked: Sequence[str]) -> Trace:
        __tracebackhide__ = True
        run = self._run(job, new_process, asked)
        self._conform(invariants.verdicts(run), job, asked)
        return run.trace

    def _run(self, job: Job, new_process: bool, asked: Sequence[str]) -> Run:
        __tracebackhide__ = True
        self.needs(*job.features)
        run = Run(job, self._trace(job, new_process), self._target, self.dialect, self._trace, asked)
        if not self._target.has_own_model:
            self._replays = [*self._replays, run.replays[0]][-_MOST_REPLAYS:]
        return run

    def _trace(self, job: Job, new_process: bool = False) -> Trace:
        __tracebackhide__ = True
        return run_job(self._target, job, self._device, new_process)
