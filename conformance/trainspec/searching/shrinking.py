"""From a scenario that fails to the smallest that fails in the same way."""

from __future__ import annotations

import random
from typing import Callable, Iterator

from trainspec.searching.options import Options, Plan

# How many other sizes are tried, before an option counts as needed.
_RESIZINGS = 3


def smaller_plans(options: Options, plan: Plan, fails: Callable[[Plan], bool]) -> Iterator[Plan]:
    """Ever smaller plans that fail. The last fails without none of its options, and with no simpler value."""
    # What is slow goes first, so that the rest is tried sooner.
    for name in sorted(options.names_in(plan), key=lambda name: name != "replicas"):
        if name in plan and fails(options.without(plan, name)):
            plan = options.without(plan, name)
            yield plan
    # An option may seem needed only because it makes the run longer, or moves a crash.
    while True:
        candidates = (
            each for name in options.names_in(plan) for each in _resized(options, options.without(plan, name))
        )
        found = next(filter(fails, candidates), None)
        if found is None:
            break
        plan = found
        yield plan
    for name in [*options.names_in(plan), *options.sizes]:
        values = options.values_of(name)
        simpler = ({**plan, name: value} for value in values[: values.index(plan[name])])
        plan = next(filter(fails, simpler), plan)
        yield plan


def _resized(options: Options, plan: Plan) -> Iterator[Plan]:
    yield plan
    yield {
        **plan,
        **{
            name: values[-1] for name, values in options.sizes.items() if name in ("cycles", "epochs", "share", "steps")
        },
    }
    rng = random.Random(0)
    for _ in range(_RESIZINGS):
        yield options.resized(plan, rng.choice)
