"""Cuts the learning rate when validation stops improving."""

from __future__ import annotations

import math
from typing import Any, Mapping

from trainlib.core.arguments import check_count, check_non_negative, is_number
from trainlib.core.handlers import FollowsScore
from trainlib.core.messages import IterationMessage


class ReduceRateOnPlateau(FollowsScore):
    """For `fit`. Multiplies the learning rate by `factor` whenever `patience` validations in a row have not beaten
    the best `score` by more than `min_delta`. Without `mode`, the metric's name says whether higher is better."""

    def __init__(
        self,
        score: str = "loss",
        *,
        factor: float = 0.5,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(score, mode)
        check_count("patience", patience, minimum=1)
        check_non_negative("min_delta", min_delta)
        if not (is_number(factor) and 0 < factor < 1):
            raise ValueError(f"factor must lie between 0 and 1, not {factor!r}.")
        self._factor, self._patience, self._min_delta = factor, patience, min_delta
        self._best, self._waited = math.inf, 0

    def begin(self, driver: Any) -> None:
        if not hasattr(driver, "step"):
            raise TypeError("ReduceRateOnPlateau works with fit alone: a graph's rate is no variable of the loop's.")
        for optimizers in driver.step._optimizers:
            optimizers.check_rates_are_numbers("ReduceRateOnPlateau")
        self._rates = driver.step._rates
        if not driver.iteration:
            self._best, self._waited = math.inf, 0

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        cost = self._cost(self._pick(scores))
        improves = cost < self._best - self._min_delta
        self._best, self._waited = (cost, 0) if improves else (self._best, (self._waited + 1) % self._patience)
        if not (improves or self._waited):
            for rate in self._rates:
                rate.assign(rate * self._factor)

    def state_to_save(self) -> Any:
        return [repr(self._best), self._waited]  # As text, because JSON has no infinity.

    def restore_state(self, state: Any) -> None:
        self._best, self._waited = float(state[0]), state[1]
