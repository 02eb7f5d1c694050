"""Reads the state that shapes training and is no tensor: hyperparameters, counters, and where a schedule will go."""

from __future__ import annotations

import functools
import numbers
from typing import Callable, Iterable, Mapping

from trainspec.watch.events import Forecast, Value

# They choose how a result is computed or logged, and not which.
_NOT_HYPERPARAMETERS = ("foreach", "fused", "capturable", "differentiable", "verbose", "name", "built", "use_locking")
_MOST_ITEMS, _MOST_LETTERS, _NEXT_STEPS, _FARTHEST = 16, 1000, 64, 24


def flattened(values: Mapping[str, object]) -> dict[str, Value]:
    """The numbers and words among the values, and in their short lists, dictionaries and partial functions."""
    flat: dict[str, Value] = {}
    for key, value in values.items():
        if key in _NOT_HYPERPARAMETERS:
            continue
        if isinstance(value, numbers.Real) or (type(value).__module__ == "torch" and getattr(value, "ndim", None) == 0):
            flat[key] = float(value)  # type: ignore[arg-type]
        elif value is None or isinstance(value, str):
            flat[key] = ascii(value).strip("'")[:_MOST_LETTERS]
        elif isinstance(value, functools.partial):
            flat.update(flattened(value.keywords))
        elif isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
            flat.update(flattened({f"{key}.{inner}": item for inner, item in value.items()}))
        elif isinstance(value, (list, tuple)) and len(value) <= _MOST_ITEMS:
            flat.update(flattened({f"{key}[{index}]": item for index, item in enumerate(value)}))
    return flat


def forecast(schedule: Callable[[int], float], step: int, milestones: Iterable[int] = ()) -> Forecast:
    """Samples of a schedule after `step`, by their distance from it. Two that will go alike give the same samples.

    They are the next steps, ever farther ones, the first change after each of those, and the changes at `milestones`.
    """

    @functools.lru_cache(maxsize=None)
    def ahead(distance: int) -> float | None:
        try:
            return float(schedule(step + distance))
        except (ArithmeticError, LookupError, ValueError, TypeError, AssertionError):  # It has ended by then.
            return None

    distances = {*range(1, _NEXT_STEPS), *(2**power for power in range(_FARTHEST))}
    for power in range(_FARTHEST - 1):
        same, other = 2**power, 2 ** (power + 1)
        while other - same > 1 and ahead(other) != ahead(2**power):
            middle = (same + other) // 2
            same, other = (middle, other) if ahead(middle) == ahead(2**power) else (same, middle)
        distances.add(other)
    # A milestone may be a period. PyTorch's step schedules differ from their neighbours at that one step alone.
    coming = [(milestone - step) % milestone or milestone for milestone in milestones if milestone > 0]
    distances.update(one for one in coming if one > 1 and ahead(one - 1) == ahead(one + 1) != ahead(one))
    return {distance: ahead(distance) for distance in sorted(distances)}
