"""Counts the validations since a metric last improved."""

from __future__ import annotations

import math


class Patience:
    """Follows costs, of which lower is better."""

    def __init__(self, fault: str, min_delta: float = 0.0) -> None:
        self._fault = fault
        self._min_delta = -min_delta if fault == "min_delta_has_the_wrong_sign" else min_delta
        self.best, self.waited = math.inf, 0

    def improves(self, cost: float) -> bool:
        goal = (math.inf if self._fault == "zero_is_no_best" and not self.best else self.best) - self._min_delta
        improved = {"a_tie_improves": cost <= goal, "nan_improves": not cost >= goal}.get(self._fault, cost < goal)
        if not improved:
            self.waited += 1
            return False
        self.best = cost
        if self._fault != "wait_never_starts_again":
            self.waited = 0
        return True

    def has_run_out(self, patience: int) -> bool:
        if self._fault == "patience_one_too_long":
            patience += 1
        return self.waited >= patience
