"""Which examples come, in what batches and order, and what is sampled for them."""

from __future__ import annotations

import itertools
import math
from typing import Iterator, Sequence

import numpy as np

from trainspec.harness.invariants.registry import require
from trainspec.harness.invariants.run import Run, invariant
from trainspec.spec.diagnosis import miscounted
from trainspec.spec.errors import AdapterError
from trainspec.spec.events import Batch
from trainspec.spec.tolerances import COINCIDENCE_BITS
from trainspec_fixtures.problems import Dropout


def _joined(batches: Sequence[Sequence[int]]) -> list[int]:
    return [id for batch in batches for id in batch]


def _bits_of_factorial(number: int) -> float:
    return math.lgamma(number + 1) / math.log(2)


def _size(run: Run) -> int:
    return len(run.scenario.problem.table["row"])


def _epochs_from_the_top(run: Run) -> list[list[list[int]]]:
    """After an epoch that `batches_per_epoch` has cut, a loader may go on where it was."""
    return run.epochs[:1] if run.data.batches_per_epoch else run.epochs


@invariant("DATA-001", dialects="uneven_shards")
def each_example_once(run: Run) -> None:
    data = run.data
    require(run.keeps_its_examples, "resumes that keep their place and their shuffle")
    leaves_some_out = run.scenario.epoch_length * data.batch_size < _size(run)
    repeats = data.batch_size - 1 if run.is_padded and _size(run) % data.batch_size else 0
    for number, order in enumerate(map(_joined, _epochs_from_the_top(run)), 1):
        wanted = set(order) if leaves_some_out or number > run.whole_epochs else set(range(_size(run)))
        is_right = set(order) == wanted and len(order) <= len(wanted) + repeats
        assert is_right, f"In epoch {number}, {miscounted(order, wanted)}."


@invariant("DATA-003", after="DATA-001")
def batches_have_their_size(run: Run) -> None:
    data = run.data
    require(run.keeps_its_place, "resumes that keep their place")
    rest = _size(run) % data.batch_size
    require(not (rest and (data.batches_per_epoch or run.scenario.rivals)), "a partial batch that ends its epoch")
    is_filled_up = run.is_padded and rest > data.batch_size - run.scenario.replicas
    require(not (is_filled_up and data.drop_last), "a partial batch that padding does not fill")
    wanted = [min(data.batch_size, _size(run) - at * data.batch_size) for at in range(run.scenario.epoch_length)]
    found = [list(map(len, epoch)) for epoch in run.epochs]
    for number, sizes in enumerate(found, 1):
        has_all = len(sizes) == len(wanted) or (number > run.whole_epochs and len(sizes) < len(wanted))
        fits = (due <= size <= (data.batch_size if run.is_padded else due) for size, due in zip(sizes, wanted))
        assert has_all and all(fits), f"The batches held {found} examples, and should hold {wanted} in each epoch."


@invariant("DATA-002", after="DATA-003")
def order_is_kept(run: Run) -> None:
    data = run.data
    # A GAN's trainer may reorder the batches, so that each comes to both networks.
    require(not run.scenario.rivals, "one network")
    require(
        not data.shuffle and run.follows_the_scenario("DATA-002") and run.keeps_its_place, "a run that does not shuffle"
    )
    epochs = _epochs_from_the_top(run)
    for at, found in (pair for epoch in epochs for pair in enumerate(epoch)):
        wanted = list(range(at * data.batch_size, min((at + 1) * data.batch_size, _size(run))))
        is_right = found == wanted if run.scenario.replicas == 1 else set(wanted) <= set(found)
        assert is_right, (
            f"Without shuffling, the examples came as {list(map(_joined, epochs))}, and not as 0 to {_size(run) - 1}."
        )


def _independent_epochs(run: Run, promise: str) -> Iterator[list[int]]:
    """The indices of whole epochs, in groups that must not repeat one another. A resume may start its RNG again."""
    require(run.keeps_its_place, "resumes that keep their place")
    starts = [] if promise in run.features else run.resumed_at
    length = run.scenario.epoch_length
    unbroken = [
        index for index in range(run.whole_epochs) if not any(0 < at - index * length < length for at in starts)
    ]
    for _, group in itertools.groupby(unbroken, lambda index: sum(at <= index * length for at in starts)):
        yield list(group)


def _shuffled_pairs(run: Run) -> list[tuple[int, int]]:
    require(run.data.shuffle, "a shuffle")
    return [pair for group in _independent_epochs(run, "resume_shuffle") for pair in itertools.combinations(group, 2)]


def _bits_of_an_order(run: Run) -> float:
    seen = min(run.scenario.epoch_length * run.data.batch_size, _size(run))
    return _bits_of_factorial(_size(run)) - _bits_of_factorial(_size(run) - seen)


@invariant("DATA-006", after="DATA-003")
def shuffle_differs_by_epoch(run: Run) -> None:
    pairs = _shuffled_pairs(run)
    require(_bits_of_an_order(run) >= COINCIDENCE_BITS, "so many examples that no order comes twice by chance")
    orders = list(map(_joined, run.epochs[: run.whole_epochs]))
    is_in_order = any(order == list(range(len(order))) for order in orders)
    assert not is_in_order and all(orders[one] != orders[other] for one, other in pairs), (
        f"The shuffle gave two epochs one order, or left the table's. The examples came as {orders}."
    )
    for index, own in enumerate(replica.orders for replica in run.trace.replicas):
        for one, other in pairs:
            # A replica may shuffle a share of its own.
            is_by_chance = len(own) <= other or _bits_of_factorial(len(own[one])) < COINCIDENCE_BITS
            assert is_by_chance or own[one] != own[other], f"Replica {index} had the examples {own[one]} in two epochs."


@invariant("DATA-010", after="DATA-006")
def shuffle_mixes_the_batches(run: Run) -> None:
    pairs, batches = _shuffled_pairs(run), run.scenario.epoch_length
    bits = _bits_of_an_order(run) - batches * _bits_of_factorial(run.data.batch_size) - _bits_of_factorial(batches)
    require(pairs and bits >= COINCIDENCE_BITS, "two epochs whose batches cannot be the same by chance")
    sets = [set(map(frozenset, epoch)) for epoch in run.epochs]
    assert all(sets[one] != sets[other] for one, other in pairs), "Both epochs held the same batches."


@invariant("DATA-011", after="DATA-010")
def other_examples_are_left_out(run: Run) -> None:
    require(run.data.shuffle, "a shuffle")
    group = max(_independent_epochs(run, "resume_shuffle"), key=len, default=[])
    left_out = [set(range(_size(run))).difference(*run.epochs[index]) for index in group]
    count = len(left_out[0]) if left_out else 0
    bits = _bits_of_factorial(_size(run)) - _bits_of_factorial(count) - _bits_of_factorial(_size(run) - count)
    require(bits * (len(group) - 1) >= COINCIDENCE_BITS, "so many epochs that chance leaves out other examples")
    assert any(each != left_out[0] for each in left_out), (
        f"The examples {sorted(left_out[0])} were left out of every epoch."
    )


@invariant("DATA-013")
def training_is_in_training_mode(run: Run) -> None:
    require(run.end, "batches of training")
    for replica in run.trace.replicas:
        still = [at for at, batch in enumerate(replica.batches, 1) if not batch.training or _drops_nothing(run, batch)]
        assert not still, f"The micro-batches {still} ran in inference mode."
    masks = [batch.kept for batch in run.trace.batches if batch.kept is not None]
    if masks:
        kept, entries, wanted = sum(map(np.sum, masks)), sum(map(np.size, masks)), 1 - _dropout_of(run).rate
        # Hoeffding's bound on the chance of so large a gap.
        bits = 2 * entries * (kept / entries - wanted) ** 2 / math.log(2)
        assert bits <= COINCIDENCE_BITS, f"Dropout of {1 - wanted:g} kept {kept / entries:.0%} of {entries} entries."


def _drops_nothing(run: Run, batch: Batch) -> bool:
    if batch.kept is None or not np.all(batch.kept):
        return False
    return -np.size(batch.kept) * math.log2(1 - _dropout_of(run).rate) > COINCIDENCE_BITS


def _dropout_of(run: Run) -> Dropout:
    layers = [layer for layer in run.scenario.problem.layers if isinstance(layer, Dropout)]
    require(layers, "dropout")
    return layers[0]


def _share_a_mask(one: Batch, other: Batch) -> bool:
    return one.kept is not None and other.kept is not None and np.array_equal(one.kept, other.kept)


def _are_too_alike(run: Run, pairs: Sequence[tuple[Batch, Batch]]) -> bool:
    """Whether more of these pairs share a dropout mask than chance explains."""
    rate = _dropout_of(run).rate
    per_entry = -math.log2(rate**2 + (1 - rate) ** 2)
    # By mask, since three that are alike make three pairs and only two coincidences.
    repeated = {id(b): np.size(np.asarray(b.kept)) for a, b in pairs if _share_a_mask(a, b)}
    return sum(max(size * per_entry - math.log2(len(pairs)), 0) for size in repeated.values()) > COINCIDENCE_BITS


@invariant("DATA-014", after="DATA-013")
def each_micro_batch_has_its_own_mask(run: Run) -> None:
    require(run.data and _dropout_of(run), "dropout")
    starts = [0, *([] if run.keeps_its_rng else run.resumed_at), run.end]
    for replica in run.trace.replicas:
        segments = (replica.batches[start:end] for start, end in zip(starts, starts[1:]))
        pairs = [pair for batches in segments for pair in itertools.combinations(batches, 2)]
        assert not _are_too_alike(run, pairs), "A mask came twice."


@invariant("REPLICA-018", after="DATA-013")
def each_replica_has_its_own_masks(run: Run) -> None:
    require(run.scenario.replicas > 1 and "replica_draws" in run.features, "replicas that promise their own masks")
    first, second = (replica.batches for replica in run.trace.replicas[:2])
    assert second, "The second replica reported no batch."
    pairs = list(zip(first, second))
    alike = [number for number, (one, other) in enumerate(pairs, 1) if _share_a_mask(one, other)]
    assert not _are_too_alike(run, pairs), f"In the micro-batches {alike}, both replicas drew the same dropout mask."


def noise_of(batches: Sequence[Batch]) -> list[float]:
    """The random numbers that the input pipeline sampled for these batches' examples."""
    if any(len(batch.noise or ()) != len(batch.rows) for batch in batches):
        raise AdapterError("With Data.augment, each Batch of training must have one number of `noise` per example.")
    return [number for batch in batches for number in batch.noise or ()]


@invariant("DATA-016", after="DATA-003")
def augmentation_differs_by_epoch(run: Run) -> None:
    require(run.data.augment, "augmentation")
    # Sorted, since a shuffle would hand the same numbers to other examples.
    sampled = [sorted(noise_of(epoch)) for epoch in run.trace.epochs]
    groups = _independent_epochs(run, "resume_augment" if run.keeps_its_rng else "")
    pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
    require(pairs and len(sampled[0]) > 1, "two epochs of several examples")
    assert all(sampled[one] != sampled[other] for one, other in pairs), (
        "Two epochs drew the same random numbers for their augmentation."
    )
