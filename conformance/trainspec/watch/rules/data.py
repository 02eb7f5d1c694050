"""Whether training sees new examples."""

from __future__ import annotations

import collections
from typing import Iterator

from trainspec.watch.events import Forward, Loader, Seeded, Update, WorkerRng
from trainspec.watch.rules.registry import Seen, rule
from trainspec.watch.run import Run, batches_of, distinct_batches, grouped

_ENOUGH_STEPS, _ENOUGH_EXAMPLES = 10, 16


@rule("same-batch", [Forward, Update], "Make the iterator once, outside the loop, advance the index, and seed once.")
def same_batch(run: Run) -> Iterator[Seen]:
    """One batch in every step, where there is more data. Not: Training on the whole set at once."""
    reseeded = [seed.where for seed, times in collections.Counter(run.all(Seeded)).items() if times >= run.steps / 2]
    # A model may get a fixed input beside its batch, such as positions or a set of queries.
    if len(distinct_batches(run.trained)) > 1 and not reseeded:
        return
    for entry, calls in grouped(run.trained, lambda one: one.entry).items():
        batches = batches_of(calls)
        if len(batches) < _ENOUGH_STEPS or len(distinct_batches(calls)) > 1:
            continue
        loaded = max((one.epoch.batches for one in calls if one.epoch), default=0)
        pool = max(batch.cut_from for batch in batches_of(one for one in run.forwards.values() if one.entry == entry))
        evidence = ""
        if loaded > 1:
            evidence = f"though its loader has {loaded}"
        elif pool >= 4 * batches[0].size:
            evidence = f"out of {pool}"
        elif reseeded:
            evidence = f"as {reseeded[0]} sets the same seed each time"
        remark = evidence or "which is right only if that is all the data"
        problem = f"gets one batch of {batches[0].size} examples in all {run.steps} steps, {remark}."
        yield Seen(calls[0].model, problem, calls[0].where, sure=bool(evidence))


@rule("augmentation", [Loader], "Seed once at the start, or add the epoch to the seed. Each worker needs its own seed.")
def same_augmentation(run: Run) -> Iterator[Seen]:
    """Augmentation that repeats in each epoch or worker of PyTorch's `DataLoader`. Not: Data made from a seed."""
    for loader in run.all(Loader):
        calls = [one for one in run.trained if one.batch and one.epoch and one.epoch.loader == loader.loader]
        epochs = _by_epoch([one for one in calls if one.entry == calls[0].entry], loader.varies)
        first, second = epochs[:2] if len(epochs) > 1 else (set(), set())
        count, repeated = sum(map(len, second)), sum(map(len, first & second))
        states = [one for one in run.others if isinstance(one, WorkerRng) and one.dataset == loader.dataset]
        if loader.augments and count >= _ENOUGH_EXAMPLES and repeated >= 0.98 * count:
            problem = f"is random, yet gives the second epoch the very examples of the first ({repeated} of {count})."
            yield Seen("the augmentation", problem, loader.where)
        elif len(set(states)) < len(states):
            ((state, times),) = collections.Counter(states).most_common(1)
            problem = f"samples from {state.generator}, which {times} workers or epochs start in the same state."
            yield Seen("the augmentation", problem, loader.where)


def _by_epoch(calls: list[Forward], as_batches: bool) -> list[set[frozenset[int]]]:
    """Each epoch's examples. A dataset that samples anew each time may only be pairing them, so there batches count."""
    epochs = [distinct_batches(some) for some in grouped(calls, lambda one: one.epoch and one.epoch.number).values()]
    if as_batches:
        return epochs
    return [{frozenset([example]) for batch in batches for example in batch} for batches in epochs]
