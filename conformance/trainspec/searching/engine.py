"""Steers a search. Each worker has a thread here, which draws a scenario, runs it, and follows up its failures."""

from __future__ import annotations

import collections
import contextlib
import itertools
import random
import threading
import time
from typing import Callable, NamedTuple

from trainspec.harness.failures import Failure
from trainspec.searching import shrinking
from trainspec.searching.causes import Causes, Finding
from trainspec.searching.examiner import Description, Examiner, Symptom, Trial
from trainspec.searching.options import Plan
from trainspec.searching.workers import Lost, Worker
from trainspec.spec.outcomes import TIMEOUT

# A failure that is found at the last moment still gets so long to be shrunk.
_SECONDS_TO_FINISH = 60
# While a hang is shrunk, a run counts as hung after this many times the slowest run that has ended.
_HANG_FACTOR, _SHORTEST_HANG = 3, 5.0
# Telling a known deviation runs the cases that it lists, in the time of so many scenarios.
_MOST_FIXED_CASES = 5
_MOST_GUESSES = 3
# A target whose runs take less than so many seconds can afford more tries at other sizes.
_QUICK_RUN, _FEWEST_TRIES, _MOST_TRIES = 0.15, 2, 8
# The first run may take all of a short search's time to warm up, and be refused.
_FEWEST_DRAWS = 5
_UNSHRUNK = "The time ran out before it was fully shrunk, so it may need fewer of these."
_UNREPEATABLE = (
    "It passed when it was run again, so it could not be shrunk. Does the trainer have a race, or keep state?"
)


class Limits(NamedTuple):
    """`seconds` and `scenarios` end the drawing, and `time_limit` is for one scenario."""

    seconds: float
    scenarios: int | None
    time_limit: float


class Tally:
    """What the drawn scenarios gave.

    Attributes:
        ran: How many were judged. `discarded` of them had numbers that rounding errors could explain.
        skipped: The others, by outcome and reason.
        held: By invariant, the scenarios in which it applied and held.
        met: The pairs and triples of options that have met in a scenario, each after its variant's name.
    """

    def __init__(self) -> None:
        self.ran = self.discarded = 0
        self.skipped: collections.Counter[tuple[str, str]] = collections.Counter()
        self.held: collections.Counter[str] = collections.Counter()
        self.met: set[tuple[str, ...]] = set()


class Search:
    """Hold `lock` to read `tally` or `causes` while it runs."""

    def __init__(
        self, description: Description, seed: int, limits: Limits, announce: Callable[[Finding], None]
    ) -> None:
        self.description, self.seed, self.limits = description, seed, limits
        self.tally, self.causes, self.lock = Tally(), Causes(description.domains), threading.RLock()
        self._announce, self._numbers = announce, itertools.count()
        self._started, self._slowest, self.last_seconds = time.monotonic(), 0.0, 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def draw(self, number: int) -> tuple[int, Plan]:
        """A space and a plan, which depend on nothing but the seed, the number and what the target declares."""
        rng, domains = random.Random(f"{self.seed} {number}"), self.description.domains
        (space,) = rng.choices(range(len(domains)), [domain.weight for domain in domains])
        return space, domains[space].options.draw(rng)

    def work(self, worker: Worker) -> None:
        for number in self._numbers:
            is_out_of_time = self.seconds >= self.limits.seconds and (self.tally.ran or number >= _FEWEST_DRAWS)
            if is_out_of_time or number >= (self.limits.scenarios or number + 1):
                worker.end()
                return
            _Inquiry(self, worker, *self.draw(number)).follow_up(random.Random(number))

    def run(self, worker: Worker, space: int, plan: Plan, expects_a_hang: bool = False) -> Trial:
        seconds, started = self.limits.time_limit, time.monotonic()
        if expects_a_hang:
            seconds = min(seconds, max(_HANG_FACTOR * self._slowest, _SHORTEST_HANG))
        try:
            trial = worker.call(seconds, Examiner.run, space, plan)
        except Lost as lost:
            return Trial.ending_in(lost.failure)
        self.last_seconds = time.monotonic() - started
        self._slowest = max(self._slowest, self.last_seconds)
        return trial

    def count(self, space: int, plan: Plan, trial: Trial, is_drawn: bool) -> None:
        """Options have met if their scenario passed, since one fault can hide another."""
        with self.lock:
            if trial.skipped:
                self.tally.skipped[trial.skipped] += is_drawn
                return
            self.tally.ran += is_drawn
            self.tally.discarded += is_drawn and trial.is_discarded
            self.tally.held.update(trial.held)
            if trial.held and not trial.broken and not trial.is_discarded:
                self._meet(space, plan)

    def add(self, finding: Finding) -> None:
        with self.lock:
            self.causes.findings.append(finding)
            if not finding.caveat:
                self._meet(finding.space, finding.plan)
            self._announce(finding)

    def _meet(self, space: int, plan: Plan) -> None:
        domain = self.description.domains[space]
        names = sorted(domain.options.names_in(plan))
        self.tally.met.update(
            (domain.variant, *some) for size in (2, 3) for some in itertools.combinations(names, size)
        )


class _OutOfTime(Exception):
    pass


class _Inquiry:
    """All that is done about one drawn scenario."""

    def __init__(self, search: Search, worker: Worker, space: int, plan: Plan) -> None:
        self._search, self._worker, self._space, self._plan = search, worker, space, plan
        self._options = search.description.domains[space].options
        self._trials: dict[frozenset[tuple[str, float]], Trial] = {}

    def follow_up(self, rng: random.Random) -> None:
        """Find the cause of each failure. Then take away an option that it needs, to see what it was hiding."""
        search, plan = self._search, self._plan
        trial = self._run(plan)
        search.count(self._space, plan, trial, is_drawn=True)
        while trial.broken:
            for symptom in trial.broken:
                if self._is_new(plan, symptom):
                    self._investigate(plan, symptom)
            with search.lock:
                needs = search.causes.explaining(self._space, plan, next(iter(trial.broken)))
            if not needs or search.seconds >= search.limits.seconds:
                return
            plan = self._options.without(plan, rng.choice(needs))
            trial = self._run(plan)
            search.count(self._space, plan, trial, is_drawn=False)

    def _run(self, plan: Plan) -> Trial:
        trial = self._search.run(self._worker, self._space, plan)
        # A machine that was busy for a while is no fault.
        if any(symptom.kind == TIMEOUT and self._is_new(plan, symptom) for symptom in trial.broken):
            trial = self._search.run(self._worker, self._space, plan)
        self._trials[frozenset(plan.items())] = trial
        return trial

    def _is_new(self, plan: Plan, symptom: Symptom) -> bool:
        with self._search.lock:
            return self._search.causes.explaining(self._space, plan, symptom) is None

    def _fails(self, plan: Plan, symptom: Symptom) -> bool:
        search, key = self._search, frozenset(plan.items())
        if key not in self._trials:
            if search.seconds >= search.limits.seconds + _SECONDS_TO_FINISH:
                raise _OutOfTime
            self._trials[key] = search.run(self._worker, self._space, plan, symptom.kind == TIMEOUT)
        return symptom in self._trials[key].broken

    def _investigate(self, plan: Plan, symptom: Symptom) -> None:
        def fails(candidate: Plan) -> bool:
            return self._fails(candidate, symptom)

        original = plan
        try:
            plan = next(filter(fails, self._guesses(plan, symptom)), plan)
            for stage in shrinking.stages(self._tries):
                for smaller in stage(self._options, plan, fails):
                    plan = smaller
                if not self._is_new(plan, symptom):  # Another worker has found it meanwhile.
                    return
                reason = self._known_reason(plan, symptom)
                if reason:
                    self._report(plan, symptom, reason)
                    return
        except _OutOfTime:
            self._report(plan, symptom, self._known_reason(plan, symptom), _UNSHRUNK)
            return
        if symptom.kind != TIMEOUT and symptom not in self._search.run(self._worker, self._space, plan).broken:
            self._report(original, symptom, caveat=_UNREPEATABLE)
            return
        self._report(plan, symptom)
        # Whether it takes this optimizer, say, or any.
        with contextlib.suppress(_OutOfTime):
            for swapped in self._options.swaps(plan):
                if self._is_new(swapped, symptom) and fails(swapped):
                    self._report(swapped, symptom, self._known_reason(swapped, symptom))

    def _tries(self) -> int:
        return _MOST_TRIES if self._search.last_seconds < _QUICK_RUN else _FEWEST_TRIES

    def _guesses(self, plan: Plan, symptom: Symptom) -> list[Plan]:
        """The plan cut down to what a known fault needs. If that fails too, it saves most of the shrinking."""
        arguments = self._space, plan, symptom, self._failure(plan, symptom)
        try:
            likely = self._worker.call(self._search.limits.time_limit, Examiner.likely_needs, *arguments)
        except Lost:
            return []
        return [self._options.only(plan, names) for names in likely[:_MOST_GUESSES]]

    def _failure(self, plan: Plan, symptom: Symptom) -> Failure:
        return self._trials[frozenset(plan.items())].broken[symptom]

    def _known_reason(self, plan: Plan, symptom: Symptom) -> str:
        arguments = self._space, plan, symptom, self._failure(plan, symptom)
        try:
            return self._worker.call(
                _MOST_FIXED_CASES * self._search.limits.time_limit, Examiner.known_reason, *arguments
            )
        except Lost:  # A listed case hangs or crashes too, which says nothing of this one.
            return ""

    def _report(self, plan: Plan, symptom: Symptom, reason: str = "", caveat: str = "") -> None:
        failure, seconds = self._failure(plan, symptom), self._search.limits.time_limit
        if not (reason or caveat or symptom.words):
            with contextlib.suppress(Lost):
                diagnosed = self._worker.call(seconds, Examiner.run, self._space, plan, [symptom.requirement])
                failure = diagnosed.broken.get(symptom, failure)
        source = ""
        with contextlib.suppress(Lost):
            source = self._worker.call(seconds, Examiner.source, self._space, plan, symptom)
        needs = self._options.names_in(plan)
        self._search.add(Finding(self._space, plan, needs, symptom, failure, reason, source, caveat))
