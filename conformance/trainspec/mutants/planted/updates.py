"""Faults in train ops and gradients."""

from __future__ import annotations

from typing import Any

from trainlib import gradients, train_op
from trainspec.mutants.registry import CLASSIC_SLIP, mutant, wrap


@mutant("CONVERGE-006", CLASSIC_SLIP)
def rate_ten_percent_high() -> None:
    """Every step is 10% too large."""

    @wrap(train_op, "assemble_update")
    def _(assemble: Any, loss: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        return assemble(loss, gradients.apply_multipliers(pairs, [1.1] * len(pairs)), *args, **kwargs)
