"""Runs scenarios on a target, and holds the traces against the oracle."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Callable, Sequence

from trainspec.harness.completeness import check_cut, check_events, check_length, check_numbers
from trainspec.harness.legs import run_leg
from trainspec.harness.loading import load_target
from trainspec.harness.target import Target
from trainspec.oracle import epochs
from trainspec.oracle.training import Leg, expected_trace
from trainspec.spec import dialects
from trainspec.spec.comparison import TraceMismatch, first_divergence
from trainspec.spec.diagnosis import kind_of_update, place_of
from trainspec.spec.errors import check_name
from trainspec.spec.events import Step
from trainspec.spec.features import FEATURES
from trainspec.spec.outcomes import NotRun, Unsupported
from trainspec.spec.scenario import Scenario
from trainspec.spec.settings import BATCH
from trainspec.spec.tolerances import EXACT, TOLERANCES, Tolerance
from trainspec.spec.traces import Trace


class Checker:
    """`target` is an adapter, its class, a module of graph-mode functions, or a name as for --target.

    `run` and `follows_oracle` take scenarios whose batches are given, and `fit` and `fits_oracle` those with `data`.
    """

    def __init__(self, target: Any, device: str = "cpu") -> None:
        target = load_target(target) if isinstance(target, str) else target
        self._target = target if isinstance(target, Target) else Target(target, repr(target))
        self._device = device
        self.dialect = dialects.complete(self._target.dialect)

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
        return self._run(legs, new_process).steps

    def follows_oracle(self, *legs: Leg, new_process: bool = False) -> list[Step]:
        """As `run`, and assert that every step is the oracle's."""
        __tracebackhide__ = True
        self.needs_the_oracle()
        trace = self._run(legs, new_process)
        tolerance = max(TOLERANCES[scenario.dtype] for scenario, _ in legs)
        rows = [batch.rows for batch in trace.batches]
        assert len(rows) in (0, len(trace.steps)), f"{len(trace.steps)} steps were taken on {len(rows)} batches."
        self._hold(trace, lambda dialect: (expected_trace(legs, dialect, rows), trace.steps), tolerance)
        return trace.steps

    def fit(
        self, scenario: Scenario, until_step: int | None = None, cuts: Sequence[int] = (), new_process: bool = False
    ) -> Trace:
        """Run a scenario with `data` to its end. Each of `cuts` ends one leg, after so many of its micro-batches."""
        __tracebackhide__ = True
        if scenario.data is None or (scenario.data.epochs is None) == (until_step is None):
            raise ValueError("fit needs a scenario with `data`, and either its `epochs` or an `until_step`.")
        if cuts and scenario.saving is None:
            raise ValueError("A run that is cut off needs `saving`.")
        self.needs(*scenario.features, *["step_limit"] * (until_step is not None))
        # A resumed leg is built with other initial values, which it must ignore.
        starts = [scenario, *[scenario.but(problem=scenario.problem.with_other_start())] * len(cuts)]
        legs = [(start.but(cut_after=cut), until_step) for start, cut in zip(starts, [*cuts, None])]
        trace = self._trace(legs, new_process)
        check_events(trace, self._target.features)
        return trace

    def fits_oracle(self, scenario: Scenario, until_step: int | None = None, **how: Any) -> Trace:
        """As `fit`, and assert that each replica makes the oracle's updates, after the right micro-batches."""
        __tracebackhide__ = True
        self.needs_the_oracle()
        trace = self.fit(scenario, until_step, **how)
        check_length(trace, until_step, "resume_position" in self._target.features)
        for replica in trace.replicas:
            self._hold(replica, lambda dialect, own=replica: _aligned(trace, own, dialect), TOLERANCES[scenario.dtype])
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
                raise AssertionError(f"{str(error).splitlines()[0]} {_hint({name: value})}") from None
            raise

    def needs_the_oracle(self) -> None:
        if self._target.has_own_model:
            raise Unsupported("model that the oracle knows")

    def _run(self, legs: Sequence[Leg], new_process: bool) -> Trace:
        __tracebackhide__ = True
        if not (legs and all(isinstance(leg, (tuple, list)) and len(leg) == 2 for leg in legs)):
            raise TypeError("Give each leg as a pair, as in run((scenario, until_step)).")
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
        return traces[0]

    def _hold(self, trace: Trace, predict: Any, tolerance: Tolerance) -> None:
        __tracebackhide__ = True

        def outcome(change: dict[str, Any]) -> Any:
            try:
                return predict({**self.dialect, **change})
            except _Misplaced as error:
                return error

        def matches(change: dict[str, Any]) -> bool:
            found = outcome(change)
            return isinstance(found, tuple) and first_divergence(found[0], found[1], tolerance) is None

        def matters(change: dict[str, Any]) -> bool:
            other = outcome(change)
            if isinstance(own, tuple) and isinstance(other, tuple):
                return first_divergence(other[0], own[0], EXACT) is not None
            return str(other) != str(own)

        own = outcome({})
        divergence = first_divergence(own[0], own[1], tolerance) if isinstance(own, tuple) else None
        if isinstance(own, tuple) and divergence is None:
            return
        # Keeping the settings that it was given is never a fault. A subclass of an adapter may see to that, and still
        # inherit its dialect.
        if self.dialect["restored_settings"] != "none" and matches({"restored_settings": "none"}):
            return
        change = next(filter(matches, dialects.changes_to(self.dialect, matters)), None)
        hint = _hint(change) if change else ""
        if divergence is None:
            raise AssertionError(f"{own} {hint}".strip())
        notes = [
            place_of(trace, lambda event: isinstance(event, Step) and event.number == divergence.step),
            kind_of_update(divergence, own[0], own[1], trace.scenario.problem.initial),
            f"It is on replica {trace.replicas.index(trace)}." if len(trace.replicas) > 1 else "",
        ]
        raise TraceMismatch(divergence, " ".join(filter(None, [*notes, hint])))


def _hint(change: dict[str, Any]) -> str:
    return f"The run would match with the dialect {change}. If that is intended, declare it."


class _Misplaced(Exception):
    """Updates fell on other micro-batches than they should."""


def _aligned(trace: Trace, replica: Trace, dialect: dict[str, Any]) -> tuple[list[Step], list[Step]]:
    given = replica.counts_at(Step, BATCH)
    # A framework may or may not call it a step when it skips an update.
    windows = [each for each in epochs.expected_windows(trace, dialect) if each.end in given or not each.is_skipped]
    if given != [window.end for window in windows]:
        raise _Misplaced(f"Updates should follow the micro-batches {[w.end for w in windows]}, and followed {given}.")
    return [Step(number, 0.0, window.step.variables) for number, window in enumerate(windows, 1)], replica.steps
