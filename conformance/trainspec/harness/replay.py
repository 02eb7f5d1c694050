"""Holds a finished run against the oracle. If they differ, it looks for a dialect or a mistake that explains it."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from trainspec.oracle import epochs
from trainspec.oracle.mistakes import usual_mistakes
from trainspec.oracle.rounding import Noisy
from trainspec.oracle.training import Cycle, Rule, Share, expected_trace
from trainspec.spec import dialects
from trainspec.spec.comparison import TraceMismatch, first_divergence
from trainspec.spec.diagnosis import CAUSE, OR_ELSE, kind_of_update, place_of
from trainspec.spec.dialects import Dialect
from trainspec.spec.events import Step
from trainspec.spec.jobs import Job
from trainspec.spec.settings import BATCH
from trainspec.spec.tolerances import EXACT, NOISE_MARGIN, TOLERANCES, Tolerance
from trainspec.spec.traces import Trace

# A mistake must also explain so many steps after the first wrong one.
_FURTHER_STEPS = 12
# A near-tie tips over in every second replay with noise, so this many miss one in 4,000.
_NOISY_REPLAYS = 12


class _Misplaced(AssertionError):
    """Updates fell on other micro-batches than they should."""


class Replay:
    """`trace` is one replica's."""

    def __init__(self, trace: Trace, dialect: Dialect, job: Job) -> None:
        self._trace, self._dialect, self._segments = trace, dialect, job.segments
        # On given batches, an adapter may say which examples each step has had.
        self._examples = [batch.rows for batch in trace.batches] if len(trace.batches) == len(trace.steps) else []
        scenarios = [trace.scenario, *(scenario for scenario, _ in self._segments)]
        self._tolerance = max(TOLERANCES[each.dtype] for each in scenarios)
        self._predictions: dict[str, list[Step]] = {}
        self._first_wrong_step = 0

    def hold(self, diagnoses: bool) -> None:
        """Raise an `AssertionError` unless every step is the oracle's. Looking for the cause takes many replays."""
        __tracebackhide__ = True
        if self.is_right():
            return
        cause, change = self.cause() if diagnoses else "", None
        if diagnoses and not cause:
            change = next(filter(self._matches, dialects.changes_to(self._dialect, self._matters)), None)
        hint = dialect_hint(change) if change else ""
        try:
            expected = self._expected({})
        except _Misplaced as error:
            raise AssertionError(f"{error} {hint}".strip()) from None
        trace = self._trace
        divergence = first_divergence(expected, trace.steps, self._tolerance)
        assert divergence is not None
        notes = [
            place_of(trace, lambda event: isinstance(event, Step) and event.number == divergence.step),
            kind_of_update(divergence, expected, trace.steps, trace.scenario.problem.initial),
            f"It is on replica {trace.replicas.index(trace)}." if len(trace.replicas) > 1 else "",
            hint,
        ]
        raise TraceMismatch(divergence, " ".join(filter(None, notes)), cause)

    def cause(self) -> str:
        """A sentence on the mistake that explains the run. It is "" if none does, or if a dialect does too."""
        try:
            found = "" if self.is_right() else self._nearest_mistake()
        except _Misplaced:
            return ""
        if not found or any(map(self._matches, dialects.changes_to(self._dialect, lambda _: True, most=1))):
            return ""
        return f"{CAUSE}{found}."

    def is_right(self) -> bool:
        # Keeping the settings that it was given is never a fault. A subclass of an adapter may see to that, and still
        # inherit its dialect.
        restores = self._dialect["restored_settings"] != "none"
        return self._matches({}) or (restores and self._matches({"restored_settings": "none"}))

    def is_ill_conditioned(self) -> bool:
        """Whether noise of the size of rounding errors moves the oracle's own run by a good part of the tolerance.

        Only the steps up to the first wrong one count, so a later near-tie excuses nothing.
        """
        until = None if self.is_right() else self._first_wrong_step or None
        allowed = Tolerance(*(part / NOISE_MARGIN for part in self._tolerance))
        try:
            exact = self._predict(self._dialect, until=until)
            rules = (Noisy(seed, self._trace.scenario.dtype) for seed in range(_NOISY_REPLAYS))
            return any(first_divergence(exact, self._predict(self._dialect, rule, until), allowed) for rule in rules)
        except _Misplaced:
            return False

    def _expected(self, change: Dialect) -> list[Step]:
        """Under the dialect with these changes."""
        key = str(change)
        if key not in self._predictions:
            self._predictions[key] = self._predict({**self._dialect, **change})
        return self._predictions[key]

    def _predict(self, dialect: Dialect, rule: Rule = Cycle.update, until: int | None = None) -> list[Step]:
        if self._segments:
            segments = [(scenario, min(last, until or last)) for scenario, last in self._segments]
            return expected_trace(segments, dialect, self._examples, rule)
        given = self._trace.counts_at(Step, BATCH)[:until]
        cycles = epochs.expected_cycles(self._trace.replicas[0], dialect, rule, given[-1] if until else None)
        # A framework may or may not call it a step when it skips an update.
        cycles = [each for each in cycles if each.end in given or not each.is_skipped]
        ends = [cycle.end for cycle in cycles]
        if given != ends:
            raise _Misplaced(f"Updates should follow the micro-batches {ends}, and followed {given}.")
        return [Step(number, 0.0, cycle.step.variables) for number, cycle in enumerate(cycles, 1)]

    def _matches(self, change: Dialect) -> bool:
        steps, until = self._trace.steps, self._first_wrong_step
        try:
            # A short replay rules out most changes.
            if until and first_divergence(
                self._predict({**self._dialect, **change}, until=until), steps[:until], self._tolerance
            ):
                return False
            divergence = first_divergence(self._expected(change), steps, self._tolerance)
        except _Misplaced:
            return False
        if divergence and not change:
            self._first_wrong_step = min(divergence.step, len(steps))
        return divergence is None

    def _matters(self, change: Dialect) -> bool:
        outcomes: list[list[Step] | str] = []
        for each in ({}, change):
            try:
                outcomes.append(self._expected(each))
            except _Misplaced as error:
                outcomes.append(str(error))
        own, other = outcomes
        if isinstance(own, str) or isinstance(other, str):
            return type(own) is not type(other) or own != other
        return first_divergence(own, other, EXACT) is not None

    def _nearest_mistake(self) -> str:
        """The one whose replay is nearest to the trace, or several if they lie in different parts of a trainer."""
        # Without the losses, since a mistake in the gradient may or may not be in the loss that is reported.
        actual = _without_losses(self._trace.steps)
        first = first_divergence(_without_losses(self._expected({})), actual, self._tolerance)
        if first is None:
            return self._cause_of_the_loss()
        distances: dict[str, float] = {}
        for mistakes in usual_mistakes(self._trace.scenario, bool(self._trace.resumes)):
            # The shorter replay rules out nearly all of them.
            likely = [each for each in mistakes if self._distance(each.rule, actual[: first.step]) < np.inf]
            found = [(each.cause, self._distance(each.rule, actual[: first.step + _FURTHER_STEPS])) for each in likely]
            distances.update(_nearest(found)[:1])
        return OR_ELSE.join(cause for cause, _ in _nearest(list(distances.items())))

    def _distance(self, rule: Rule, actual: Sequence[Step]) -> float:
        """Infinite unless the replay is within the tolerance."""
        try:
            with np.errstate(all="ignore"):
                replayed = _without_losses(self._predict(self._dialect, rule, len(actual)))
        except (ArithmeticError, _Misplaced):  # A mistake may well divide by zero.
            return np.inf
        if first_divergence(replayed, actual, self._tolerance):
            return np.inf
        pairs = ((one.variables, other.variables) for one, other in zip(replayed, actual))
        return float(sum(np.abs(one[name] - other[name]).sum() for one, other in pairs for name in one))

    def _cause_of_the_loss(self) -> str:
        """For a run on given batches whose weights are right."""
        scenario, steps, at = self._trace.scenario, self._trace.steps, self._first_wrong_step - 1
        batch = scenario.problem.rows(self._examples[at]) if self._examples else scenario.problem.batch(at + 1)
        after = Cycle(scenario, self._dialect, dict(steps[at].variables), [Share(batch)], at, at).backward().loss
        causes = {
            "the reported loss is from after the update": after,
            "the reported loss is the batch's sum, and not its mean": self._expected({})[at].loss
            * len(batch["inputs"]),
        }
        fitting = (
            cause for cause, loss in causes.items() if np.isclose(steps[at].loss, loss, self._tolerance.relative)
        )
        return next(fitting, "the weights are right, and only the reported loss is wrong")


def dialect_hint(change: Dialect) -> str:
    return f"The run would match with the dialect {change}. If that is intended, declare it."


def _nearest(distances: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """With all that are about as near, or rounding would choose between mistakes that are the same here."""
    least = min((distance for _, distance in distances), default=np.inf)
    return [(cause, distance) for cause, distance in distances if distance <= 4 * least < np.inf]


def _without_losses(steps: Sequence[Step]) -> list[Step]:
    return [step._replace(loss=0.0) for step in steps]
