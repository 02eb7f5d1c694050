"""A finished run of the behaviour tier, with what its invariants need to know of it."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Collection, Mapping

import numpy as np

from trainspec.harness.invariants.registry import Invariants, Subject, require
from trainspec.harness.replay import Replay
from trainspec.harness.target import Target
from trainspec.spec.dialects import Dialect
from trainspec.spec.events import Batch, Step
from trainspec.spec.jobs import Job
from trainspec.spec.settings import BATCH, EPOCH, SHARED, Data, Every
from trainspec.spec.traces import Trace

# Above this, a loss scale may make a finite gradient overflow.
_SAFE_SCALE = 2.0**24


class Run(Subject):
    """A place in it is the number of micro-batches trained by then. `train` runs another job on the same target."""

    # Whether a difference from the oracle is traced to a mistake or a dialect.
    diagnoses = True

    def __init__(
        self,
        job: Job,
        trace: Trace,
        target: Target,
        dialect: Dialect,
        train: Callable[[Job], Trace],
        asked: Collection[str] = (),
    ) -> None:
        self.job, self.trace, self.asked = job, trace, asked
        self.scenario, self.dialect = job.scenario, dialect
        self.features, self.has_own_model = target.features, target.has_own_model
        self.uninterrupted = functools.lru_cache(maxsize=None)(lambda: train(job._replace(cuts=())))
        self.end = len(trace.batches)
        self.resumed_at = [sum(map(trace.trains, trace.events[:at])) for at in trace.resumes]
        self.updates_at = trace.counts_at(Step, BATCH)
        self.replays = [Replay(replica, self.dialect, job) for replica in trace.replicas]

    @property
    def data(self) -> Data:
        """Asking for it is asking for one fit on the framework's own loader."""
        require(self.scenario.data and not self.scenario.second_fit, "one fit with `data`")
        return self.scenario.data or Data()

    @property
    def epochs(self) -> list[list[list[int]]]:
        """The example ids of each micro-batch of each epoch, over all replicas."""
        by_epoch = itertools.zip_longest(*(replica.epochs for replica in self.trace.replicas), fillvalue=[])
        return [
            [
                [id for share in shares for id in share.rows]
                for shares in itertools.zip_longest(*each, fillvalue=Batch([]))
            ]
            for each in by_epoch
        ]

    def follows_the_scenario(self, id: str) -> bool:
        """A target with its own model or defaults does so only where a case says that it does."""
        return not self.has_own_model or id in self.asked

    @property
    def may_stop_early(self) -> bool:
        return bool(self.job.until_step or self.scenario.request_stop or self.scenario.stopping)

    @property
    def whole_epochs(self) -> int:
        """How many were not cut short by a stop."""
        epochs = self.trace.epochs
        return len(epochs) - (self.may_stop_early and len(epochs[-1]) < self.scenario.epoch_length)

    @property
    def may_skip_updates(self) -> bool:
        return self.job.overflows or (self.scenario.loss_scale or 0) > _SAFE_SCALE

    @property
    def is_padded(self) -> bool:
        """Whether examples may be repeated, so that every replica gets as many."""
        return self.scenario.replicas > 1 and self.dialect["uneven_shards"] == "padded"

    @property
    def has_an_empty_share(self) -> bool:
        """Whether a replica got no example of some micro-batch."""
        counts = (sum(len(batch.rows) > 0 for batch in replica.batches) for replica in self.trace.replicas)
        return min(counts) < self.end

    @property
    def _resumes_at_epoch_ends(self) -> bool:
        return all(place % self.scenario.epoch_length == 0 for place in self.resumed_at)

    @property
    def keeps_its_place(self) -> bool:
        """Whether every resume must go on with the next batch."""
        return self._resumes_at_epoch_ends or "resume_position" in self.features

    @property
    def keeps_its_gradients(self) -> bool:
        """Whether no resume may lose a half-finished accumulation cycle."""
        data = self.scenario.data
        if data is None or data.accumulate == 1 or "resume_pending" in self.features:
            return True
        return all(place in (0, *self.updates_at) for place in self.resumed_at)

    @property
    def keeps_its_metrics(self) -> bool:
        return not any(self.resumed_at) or "resume_scores" in self.features

    @property
    def keeps_its_examples(self) -> bool:
        """Whether each epoch must hold the same examples as without its resumes, in any order."""
        if self._resumes_at_epoch_ends:
            return True
        return self.keeps_its_place and (not self.data.shuffle or "resume_shuffle" in self.features)

    @property
    def keeps_its_rng(self) -> bool:
        """Whether a resume must keep all that the scenario samples. One generator may serve several uses."""
        promises = {"shuffle": "resume_shuffle", "dropout": "resume_draws", "augment": "resume_augment"}
        promises["resume_validation"] = "resume_validation"
        needed = {promise for use, promise in promises.items() if use in self.scenario.features}
        return needed <= self.features and (not needed or self.data.seeding == SHARED)

    def due(self, every: Every) -> list[int]:
        """The places at which an interval comes round."""
        if every.unit == EPOCH:
            places = list(itertools.accumulate(map(len, self.trace.epochs[: self.whole_epochs])))
        else:
            places = list(range(1, self.end + 1)) if every.unit == BATCH else self.updates_at
        return places[every.n - 1 :: every.n]

    def is_on_time(self, found: list[int], due: list[int], also: Collection[int] = ()) -> bool:
        """A trainer may add one as it starts, resumes or ends, and leave out the one at which it is stopped."""
        optional = {0, *self.resumed_at, *also, self.end}
        missing = set(due) - set(found) - ({self.end} if self.may_stop_early else set())
        return not missing and set(found) <= {*due, *optional} and len(set(found)) == len(found)

    def variables_at(self, place: int) -> Mapping[str, np.ndarray]:
        """Those that are known. Inside an accumulation cycle, the moving statistics are not."""
        updates = sum(at <= place for at in self.updates_at)
        variables = self.trace.steps[updates - 1].variables if updates else self.scenario.problem.initial
        if place in (0, *self.updates_at):
            return variables
        return {name: value for name, value in variables.items() if "/moving_" not in name}


invariant = Invariants[Run]()
