"""Whether the ranks of a data-parallel run work as one."""

from __future__ import annotations

import collections
from typing import Iterator, Sequence

import numpy as np

from trainspec.watch.events import Coverage, Forward, Replicated, Sharded, Update
from trainspec.watch.rules.registry import Seen, require, rule, some
from trainspec.watch.run import Run, examples_of, grouped


@rule("replicas", [Update], "Wrap the model in DistributedDataParallel, call the wrapper, and share one schedule.")
def drifting_ranks(run: Run) -> Iterator[Seen]:
    """PyTorch ranks whose weights drift apart.

    Not: Sharded models and optimizers. Local SGD.

    Example:
          wrapped = DistributedDataParallel(model)
        - loss = criterion(model(x), y)
        + loss = criterion(wrapped(x), y)
    """
    require(not run.all(Sharded), "the model is sharded")
    for rank, replica in _ranks(run):
        pairs = [pair for pair in zip(run.updates, replica.updates) if pair[0].weights.keys() == pair[1].weights.keys()]
        alike = [_are_alike(*pair) for pair in pairs]
        # Ranks that split a layer between them get the same examples.
        are_copies = run.all(Replicated) or _shared_steps(run, replica) < 0.9
        if are_copies and len(pairs) >= 4 and not any(alike[len(alike) // 2 :]):
            yield Seen(
                rank, f"has other weights than rank 0, from update {alike.index(False) + 1} on.", pairs[0][0].where
            )


@rule(
    "replicas", [Forward, Update], "Give the loader a DistributedSampler, or seed each rank's sampling with its rank."
)
def ranks_on_the_same_examples(run: Run) -> Iterator[Seen]:
    """Ranks that train on the same examples.

    Example:
          torch.manual_seed(0)
        - loader = DataLoader(dataset, 32, shuffle=True)
        + loader = DataLoader(dataset, 32, sampler=DistributedSampler(dataset))
    """
    varies = len(set(_examples_by_step(run).values())) > 1
    for rank, replica in _ranks(run):
        is_alike = replica.updates and _are_alike(run.updates[0], replica.updates[0])
        are_copies = run.all(Replicated) or is_alike or any(one.is_data_parallel for one in run.all(Sharded))
        if are_copies and varies and run.steps >= 3 and _shared_steps(run, replica) >= 0.9:
            yield Seen(rank, "trains on the very examples of rank 0, step for step.", run.trained[0].where)


@rule("replicas", [Coverage], "Give the DistributedSampler the same seed and the same epoch on every rank.")
def overlapping_shards(run: Run) -> Iterator[Seen]:
    """Ranks whose shares of an epoch overlap, and leave examples out.

    Not: Replacement. Repeated augmentation.

    Example:
        - sampler = DistributedSampler(dataset, seed=rank)
        + sampler = DistributedSampler(dataset, seed=0)
    """
    require(run.replicas, "there is one rank")
    for loader, shares in some(_split_loaders(run), "no whole epoch was seen to be split among the ranks"):
        times = collections.Counter(index for share in shares for index in share)
        # Repeated augmentation gives each example to the same number of ranks.
        is_even = max(collections.Counter(times.values()).values()) >= 0.9 * len(times)
        if len(times) < 0.9 * loader.size and not is_even:
            problem = f"gives the ranks only {len(times)} of {loader.size} examples in an epoch."
            yield Seen("the sampler", problem, loader.where)


def _split_loaders(run: Run) -> Iterator[tuple[Coverage, list[Sequence[int]]]]:
    """Each comes with every rank's examples in the first epoch."""
    ranks = len(run.replicas) + 1
    on_any_rank = [one for rank in (run, *run.replicas) for one in rank.all(Coverage) if one.epochs]
    for loader in run.all(Coverage):
        shares = [one.epochs[0] for one in on_any_rank if one.where == loader.where]
        if loader.loader in run.trained_loaders and len(shares) == ranks:
            if all(len(set(one)) == len(one) and abs(len(one) * ranks / loader.size - 1) < 0.1 for one in shares):
                yield loader, shares


def _ranks(run: Run) -> list[tuple[str, Run]]:
    require(run.replicas, "there is one rank")
    return [(f"rank {rank}", replica) for rank, replica in enumerate(run.replicas, 1)]


def _are_alike(one: Update, other: Update) -> bool:
    ours, theirs = one.replicated or one.weights, other.replicated or other.weights
    close = (np.allclose(values, theirs[name], 1e-6, 1e-9, True) for name, values in ours.items())
    return ours.keys() == theirs.keys() and all(close)


def _examples_by_step(run: Run) -> dict[int, frozenset[int]]:
    by_step = grouped(run.trained, lambda one: run.step_of[one.number])
    return {step: frozenset(examples_of(calls)) for step, calls in by_step.items()}


def _shared_steps(run: Run, replica: Run) -> float:
    """The share of steps in which both have the same examples."""
    ours, theirs = _examples_by_step(run), _examples_by_step(replica)
    return sum(1 for step, examples in ours.items() if examples and examples == theirs.get(step)) / max(len(ours), 1)
