"""Epochs, batches, shuffling and random sampling."""

import itertools

import numpy as np
import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.behaviour.jobs import assert_each_row_once, assert_same_batches, assert_same_run, job, noise_of


def sizes_of(trace):
    return [[len(batch.rows) for batch in epoch] for epoch in trace.epochs]


def all_differ(values):
    return not any(np.array_equal(one, other) for one, other in itertools.combinations(values, 2))


@requirement("DATA-001", CORE, sources.LOADERS)
@pytest.mark.parametrize("case", ["plain", "shuffle", "partial-shuffle", "last_1"])
def test_each_row_once_an_epoch(checker, case):
    """Every epoch trains on every example exactly once."""
    scenario = job(case, epochs=3)
    assert_each_row_once(checker.fit(scenario).orders, scenario)


@requirement("DATA-002", CORE, sources.LOADERS)
def test_order_is_kept(checker):
    """Without shuffling, every epoch has the table's order."""
    orders = checker.fit(job("partial")).orders
    assert orders == [list(range(22))] * 2, f"Without shuffling, the examples came as {orders}, and not as 0 to 21."


@requirement("DATA-003", CORE, sources.LOADERS)
@pytest.mark.parametrize(("size", "sizes"), [(5, [5, 5, 5, 5, 4]), (32, [24])], ids=["5", "32"])
def test_batches_have_their_size(checker, size, sizes):
    """All batches but an epoch's last have the size that is asked for, even one larger than the table."""
    checker.optional("shuffle")
    found = sizes_of(checker.fit(job("shuffle", batch_size=size)))
    assert found == [sizes] * 2, f"The batches held {found} examples, and should hold {sizes} in each epoch."


@requirement("DATA-004", CORE, sources.LOADERS)
@pytest.mark.parametrize("case", ["partial", "last_1"])
def test_partial_batch_is_its_own_mean(checker, case):
    """A partial last batch makes an update from the mean of its own examples."""
    checker.fits_oracle(job(case))


@requirement("DATA-005", CORE, sources.LOADERS)
@pytest.mark.parametrize(("case", "batches"), [("partial", 5), ("plain", 6)], ids=["partial", "full"])
def test_drop_last_drops_only_a_partial_batch(checker, case, batches):
    """`drop_last` leaves out a partial last batch, and never a full one."""
    found = sizes_of(checker.fit(job(f"{case}-drop_last")))
    assert found == [[4] * batches] * 2, (
        f"With drop_last, the batches held {found} examples, not {[[4] * batches] * 2}."
    )


@requirement("DATA-006", CORE, sources.LOADERS)
def test_shuffle_differs_by_epoch(checker):
    """A shuffle gives each epoch an order of its own, and none is the table's."""
    orders = checker.fit(job("shuffle", epochs=3)).orders
    assert all_differ([*orders, list(range(24))]), (
        f"The shuffle gave two epochs one order, or left the table's. The examples came as {orders}."
    )


@requirement("DATA-007", SAFETY, sources.OURS)
def test_shuffle_differs_by_seed(checker):
    """Runs with other seeds begin with other orders."""
    orders = [checker.fit(job("shuffle", epochs=1, seed=seed)).orders[0] for seed in (0, 1, 2)]
    assert all_differ(orders), f"Seeds 0, 1 and 2 gave {orders}. The shuffle does not follow the seed."


@requirement("DATA-008", CORE, sources.SEEDS)
@pytest.mark.parametrize("seed", [0, 7])
def test_shuffle_repeats_for_one_seed(checker, seed):
    """One seed gives the same orders again, a seed of 0 too."""
    assert_same_batches(*(checker.fit(job("shuffle", seed=seed)) for _ in range(2)))


@requirement("DATA-009", CORE, sources.LOADERS)
@pytest.mark.parametrize("case", ["plain", "tokens"])
def test_shuffle_keeps_rows_whole(checker, case):
    """A shuffle moves an example's inputs, labels and mask together."""
    checker.fits_oracle(job(f"{case}-shuffle"))


@requirement("DATA-010", CORE, sources.LOADERS)
def test_shuffle_mixes_the_batches(checker):
    """A shuffle puts other examples together in each epoch, and does not only reorder fixed batches."""
    first, second = ({frozenset(batch.rows) for batch in epoch} for epoch in checker.fit(job("shuffle")).epochs)
    assert first != second, "Both epochs held the same batches."


@requirement("DATA-011", CORE, sources.LOADERS)
def test_dropped_rows_differ_by_epoch(checker):
    """With shuffling and `drop_last`, it is not always the same examples that are left out."""
    seen = set(itertools.chain(*checker.fit(job("partial-shuffle-drop_last", epochs=3)).orders))
    assert len(seen) > 20, f"The examples {sorted(set(range(22)) - seen)} were left out of every epoch."


@requirement("DATA-012", CORE, sources.LOOPS)
def test_short_epochs(checker):
    """An epoch that is limited to n batches holds n, and the next one goes on training."""
    found = sizes_of(checker.fit(job("plain", batches_per_epoch=2, epochs=3)))
    assert found == [[4, 4]] * 3, f"The batches held {found} examples, and each of 3 epochs should hold two of 4."


@requirement("DATA-013", CORE, sources.DROPOUT)
def test_dropout_is_on_in_training(checker):
    """Training runs in training mode: dropout drops entries, and scales the rest."""
    trace = checker.fits_oracle(job("dropout"))
    assert all(batch.training for batch in trace.batches), "A micro-batch of training ran in inference mode."
    share = np.mean([batch.kept for batch in trace.batches])
    assert 0.35 < share < 0.65, f"Dropout of 0.5 kept {share:.0%} of 288 entries."


@requirement("DATA-014", CORE, sources.DROPOUT)
@pytest.mark.parametrize("case", ["plain", "accumulate"])
def test_each_micro_batch_draws_anew(checker, case):
    """No two micro-batches have the same dropout mask, within an accumulation cycle or across epochs."""
    assert all_differ([batch.kept for batch in checker.fit(job(f"{case}-dropout")).batches]), "A mask came twice."


@requirement("DATA-015", CORE, sources.SEEDS)
def test_draws_follow_the_seed(checker):
    """One seed gives the same run to the bit, dropout included, and another seed gives other masks."""
    first, again, other = (checker.fit(job("dropout", epochs=1, seed=seed)) for seed in (0, 0, 1))
    assert_same_run(first, again)
    assert all_differ([first.batches[0].kept, other.batches[0].kept]), "Seeds 0 and 1 drew the same first mask."


@requirement("DATA-016", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["plain", "shuffle"])
def test_augmentation_differs_by_epoch(checker, case):
    """A random augmentation in the input pipeline samples new numbers in each epoch, though the run has a seed."""
    # Sorted, since a shuffle would hand the same numbers to other examples.
    sampled = [sorted(noise_of(epoch)) for epoch in checker.fit(job(f"{case}-augment", epochs=3)).epochs]
    assert len(sampled) == 3, f"There should be 3 epochs, and there were {len(sampled)}."
    assert all_differ(sampled), "Two epochs drew the same random numbers for their augmentation."
