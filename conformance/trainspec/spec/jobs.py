"""A whole run as the suite asks for it, and the names of what is particular about it."""

from __future__ import annotations

import itertools
import math
import sys
from typing import NamedTuple, Sequence, Tuple

import numpy as np

from trainspec.spec.scenario import Scenario, restarted
from trainspec.spec.settings import Curve, Data, Validation

if sys.version_info >= (3, 8):
    from typing import Protocol
else:
    from typing_extensions import Protocol

# A scenario, and the step to train it until. Each segment resumes from the one before.
Segment = Tuple[Scenario, int]
# The features that say only what kind of scenario it is, or that another name implies.
_IMPLIED = {"data", "curve", "resume_validation"}


class AnyJob(Protocol):
    """A run of any tier."""

    @property
    def traits(self) -> frozenset[str]:
        """Its features, and the circumstances that they meet in. A search names what a failure needs by these."""


class Job(NamedTuple):
    """A scenario with its limit in steps, and its interruptions.

    Attributes:
        cuts: The micro-batches of each segment but the last. With `data` a simulated crash ends such a segment. On
            given batches it stops and saves.
        edited: In place of `cuts`, the segments of a run on given batches, which may each have other settings.
    """

    scenario: Scenario
    until_step: int | None = None
    cuts: Sequence[int] = ()
    edited: Sequence[Segment] = ()

    @property
    def features(self) -> set[str]:
        """What a target must declare to be given it."""
        features = self.scenario.features.union(*(scenario.features for scenario, _ in self.edited))
        if self.scenario.data is None and (self.cuts or len(self.edited) > 1):
            features.add("resume")
        if self.scenario.data is not None and self.until_step is not None:
            features.add("step_limit")
        return features

    @property
    def segments(self) -> Sequence[Segment]:
        """Of a run on given batches. Each restart is built with other initial values."""
        if self.edited or self.scenario.data is not None:
            return self.edited
        ends = [*itertools.accumulate(self.cuts), self.until_step or 0]
        return [(restarted(self.scenario) if index else self.scenario, end) for index, end in enumerate(ends)]

    @property
    def overflows(self) -> bool:
        """Whether an example's gradient is not finite."""
        return not np.isfinite(self.scenario.problem.table["inputs"]).all()

    @property
    def traits(self) -> frozenset[str]:
        scenario, schedule = self.scenario, self.scenario.schedule
        curve = scenario.curve or Curve("constant")
        tokens = scenario.problem.batch(1)["inputs"]
        circumstances = {
            scenario.optimizer.name: scenario.optimizer.name != "sgd",
            "weight_decay": scenario.weight_decay,
            "staircase": schedule and schedule.staircase,
            "curve_end": curve.end,
            "short_curve": scenario.curve and curve.warmup + curve.length < self._longest_schedule(curve.unit),
            "repeated_rows": "embedding" in scenario.features and len(np.unique(tokens)) < tokens.size,
            "several_resumes": len(self.cuts) > 1 or len(self.edited) > 2,
            "overflow": self.overflows,
            **(self._circumstances_of(scenario.data) if scenario.data else {}),
        }
        return frozenset({*(self.features - _IMPLIED), *(name for name, holds in circumstances.items() if holds)})

    def _longest_schedule(self, unit: str) -> int:
        data = self.scenario.data
        if data is None or data.epochs is None:
            return self.until_step or 0
        return data.epochs * (1 if unit == "epoch" else self.scenario.epoch_length)

    def _circumstances_of(self, data: Data) -> dict[str, object]:
        scenario, validation = self.scenario, self.scenario.validation or Validation()
        examples, held_out = (
            len(table.get("row", ())) for table in (scenario.problem.table, scenario.problem.held_out)
        )
        return {
            "partial_batch": examples % data.batch_size,
            "uneven_shards": examples % scenario.replicas,
            "short_cycle": scenario.epoch_length % data.accumulate,
            "saving_interval": scenario.saving and scenario.saving.n > 1,
            "validation_interval": validation.every.n > 1,
            "log_interval": (scenario.log_every or 1) > 1,
            "crash": self.cuts,
            "mid_epoch_crash": any(cut % scenario.epoch_length for cut in self.cuts),
            "partial_validation_batch": scenario.validation and held_out % validation.batch_size,
            "shuffled_validation": validation.shuffle,
            "higher_is_better": validation.mode == "max",
            "min_delta": scenario.stopping and scenario.stopping.min_delta,
            # A metric is scripted for each update, so this also holds where it only repeats between two validations.
            "tied_metrics": len(set(validation.scores)) < len(validation.scores),
            "first_nan_metric": any(map(math.isnan, validation.scores[:1])),
            "nan_metric": any(map(math.isnan, validation.scores)),
        }
