"""The formula of `adaptive_clipping_fn`."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np


def adaptive_norms(
    norms: Iterable[float],
    std_factor: float = 2.0,
    decay: float = 0.95,
    static_max_norm: float = np.inf,
    global_step: bool = False,
    epsilon: float = 1e-8,
) -> Iterator[tuple[float, float]]:
    """Each step's norm after clipping, and its limit."""
    mean = squares = 0.0
    for step, norm in enumerate(norms):
        keep = min(decay, step / (step + 1)) if global_step else decay
        mean = keep * mean + (1 - keep) * np.log(norm + epsilon)
        squares = keep * squares + (1 - keep) * np.log(norm + epsilon) ** 2
        limit = np.exp(mean + std_factor * np.sqrt(max(squares - mean**2, epsilon)))
        yield min(norm if norm < limit else np.exp(mean), static_max_norm), limit
