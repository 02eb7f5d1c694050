"""Epochs, batches, shuffling and random sampling."""

import itertools

import numpy as np
import pytest

from trainspec.harness.invariants.behaviour import ORACLE
from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.runs import assert_same_batches, assert_same_run
from trainspec.suite.behaviour.jobs import job


def all_differ(values):
    return not any(np.array_equal(one, other) for one, other in itertools.combinations(values, 2))


@requirement("DATA-001", CORE, sources.LOADERS)
@pytest.mark.parametrize("case", ["plain", "shuffle", "partial-shuffle", "last_1"])
def test_each_row_once_an_epoch(checker, case):
    """Every epoch trains on every example exactly once."""
    checker.conforms(job(case, epochs=3), to="DATA-001 STOP-001")


@requirement("DATA-002", CORE, sources.LOADERS)
def test_order_is_kept(checker):
    """Without shuffling, every epoch has the table's order."""
    checker.conforms(job("partial"), to="DATA-002")


@requirement("DATA-003", CORE, sources.LOADERS)
@pytest.mark.parametrize("size", [5, 32])
def test_batches_have_their_size(checker, size):
    """All batches but an epoch's last have the size that is asked for, even one larger than the table."""
    checker.optional("shuffle")
    checker.conforms(job("shuffle", batch_size=size), to="DATA-003")


@requirement("DATA-004", CORE, sources.LOADERS)
@pytest.mark.parametrize("case", ["partial", "last_1"])
def test_partial_batch_is_its_own_mean(checker, case):
    """A partial last batch makes an update from the mean of its own examples."""
    checker.fits_oracle(job(case))


@requirement("DATA-005", CORE, sources.LOADERS)
@pytest.mark.parametrize("case", ["partial", "plain"], ids=["partial", "full"])
def test_drop_last_drops_only_a_partial_batch(checker, case):
    """`drop_last` leaves out a partial last batch, and never a full one."""
    checker.conforms(job(f"{case}-drop_last"), to="DATA-003 STOP-001")


@requirement("DATA-006", CORE, sources.LOADERS)
def test_shuffle_differs_by_epoch(checker):
    """A shuffle gives each epoch an order of its own, and none is the table's."""
    checker.conforms(job("shuffle", epochs=3), to="DATA-006")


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
    checker.conforms(job("shuffle"), to="DATA-010")


@requirement("DATA-011", CORE, sources.LOADERS)
def test_dropped_rows_differ_by_epoch(checker):
    """With shuffling and `drop_last`, it is not always the same examples that are left out."""
    checker.conforms(job("partial-shuffle-drop_last", epochs=5), to="DATA-011")


@requirement("DATA-012", CORE, sources.LOOPS)
def test_short_epochs(checker):
    """An epoch that is limited to n batches holds n, and the next one goes on training."""
    checker.conforms(job("plain", batches_per_epoch=2, epochs=3), to="DATA-003 STOP-001")


@requirement("DATA-013", CORE, sources.DROPOUT)
def test_dropout_is_on_in_training(checker):
    """Training runs in training mode: dropout drops entries, and scales the rest."""
    checker.needs_the_oracle()
    checker.conforms(job("dropout"), to=f"{ORACLE} DATA-013")


@requirement("DATA-014", CORE, sources.DROPOUT)
@pytest.mark.parametrize("case", ["plain", "accumulate"])
def test_each_micro_batch_draws_anew(checker, case):
    """No two micro-batches have the same dropout mask, within an accumulation cycle or across epochs."""
    checker.conforms(job(f"{case}-dropout", batch_size=8), to="DATA-014")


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
    checker.conforms(job(f"{case}-augment", epochs=3), to="DATA-016 STOP-001")
