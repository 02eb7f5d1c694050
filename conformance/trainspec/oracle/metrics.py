"""What early stopping and the best checkpoint make of a run's metrics. A cost is a metric for which lower is better."""

from __future__ import annotations

import math
from typing import Sequence

from trainspec.spec.dialects import DialectValue
from trainspec.spec.settings import Stopping


def stopping_round(costs: Sequence[float], stopping: Stopping, min_delta_from: DialectValue) -> int | None:
    """The index of the validation at which patience runs out."""
    best, waited = math.inf, 0
    for index, cost in enumerate(costs):
        improves = cost < best - stopping.min_delta
        if improves or (min_delta_from == "best_score" and cost < best):
            best = cost
        waited = 0 if improves else waited + 1
        if waited == stopping.patience:
            return index
    return None


def best_round(costs: Sequence[float], best_of_equals: DialectValue) -> int | None:
    """The index of the lowest cost that is a number."""
    indices = [index for index, cost in enumerate(costs) if not math.isnan(cost)]
    return min(indices[::-1] if best_of_equals == "last" else indices, key=costs.__getitem__, default=None)
