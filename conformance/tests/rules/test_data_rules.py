import pytest
from made import batch, forward, training, verdict

from trainspec.watch.events import Epoch, Loader, Seeded, WorkerRng
from trainspec.watch.rules.data import same_augmentation, same_batch
from trainspec.watch.rules.held_out import scaled_differently, trained_on_validation


@pytest.mark.parametrize(
    ("events", "evidence"),
    [
        (training(10, batch=batch(0), epoch=Epoch(1, 1, batches=5)), "though its loader has 5"),
        (training(10, batch=batch(0, cut_from=64)), "out of 64"),
        ([*training(10, batch=batch(0)), *[Seeded("a.py:3", "0")] * 10], "as a.py:3 sets the same seed each time"),
    ],
)
def test_one_batch_where_there_are_more(events, evidence):
    assert verdict(same_batch, events) == f"finding: Net gets one batch of 8 examples in all 10 steps, {evidence}."


def test_one_batch_may_be_all_the_data():
    assert verdict(same_batch, training(10, batch=batch(0))).startswith("note:")


def test_new_batches_pass_even_beside_a_fixed_input():
    assert not verdict(same_batch, [*training(10), *training(10, entry="Net.positions", batch=batch(0))])


def two_epochs(second_start, augments=True):
    def batch_of(step):
        return batch(8 * (step % 3) + second_start * (step // 3))

    return [*training(6, batch=batch_of, epoch=lambda step: Epoch(1, step // 3)), Loader(1, 7, "", augments, False)]


def test_augmentation_that_repeats_each_epoch():
    assert "finding: the augmentation is random" in verdict(same_augmentation, two_epochs(0))
    assert not verdict(same_augmentation, two_epochs(100))
    assert not verdict(same_augmentation, two_epochs(0, augments=False))


@pytest.mark.parametrize(("state", "is_found"), [(5, True), (6, False)])
def test_workers_that_start_alike(state, is_found):
    workers = [WorkerRng(7, "NumPy", 5), WorkerRng(7, "NumPy", state)]
    assert ("2 workers" in verdict(same_augmentation, two_epochs(100), others=workers)) == is_found


def validation(start, loader=2, **fields):
    return [forward(batch=batch(start + at, **fields), epoch=Epoch(loader, 9), is_validation=True) for at in (0, 8)]


def test_validation_on_training_examples():
    assert verdict(trained_on_validation, [*training(10), *validation(0)]).endswith("trained on: 16 of 16.")
    assert not verdict(trained_on_validation, [*training(10), *validation(1000)])


def test_a_training_metric_beside_a_real_validation_passes():
    assert not verdict(trained_on_validation, [*training(10), *validation(0), *validation(1000, loader=3)])


def test_validation_before_a_refit_passes():
    assert not verdict(trained_on_validation, [*training(5), *validation(1000), *training(2, batch=batch(1000, 16))])


@pytest.mark.parametrize(
    ("within", "theirs", "is_found"),
    [(1, (120, 60, 60), True), (1, (0.1, 1.1, 1), False), (0.1, (3, 1, 0.1), False)],
    ids=["unscaled", "alike", "a trend"],
)
def test_validation_at_another_scale(within, theirs, is_found):
    trained = training(4, batch=lambda step: batch(8 * step, moments=(0, 1, within)))
    assert verdict(scaled_differently, [*trained, *validation(1000, moments=theirs)]).startswith("finding") == is_found
