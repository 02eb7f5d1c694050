"""From a scenario that fails to the smallest that fails in the same way. Each function gives ever smaller ones."""

from __future__ import annotations

import random
from typing import Callable, Iterator

from trainspec.searching.options import Options, Plan

# Without these a run is much faster, so they go first.
_SLOW = ("replicas", "crash", "resume", "stop_at")
Stage = Callable[[Options, Plan, Callable[[Plan], bool]], Iterator[Plan]]


def stages(tries: Callable[[], int]) -> list[Stage]:
    """In order. Once the values are simple, an option that only moved a crash onto the right batch can go too."""

    def resized(options: Options, plan: Plan, fails: Callable[[Plan], bool]) -> Iterator[Plan]:
        return with_other_sizes(options, plan, fails, tries())

    return [with_fewer_options, resized, with_simpler_values, with_fewer_options, with_simpler_values]


def with_fewer_options(options: Options, plan: Plan, fails: Callable[[Plan], bool]) -> Iterator[Plan]:
    for name in sorted(options.names_in(plan), key=lambda name: name not in _SLOW):
        if name in plan and fails(options.without(plan, name)):
            plan = options.without(plan, name)
            yield plan


def with_other_sizes(options: Options, plan: Plan, fails: Callable[[Plan], bool], tries: int) -> Iterator[Plan]:
    """An option may seem needed only because it makes the run longer, or moves a crash or a metric.

    So each is left out with `tries` other sizes, and as many other values.
    """
    candidates = (
        each for name in options.names_in(plan) for each in _resized(options, options.without(plan, name), tries)
    )
    smaller = next(filter(fails, candidates), None)
    if smaller is not None:
        yield smaller
        yield from with_other_sizes(options, smaller, fails, tries)


def _resized(options: Options, plan: Plan, tries: int) -> Iterator[Plan]:
    yield plan
    yield {**plan, **{name: values[-1] for name, values in options.sizes.items()}}
    rng = random.Random(0)
    for _ in range(tries):
        yield {**plan, **options.resized(options.sizes, rng.choice)}
        yield options.resized(plan, rng.choice)


def with_simpler_values(options: Options, plan: Plan, fails: Callable[[Plan], bool]) -> Iterator[Plan]:
    simplest = options.resized(plan, lambda values: values[0])
    if fails(simplest):
        yield simplest
        return
    for name in [*options.names_in(plan), *options.sizes]:
        values = options.values_of(name)
        simpler = ({**plan, name: value} for value in values[: values.index(plan[name])])
        plan = next(filter(fails, simpler), plan)
        yield plan
