"""What `fit` reads in each epoch: random ops, caches on disk, a shuffled validation, and a GAN's share."""

import shutil
import warnings

import numpy as np
import pytest
import tensorflow as tf

from trainspec.harness.tf_data import untuned
from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import descent, each, mirrored, ones, sgd
from trainspec.suite.api.helpers import no_warning
from trainspec.suite.api.tables import table


def numbers(count):
    return untuned(tf.data.Dataset.range(count, output_type=tf.float32))


def batches_seen(api, dataset, logdir, steps=None, **options):
    """The dataset's elements are scalars, and each comes back as a step's loss."""
    weight = tf.Variable(0.0)
    step = api.create_train_step(lambda batch: batch + 0 * weight, sgd(), [weight])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The dataset's state cannot be saved")
        return api.fit(step, dataset, logdir, steps, log_every=1, **options)["loss"]


def noisy(x):
    return x + tf.random.uniform([])


def same(dataset):
    return dataset


def from_outside():
    inner = numbers(6).map(noisy)
    return numbers(1).flat_map(lambda _: inner)


def with_a_layer():
    layer = tf.keras.layers.GaussianNoise(1.0)
    layer.build(())
    return numbers(6).map(lambda x: layer(x, training=True)).map(lambda x: x + 0 * noisy(x))


def shuffled_part(_):
    return numbers(1000).shuffle(1000).take(3)


RANDOM = {
    "map": lambda: numbers(6).shuffle(6).map(noisy),
    "function": lambda: numbers(6).map(lambda x: tf.function(noisy)(x)),
    "filter": lambda: numbers(1000).filter(lambda _: tf.random.uniform([]) < 0.1).take(6),
    "inner_shuffle": lambda: numbers(2).interleave(shuffled_part, 2),
    "outer_dataset": from_outside,
    "dataset_of_datasets": lambda: untuned(tf.data.Dataset.from_tensors(numbers(6).map(noisy))).flat_map(same),
    "slices_of_datasets": lambda: untuned(
        tf.data.Dataset.from_tensor_slices([numbers(3).map(noisy)] * 2).flat_map(same)
    ),
    "layer": with_a_layer,
    "on_a_device": lambda: numbers(6).map(noisy).apply(tf.data.experimental.prefetch_to_device("/cpu:0")),
    "cached": lambda: numbers(6).map(noisy).cache().map(noisy),
}


@requirement("FIT-054", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("pipeline", RANDOM)
def test_random_ops_draw_anew_in_each_epoch(api, pipeline, tmp_path):
    """Seeded random ops anywhere in a dataset sample anew in each epoch, and a resume matches the uninterrupted run."""

    def run(logdir, steps):
        tf.keras.utils.set_random_seed(0)
        return batches_seen(api, RANDOM[pipeline](), logdir, steps)

    whole = run(None, 18)
    assert len({tuple(sorted(whole[start : start + 6])) for start in (0, 6, 12)}) == 3
    assert run(tmp_path, 8) + run(tmp_path, 18) == whole


@requirement("FIT-055", SAFETY, sources.OURS, quick=None)
def test_random_ops_that_cannot_be_reseeded_are_refused(api, tmp_path):
    """A dataset whose random ops cannot be reseeded is refused before anything is written, unless it is read once."""
    with tf.device(mirrored(2).extended.worker_devices[1]):
        far = tf.Variable(0.0)  # A dataset's graph cannot hold a variable of another device.
    dataset = numbers(2).map(lambda x: tf.random.uniform([], seed=1) + far)
    with pytest.raises(ValueError, match="same numbers in every epoch"):
        batches_seen(api, dataset, tmp_path, epochs=2)
    assert not list(tmp_path.iterdir()) and len(batches_seen(api, dataset, None)) == 2
    shared = tf.function(lambda x: tf.random.uniform([], seed=1) + x)
    with pytest.raises(ValueError, match="both before and after a cache"):
        batches_seen(api, numbers(2).map(shared).cache().map(shared), None, epochs=2)


@requirement("FIT-056", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("killed_at", "saved_at", "is_gone"),
    [(5, 3, False), (2, 0, False), (9, 7, False), (11, 10, True)],
    ids=["unfinished", "unsaved", "finished", "gone"],
)
def test_a_resume_through_a_cache_on_disk(api, killed_at, saved_at, is_gone, tmp_path):
    """A run resumes exactly whether its cache on disk is unfinished, has been finished since, or has gone."""
    folder, snapshot = tmp_path / "live", tmp_path / "as_killed"
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "cache_99.index").write_text("Another cache's.")

    def run(**options):
        """By step 7 every example is in the cache, though its end has not been asked for."""
        dataset = numbers(8).shuffle(8, seed=1).cache(str(folder / "data" / "cache")).shuffle(2, seed=2)
        return batches_seen(api, dataset, folder / "run", 20, **options)

    copy = each(api, lambda step: step == killed_at and shutil.copytree(folder, snapshot))
    whole = run(save_every=saved_at or 99, handlers=[copy])
    shutil.rmtree(folder)
    snapshot.rename(folder)
    if is_gone:
        for path in (folder / "data").glob("cache.[id]*"):
            path.unlink()
    assert run() == whole[saved_at:]
    left = [path.name for path in (folder / "data").iterdir() if not path.name.startswith("cache.data")]
    assert sorted(left) == ["cache.index", "cache_99.index"]


@requirement("FIT-057", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("writer", ["fit", "loop"])
def test_a_cache_that_another_is_filling_is_left_alone(api, writer, tmp_path):
    """`fit` does not take over a cache that another run, or a plain loop, is still filling."""

    def cached():
        return numbers(4).cache(str(tmp_path / "cache"))

    refusals = []

    def intrude(step=2):
        if step == 2:
            with pytest.raises(tf.errors.AlreadyExistsError) as refusal:
                batches_seen(api, cached(), None)
            refusals.append(refusal)  # TensorFlow deletes the first shard's files when that iterator is freed.

    if writer == "fit":
        batches_seen(api, cached(), tmp_path / "run", save_every=1, handlers=[each(api, intrude)])
    else:
        for number in cached():
            intrude(int(number))
    assert refusals and list(cached().as_numpy_iterator()) == [0, 1, 2, 3]


@requirement("FIT-058", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("pipeline", ["sample", "shared", "layer"])
def test_random_validation_resumes(api, pipeline, tmp_path):
    """After a resume, a validation that is shuffled or augmented gives the metrics of the uninterrupted run."""

    def run(logdir, steps):
        tf.keras.utils.set_random_seed(0)
        sample = with_a_layer() if pipeline == "layer" else numbers(100).shuffle(100).take(3)
        options = {"validation": sample, "metrics_fn": lambda batch: {"mean": batch}, "validate_every": 2}
        history = api.fit(descent(api)[0], sample if pipeline == "shared" else ones(3), logdir, steps, **options)
        return history["val_mean"]

    whole = run(None, 8)
    assert len(set(whole)) == 4 and run(tmp_path, 4) + run(tmp_path, 8) == whole


def gan_counting(api, batches, **options):
    """A step, and how often each batch has fallen to the generator and to the discriminator."""
    counts = tf.Variable(tf.zeros([2, batches]), trainable=False)

    def counting(row):
        def loss_fn(gan):
            counts.scatter_nd_add([[row, tf.cast(gan.real_data[0, 0], tf.int32)]], [1.0])
            return tf.reduce_mean(gan.discriminator_gen_outputs)

        return loss_fn

    networks = [tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)]) for _ in range(2)]
    return api.create_gan_step(*networks, sgd(0.0), sgd(0.0), counting(0), counting(1), **options), counts


@requirement("FIT-059", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("options", "passes", "change"),
    [
        ({}, 2, None),
        ({"train_steps": (3, 1)}, 4, None),
        ({"train_steps": (1, 5)}, 12, None),
        ({"accumulate": 2}, 2, None),
        ({}, 12, "repeat"),
        ({}, 12, "filter"),
        ({}, 12, "repeat_12"),
    ],
    ids=["1to1", "3to1", "short_cycle", "accumulate", "endless", "unknown_length", "counted_repeat"],
)
def test_each_batch_falls_to_both_networks_of_a_gan(api, options, passes, change, tmp_path):
    """Within a few epochs of an unshuffled dataset, both networks of a GAN get every batch, across a resume too."""
    dataset = numbers(8).map(lambda number: (tf.fill([1, 1], number),) * 2)
    changed = {"repeat": dataset.repeat(), "repeat_12": dataset.repeat(12), "filter": dataset.filter(lambda *_: True)}
    dataset = changed.get(change, dataset)
    (step, counts), steps = gan_counting(api, 8, **options), 8 * passes // options.get("accumulate", 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The dataset")
        for limit in (steps - 3, steps):
            api.fit(step, dataset, tmp_path, limit)
    assert counts.numpy().min() > 0 and counts.numpy().sum(0).tolist() == [passes] * 8


@pytest.fixture
def no_global_seed():
    tf.random.set_seed(None)


SEEDED = {
    "op": lambda: numbers(6).map(lambda x: x + tf.random.uniform([], seed=1)),
    "inner_shuffle": lambda: numbers(1).flat_map(lambda _: numbers(1000).shuffle(1000, seed=1).take(6)),
    "fixed_shuffle": lambda: numbers(1).flat_map(lambda _: numbers(1000).shuffle(1000, 1, False).take(6)),
    "before_a_cache": lambda: SEEDED["op"]().cache().map(lambda x: x + 0 * tf.random.uniform([], seed=2)),
}


@requirement("FIT-074", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("pipeline", SEEDED)
@pytest.mark.usefixtures("no_global_seed")
def test_what_reseeding_leaves_alone(api, pipeline):
    """The first epoch is what a plain loop reads. Later ones differ, but for a cache and a shuffle that is fixed."""
    seen = batches_seen(api, SEEDED[pipeline](), None, epochs=3)
    assert seen[:6] == list(SEEDED[pipeline]().as_numpy_iterator())
    assert len({*zip(*[iter(seen)] * 6)}) == (1 if pipeline in ("fixed_shuffle", "before_a_cache") else 3)


@requirement("FIT-075", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("pipeline", ["unseeded", "unseeded_shuffle", "endless", "cached"])
@pytest.mark.usefixtures("no_global_seed")
def test_a_dataset_that_needs_no_reseeding_is_not_refused(api, pipeline):
    """Random ops that have no seed, that never start again or that fill a cache need no reseeding, and so train."""
    with tf.device(mirrored(2).extended.worker_devices[1]):
        far = tf.Variable(0.0)  # A dataset's graph cannot hold a variable of another device.
    seeded = numbers(2).map(lambda x: tf.random.uniform([], seed=1))
    dataset = {
        "unseeded": numbers(2).map(noisy),
        "unseeded_shuffle": numbers(1).flat_map(shuffled_part),
        "endless": seeded.repeat(),
        "cached": seeded.cache(),
    }[pipeline]
    assert len(batches_seen(api, dataset.map(lambda x: x + far), None, 5)) == 5


@requirement("FIT-076", SAFETY, sources.OURS, quick=None)
def test_a_reseeded_dataset_keeps_its_variables(api):
    """In every epoch, a dataset with random ops reads and writes its own variables, and no copies of them."""
    calls, shift, table = tf.Variable(0.0), tf.Variable(0.0), tf.constant([10.0, 20.0])

    def augment(number):
        calls.assign_add(1.0)
        return table[tf.cast(number, tf.int32)] + shift + 0 * tf.random.uniform([], seed=1)

    handler = api.Handler()
    handler.after_epoch = lambda _: shift.assign_add(1.0)
    assert batches_seen(api, numbers(2).map(augment), None, epochs=3, handlers=[handler]) == [10, 20, 11, 21, 12, 22]
    assert calls.numpy() == 6


@requirement("FIT-077", SAFETY, sources.OURS, quick=None)
def test_another_dataset_between_epochs_draws_no_warning(api, tmp_path):
    """A resume between two epochs may bring another dataset, which is read from its start without a warning."""
    batches_seen(api, numbers(2), tmp_path, epochs=1)
    with no_warning("dataset"):
        assert batches_seen(api, numbers(3), tmp_path, epochs=2) == [0, 1, 2]


@requirement("FIT-078", SAFETY, sources.OURS, quick=None)
def test_a_dataset_with_outside_state_resumes_by_reading(api, tmp_path):
    """A dataset that depends on state outside itself draws one warning, with the cause, and resumes at its place."""
    shift = tf.Variable(0.0)
    dataset = numbers(4).map(lambda x: x + shift)
    with pytest.warns(UserWarning, match=r"cannot be saved: [^{\[]*is stateful\. A resume") as caught:
        api.fit(descent(api)[0], dataset, tmp_path / "warned", save_every=1)
    assert sum("cannot be saved" in str(one.message) for one in caught) == 1
    assert batches_seen(api, dataset, tmp_path / "run", 2) + batches_seen(api, dataset, tmp_path / "run", 5) == [
        0,
        1,
        2,
        3,
        0,
    ]


@requirement("FIT-079", SAFETY, sources.OURS, quick=None)
@table(
    "batches accumulate", [("whole_cycles", 6, 1), ("accumulated", 12, 2), ("coprime", 5, 1), ("short_update", 7, 2)]
)
def test_a_gans_batches_move_within_their_cycle_alone(api, batches, accumulate):
    """A GAN's batches change places only within a cycle of turns, and only if some would never reach a network."""
    seen = []

    def loss_fn(gan):
        tf.numpy_function(lambda number: seen.append(int(number)) or [], [gan.real_data[0, 0]], [])
        return tf.reduce_mean(gan.discriminator_gen_outputs)

    networks = [tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)]) for _ in range(2)]
    step = api.create_gan_step(*networks, sgd(0.0), sgd(0.0), loss_fn, loss_fn, (1, 2), accumulate=accumulate)
    api.fit(step, numbers(batches).map(lambda number: (tf.fill([1, 1], number),) * 2), None, epochs=3)
    if batches % 3:
        assert seen == list(range(batches)) * 3
    else:
        updates = np.reshape(seen, [3, 2, 3, accumulate])  # By epoch, cycle and turn.
        assert np.array_equal(np.sort(updates, 2).ravel(), list(range(batches)) * 3)
        assert sorted(updates[:, :, 2].ravel()) == list(range(batches)), "The generator must get each batch once."
