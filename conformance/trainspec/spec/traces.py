"""A whole run's events, joined across its resumes, and the ways to read them."""

from __future__ import annotations

from typing import NamedTuple, Sequence, TypeVar

from trainspec.spec.events import Batch, Ended, EpochEnded, Event, Step, Validated
from trainspec.spec.scenario import Scenario
from trainspec.spec.settings import BATCH, EPOCH, UPDATE

Kind = TypeVar("Kind")


class Round(NamedTuple):
    """One validation. `place` and `updates` count the micro-batches and updates before it. `at` is its index."""

    place: int
    updates: int
    loss: float
    batches: list[Batch]
    at: int

    @property
    def examples(self) -> list[int]:
        return [id for batch in self.batches for id in batch.rows]


class Trace:
    """One replica's events.

    Attributes:
        replicas: The traces of all the run's replicas, this one among them.
        resumes: The index in `events` at which each resumed segment begins.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.events: list[Event] = []
        self.resumes: list[int] = []
        self.replicas = [self]
        self._training_examples = len(scenario.problem.table["row"])

    def add_segment(self, events: Sequence[Event]) -> None:
        """Add a segment. What an earlier one did after its last checkpoint is lost, as it was to the framework."""
        if self.events:
            self.events = self._up_to_the_best(events) or self.saved_events
            self.resumes.append(len(self.events))
        self.events += events

    def _up_to_the_best(self, resumed: Sequence[Event]) -> list[Event]:
        """A trainer may also save where a metric is the best, and its newest checkpoint may be that one."""
        scenario, saved = self.scenario, self.saved_events
        finished = next((event.number - 1 for event in resumed if isinstance(event, Step)), None)
        if not (scenario.keep_best or scenario.restore_best) or finished == sum(isinstance(e, Step) for e in saved):
            return []
        later = [each.at for each in self.rounds if each.at >= len(saved) and each.updates == finished]
        return self._up_to_the_next_batch(later[-1]) if later else []

    def _up_to_the_next_batch(self, index: int) -> list[Event]:
        return self.events[: next((at for at in self.ends_of(BATCH) if at > index), None)]

    @property
    def saved_events(self) -> list[Event]:
        """Those up to the first micro-batch after the last checkpoint that was due."""
        saving = self.scenario.saving
        if saving is None:
            return self.events
        due = self.ends_of(saving.unit)[saving.n - 1 :: saving.n]
        return self._up_to_the_next_batch(due[-1]) if due else []

    def ends_of(self, unit: str) -> list[int]:
        """The index of the event that ends each epoch, update or micro-batch. An epoch without a batch is none."""
        found: dict[str, list[int]] = {EPOCH: [], UPDATE: [], BATCH: []}
        for at, event in enumerate(self.events):
            if self.trains(event):
                found[BATCH].append(at)
            elif isinstance(event, Step):
                found[UPDATE].append(at)
            elif isinstance(event, EpochEnded) and found[BATCH][-1:] > found[EPOCH][-1:]:
                found[EPOCH].append(at)
        return found[unit]

    def trains(self, event: Event) -> bool:
        return isinstance(event, Batch) and min(event.rows, default=0) < self._training_examples

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.events if isinstance(event, kind)]

    def counts_at(self, kind: type, unit: str) -> list[int]:
        """For each event of a kind, how many updates or micro-batches have been run by then."""
        ends = self.ends_of(unit)
        return [sum(end <= at for end in ends) for at, event in enumerate(self.events) if isinstance(event, kind)]

    @property
    def steps(self) -> list[Step]:
        return self.of(Step)

    @property
    def batches(self) -> list[Batch]:
        """The micro-batches of training."""
        return list(filter(self.trains, self.of(Batch)))

    @property
    def epochs(self) -> list[list[Batch]]:
        """The batches of each. The last may not have ended."""
        ends = self.ends_of(EPOCH)
        spans = (self.events[start:end] for start, end in zip([0, *ends], [*ends, len(self.events)]))
        epochs = ([each for each in span if isinstance(each, Batch) and self.trains(each)] for span in spans)
        return [batches for batches in epochs if batches]

    @property
    def orders(self) -> list[list[int]]:
        """The example ids of each epoch, as they came."""
        return [[row for batch in epoch for row in batch.rows] for epoch in self.epochs]

    @property
    def rounds(self) -> list[Round]:
        """The validations, but for any that a run makes as it starts or resumes."""
        rounds: list[Round] = []
        batches: list[Batch] = []
        place = updates = started_at = 0
        for at, event in enumerate(self.events):
            if at in self.resumes:
                started_at = place
            if self.trains(event):
                place, batches = place + 1, []
            elif isinstance(event, Batch):
                batches.append(event)
            elif isinstance(event, Step):
                updates += 1
            elif isinstance(event, Validated) and place > started_at:
                rounds.append(Round(place, updates, event.loss, batches, at))
                batches = []
        return rounds

    @property
    def end(self) -> Ended:
        assert self.of(Ended), "The run gave no Ended event."
        return self.of(Ended)[-1]
