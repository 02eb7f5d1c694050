"""Runs scenarios on a target, and holds the traces against the oracle."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any, Callable, Collection, Sequence

from trainspec.harness.completeness import check_cut, check_events, check_length, check_numbers
from trainspec.harness.legs import run_leg
from trainspec.harness.loading import as_target
from trainspec.harness.replay import Replay, dialect_hint
from trainspec.oracle.training import Leg
from trainspec.spec import dialects, reduction
from trainspec.spec.errors import AdapterError, check_name
from trainspec.spec.events import Step
from trainspec.spec.features import FEATURES
from trainspec.spec.outcomes import NotRun, Unsupported
from trainspec.spec.scenario import Scenario
from trainspec.spec.traces import Trace

# The runs that are kept for `diagnose`. No case makes more.
_MOST_REPLAYS = 4


class Checker:
    """`target` is an adapter, its class, a module of graph-mode functions, or a name as for --target.

    `run` and `follows_oracle` take scenarios whose batches are given, and `fit` and `fits_oracle` those with `data`.
    """

    def __init__(self, target: Any, device: str = "cpu") -> None:
        self._target = as_target(target)
        self._device = device
        self.dialect = dialects.complete(self._target.dialect)
        self._optional: Collection[str] = ()
        self._replays: list[Replay] = []

    def optional(self, *features: str) -> None:
        """From here on, a scenario does without any of these features that the target lacks.

        For a kind of schedule, it takes another that the target has. Leave out "curve" if the rule needs one.
        """
        for feature in features:
            check_name("optional feature", feature, reduction.OPTIONAL)
        self._optional = features

    def has(self, feature: str) -> bool:
        return feature in self._target.features

    def diagnose(self) -> str:
        """Why two runs differ: a sentence on the mistake of one, if the other is right, or else no text."""
        with contextlib.suppress(AdapterError):  # The oracle may ask for more than the check did.
            wrong = [replay for replay in self._replays if not replay.is_right()]
            if 0 < len(wrong) < len(self._replays):
                return wrong[0].cause()
        return ""

    def needs(self, *features: str, **dialect: Any) -> None:
        """Raise `Unsupported` unless the target has these features, and these values in its dialect."""
        for feature in features:
            check_name("feature", feature, FEATURES)
        missing = sorted(set(features) - self._target.features)
        missing += [f"{name} of {value!r}" for name, value in dialect.items() if self.dialect[name] != value]
        if missing:
            raise Unsupported(" and no ".join(missing))

    def run(self, *legs: Leg, new_process: bool = False) -> list[Step]:
        """Train each (scenario, until_step) in turn in one new workdir, and return the steps."""
        __tracebackhide__ = True
        legs = self._reduced(legs)
        trace = self._run(legs, new_process)
        self._keep(Replay(trace, self.dialect, legs))
        return trace.steps

    def follows_oracle(self, *legs: Leg, new_process: bool = False) -> list[Step]:
        """As `run`, and assert that every step is the oracle's."""
        __tracebackhide__ = True
        self.needs_the_oracle()
        legs = self._reduced(legs)
        trace = self._run(legs, new_process)
        rows = [batch.rows for batch in trace.batches]
        assert len(rows) in (0, len(trace.steps)), f"{len(trace.steps)} steps were taken on {len(rows)} batches."
        self._hold(Replay(trace, self.dialect, legs, rows))
        return trace.steps

    def fit(
        self, scenario: Scenario, until_step: int | None = None, cuts: Sequence[int] = (), new_process: bool = False
    ) -> Trace:
        """Run a scenario with `data` to its end. Each of `cuts` ends one leg, after so many of its micro-batches."""
        __tracebackhide__ = True
        trace = self._fit(scenario, until_step, cuts, new_process)
        self._keep(Replay(trace, self.dialect))
        return trace

    def _fit(
        self, scenario: Scenario, until_step: int | None, cuts: Sequence[int] = (), new_process: bool = False
    ) -> Trace:
        __tracebackhide__ = True
        if scenario.data is None or (scenario.data.epochs is None) == (until_step is None):
            raise ValueError("fit needs a scenario with `data`, and either its `epochs` or an `until_step`.")
        if cuts and scenario.saving is None:
            raise ValueError("A run that is cut off needs `saving`.")
        scenario = reduction.reduced(scenario, self._optional, self._target.features)
        self.needs(*scenario.features, *["step_limit"] * (until_step is not None))
        # A resumed leg is built with other initial values, which it must ignore.
        starts = [scenario, *[scenario.but(problem=scenario.problem.with_other_start())] * len(cuts)]
        legs = [(start.but(cut_after=cut), until_step) for start, cut in zip(starts, [*cuts, None])]
        return self._trace(legs, new_process)

    def fits_oracle(self, scenario: Scenario, until_step: int | None = None, **how: Any) -> Trace:
        """As `fit`, and assert that each replica makes the oracle's updates, after the right micro-batches."""
        __tracebackhide__ = True
        self.needs_the_oracle()
        trace = self._fit(scenario, until_step, **how)
        check_length(trace, until_step, "resume_position" in self._target.features)
        for replica in trace.replicas:
            self._hold(Replay(replica, self.dialect))
        return trace

    def by_dialect(self, name: str, check: Callable[[Any], None]) -> None:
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
        if self._target.has_own_model:
            raise Unsupported("model that the oracle knows")

    def _keep(self, replay: Replay) -> None:
        if not self._target.has_own_model:
            self._replays = [*self._replays, replay][-_MOST_REPLAYS:]

    def _reduced(self, legs: Sequence[Leg]) -> tuple[Leg, ...]:
        if not (legs and all(isinstance(leg, (tuple, list)) and len(leg) == 2 for leg in legs)):
            raise TypeError("Give each leg as a pair, as in run((scenario, until_step)).")
        if "resume" in self._optional and not self.has("resume"):
            legs = [(legs[0][0], legs[-1][1])]
        return tuple((reduction.reduced(each, self._optional, self._target.features), last) for each, last in legs)

    def _run(self, legs: Sequence[Leg], new_process: bool) -> Trace:
        __tracebackhide__ = True
        if any(scenario.data for scenario, _ in legs):
            raise ValueError("A scenario with `data` goes to `fit` or `fits_oracle`.")
        self.needs(*["resume"] * (len(legs) > 1), *(name for scenario, _ in legs for name in scenario.features))
        return self._trace(legs, new_process)

    def _trace(self, legs: Sequence[tuple[Scenario, int | None]], new_process: bool) -> Trace:
        __tracebackhide__ = True
        batch_dtype = "float64" if legs[0][0].dtype == "float64" else "float32"
        traces = [Trace(legs[0][0]) for _ in range(legs[0][0].replicas)]
        with tempfile.TemporaryDirectory(prefix="trainspec-") as workdir:
            for index, (scenario, until_step) in enumerate(legs):
                arguments = scenario.but(device=self._device), until_step, Path(workdir), new_process and index > 0
                for trace, events in zip(traces, run_leg(self._target, *arguments, batch_dtype)):
                    trace.replicas = traces
                    check_cut(trace, events, scenario.cut_after)
                    trace.go_on(events)
                    given = [event.number for event in events if isinstance(event, Step)]
                    resumed_at = len(trace.steps) - len(given)
                    check_numbers(given, resumed_at, len(trace.steps) if scenario.data else until_step or 0)
        if legs[0][0].data:
            check_events(traces[0], self._target.features, legs[-1][1])
        return traces[0]

    def _hold(self, replay: Replay) -> None:
        __tracebackhide__ = True
        replay.hold()
