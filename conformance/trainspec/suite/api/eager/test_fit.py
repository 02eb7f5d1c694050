"""What `fit` does beyond the behaviour tier."""

import contextlib
import json
import re
import shutil
import sys
import time
import warnings

import numpy as np
import pytest
import tensorflow as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import (
    X,
    Y,
    descent,
    each,
    flat,
    mirrored,
    network,
    ones,
    rows,
    saved_steps,
    sgd,
    step_for,
    stored,
)
from trainspec.suite.api.helpers import Terminal, summaries_in


@requirement("FIT-001", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_gives_the_weights_of_keras_fit(api, name):
    """`fit` ends on the weights of Keras' own `fit`."""
    ours, theirs = network(), network()
    optimizers = [getattr(tf.keras.optimizers, name)(0.01) for _ in range(2)]
    api.fit(step_for(api, ours, optimizers[0]), rows().batch(4), None, epochs=5)
    theirs.compile(optimizers[1], "mse")
    theirs.fit(rows().batch(4), epochs=5, shuffle=False, verbose=0)
    np.testing.assert_allclose(flat(ours), flat(theirs), rtol=0, atol=1e-5)
    assert np.abs(flat(ours) - flat(network())).max() > 0.01


@requirement("FIT-002", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("is_known", [True, False])
def test_several_steps_in_a_call_change_nothing(api, is_known):
    """Taking several steps in one call changes no weight and no history, on a dataset of known or unknown length."""
    ends, seen = [], []
    for handlers in ([], [each(api, seen.append)]):
        model, batches = network(stateful=True), rows().shuffle(9).batch(2)
        batches = batches if is_known else batches.filter(lambda *_: True)
        options = {"validation": rows().batch(8), "validate_every": 7, "log_every": 10, "handlers": handlers}
        history = api.fit(step_for(api, model, accumulate=5), batches, None, 23, **options)
        ends.append((flat(model).tolist(), history["val_loss"], pytest.approx(history["loss"])))
        assert (history["step"], history["epoch"], history["val_step"]) == ([10, 20, 23], [4, 7, 8], [7, 14, 21])
    assert ends[0][:2] == ends[1][:2] and ends[0][2] == history["loss"] and seen == list(range(1, 24))


def generated():
    specs = tuple(tf.TensorSpec(column.shape[1:]) for column in (X, Y))
    return tf.data.Dataset.from_generator(lambda: zip(X, Y), output_signature=specs)


PIPELINES = {
    "shuffled": lambda: rows().shuffle(23).batch(8),
    "repeated": lambda: rows().shuffle(23).batch(8).repeat().prefetch(2),
    "cached": lambda: rows().map(lambda x, y: (2 * x, y), num_parallel_calls=2).cache().shuffle(9).batch(8),
    "cached_shuffle": lambda: rows().shuffle(23).cache().shuffle(5).batch(8),
    "interleaved": lambda: (
        tf.data.Dataset.range(3).shuffle(3).interleave(lambda n: rows().shard(3, n), 2).shuffle(9).batch(8)
    ),
    "generated": lambda: generated().shuffle(23).batch(8),
}


@requirement("FIT-003", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_resumes_exactly_around_an_epochs_end(api, pipeline, tmp_path):
    """A run resumes to the bit before, at and after an epoch's end, through shuffles, caches and generators."""

    def run(logdir, steps):
        # Tracing a step with state of every kind takes seconds, and that state does not depend on the pipeline.
        stateful = {"gradient_noise_scale": 0.1, "transform_grads_fn": api.adaptive_clipping_fn()}
        is_full = pipeline == "shuffled"
        step = step_for(api, network(stateful=True), **stateful) if is_full else step_for(api, network(), sgd(0.01))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            api.fit(step, PIPELINES[pipeline](), logdir, steps)
        said = [str(one.message) for one in caught if one.category is UserWarning]
        assert ["cannot be saved" in one for one in said] == ([True] if pipeline == "generated" else [])

    run(tmp_path / "uninterrupted", 11)
    for steps in (4, 5, 6, 8, 11):
        run(tmp_path / "resumed", steps)
    assert stored(tmp_path / "resumed") == stored(tmp_path / "uninterrupted")


@requirement("FIT-004", SAFETY, sources.OURS, quick=None)
def test_a_gan_resumes_with_its_turn_and_its_noise(api, tmp_path):
    """A GAN resumes to the bit, with its turn and its noise."""

    def run(logdir, steps):
        networks, optimizers = [network(inputs=2), network(inputs=1)], [tf.keras.optimizers.Adam() for _ in range(2)]
        step = api.create_gan_step(*networks, *optimizers, train_steps=(1, 2), gradient_penalty_weight=1, noise_dims=2)
        return api.fit(step, rows().map(lambda x, y: y).batch(8), logdir, steps)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The step draws")
        history = run(tmp_path / "uninterrupted", 7)
    run(tmp_path / "resumed", 4)
    run(tmp_path / "resumed", 7)
    assert stored(tmp_path / "resumed") == stored(tmp_path / "uninterrupted")
    assert np.isfinite(history["generator_loss"] + history["discriminator_loss"]).all()


@requirement("FIT-005", SAFETY, sources.OURS, quick=None)
def test_draws_that_cannot_be_saved_are_named_at_the_start(api, tmp_path):
    """Random ops whose state no checkpoint can hold, in the step or in the dataset, draw a warning at the start."""
    model = network()
    step = api.create_train_step(
        lambda b: tf.reduce_mean(tf.nn.dropout(model(b[0]), 0.5)), tf.keras.optimizers.SGD(), model
    )
    noisy = rows().map(lambda x, y: (x + tf.random.normal([4]), y)).batch(4)
    with pytest.warns(UserWarning, match=r"step draws .*RandomUniform"), pytest.warns(
        UserWarning, match="cannot be saved.*Normal"
    ):
        api.fit(step, noisy, tmp_path, steps=0)


@requirement("FIT-006", SAFETY, sources.OURS, quick=None)
def test_validation_gives_metrics_and_changes_no_variable(api, tmp_path):
    """Validation gives the loss in inference mode and each metric over all examples, and changes no variable."""
    weight, calls = tf.Variable(0.0), tf.Variable(0, trainable=False)

    def loss_fn(batch, training):
        calls.assign_add(1)
        return tf.reduce_mean(tf.square(batch[1] - weight)) + (0.0 if training else 100.0)

    step = api.create_train_step(loss_fn, tf.keras.optimizers.SGD(), [weight])
    metrics = {"validation": rows().batch(5), "metrics_fn": lambda batch: {"positive": batch[1] > 0}}
    history = api.fit(step, rows().batch(12), tmp_path, **metrics)
    assert history["val_positive"] == pytest.approx([np.mean(Y > 0)]) and calls.numpy() == 2
    assert history["val_loss"] == pytest.approx([100 + np.mean(np.square(Y - weight.numpy()))])
    written = {
        (path.parent.name, value.tag, event.step)
        for path in tmp_path.rglob("*tfevents*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    }
    assert {(tmp_path.name, "loss", 2), (tmp_path.name, "learning_rate", 2), ("validation", "positive", 2)} <= written


@requirement("FIT-007", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("gives_the_metric", [True, False])
def test_a_keras_metric_covers_each_whole_round(api, gives_the_metric):
    """A Keras metric covers one whole round of validation, and its running result is refused."""
    auc, model = tf.keras.metrics.AUC(), network()
    auc([True, False], [0.0, 1.0])  # What it has seen before must not count.

    def metrics_fn(batch):
        running = auc(batch[1] > 0, tf.sigmoid(model(batch[0])))
        return {"auc": auc if gives_the_metric else running}

    with contextlib.nullcontext() if gives_the_metric else pytest.raises(ValueError, match="the metric itself"):
        history = api.fit(step_for(api, model), rows().batch(4), None, None, 2, rows().batch(4), metrics_fn=metrics_fn)
        assert history["val_auc"][-1] == pytest.approx(tf.keras.metrics.AUC()(Y > 0, tf.sigmoid(model(X))).numpy())
        model.compile(loss="mse")
        assert history["val_loss"][-1] == pytest.approx(model.evaluate(X, Y, verbose=0))


@requirement("FIT-008", SAFETY, sources.OURS, quick=None)
def test_a_layer_that_is_frozen_too_late_is_refused(api):
    """`fit` refuses a step whose layers have since been frozen."""
    model = network()
    step = step_for(api, model)
    model.layers[0].trainable = False
    with pytest.raises(ValueError, match="frozen or thawed"):
        api.fit(step, rows().batch(4), None)


@requirement("FIT-009", SAFETY, sources.OURS, quick=None)
def test_a_second_try_in_one_process_does_not_keep_a_later_cut(api, tmp_path):
    """A second try with the same step starts from the checkpoint's learning rate, not from a later cut."""

    def rates(step, *more):
        handlers = [api.ReduceRateOnPlateau(patience=1), *more]
        return api.fit(step, rows().batch(12), tmp_path, 8, None, lambda: {"loss": 1}, handlers, log_every=2)

    step = step_for(api, network(), tf.keras.optimizers.SGD(0.125))
    with pytest.raises(ZeroDivisionError):
        rates(step, each(api, lambda at: 1 / (at - 7)))
    assert rates(step)["learning_rate"] == [0.125, 0.125, 0.0625, 0.03125]


@requirement("FIT-010", SAFETY, sources.OURS, quick=None)
def test_variables_without_their_layers_bring_their_regularizers_and_a_warning(api):
    """Keras variables without their layers bring their regularizers, and validation warns of its mode."""
    model = network()
    step = api.create_train_step(lambda b: 0 * tf.reduce_sum(model(b[0])), tf.keras.optimizers.SGD(), model.weights)
    with pytest.warns(UserWarning, match="without their layers"):
        history = api.fit(step, rows().batch(24), None, validation=rows().batch(24))
    assert history["val_loss"] == [pytest.approx(float(sum(model.losses)))] and history["val_loss"][0] > 0


@requirement("FIT-011", SAFETY, sources.OURS)
def test_decay_by_epoch_needs_epochs(api):
    """Decay by epoch is refused on an endless dataset."""
    step = step_for(api, network(), learning_rate_decay_fn=lambda rate, _: rate, decay_by="epoch")
    with pytest.raises(ValueError, match="has no epochs"):
        api.fit(step, rows().batch(4).repeat(), None, 5)


@requirement("FIT-012", SAFETY, sources.OURS, quick=None)
def test_a_synchronized_layer_on_uneven_shares_equals_one_device(api):
    """A synchronized layer and an added loss, on replicas with uneven shares, give the run of one device."""
    ends, layers = [], tf.keras.layers

    class Penalty(layers.Layer):
        def call(self, inputs):
            self.add_loss(tf.reduce_mean(inputs**2))
            return inputs

    for strategy in (tf.distribute.get_strategy(), mirrored(2)):
        with strategy.scope():
            tf.keras.utils.set_random_seed(0)
            parts = [layers.Dense(3, "tanh"), Penalty(), layers.BatchNormalization(synchronized=True), layers.Dense(1)]
            model = tf.keras.Sequential([tf.keras.Input((4,)), *parts])
            step = step_for(api, model, tf.keras.optimizers.SGD(0.1))
        ends.append([*api.fit(step, rows().batch(5), None, 2)["loss"], *flat(model)])
    np.testing.assert_allclose(*ends, rtol=0, atol=1e-5)


@requirement("FIT-089", SAFETY, sources.OURS, quick=None)
def test_an_embedding_trains_on_replicas_with_batches_of_unequal_sizes(api):
    """On replicas, an embedding's sparse gradient may change its size from step to step, and gives one device's run."""
    ends, ids = [], np.random.RandomState(0).randint(9, size=(22, 3))
    for strategy in (tf.distribute.get_strategy(), mirrored(2)):
        with strategy.scope():
            tf.keras.utils.set_random_seed(0)
            model = tf.keras.Sequential([tf.keras.Input((3,), dtype="int32"), tf.keras.layers.Embedding(9, 2)])
            loss_fn = lambda batch: tf.reduce_mean((model(batch) - 1) ** 2)  # noqa: B023, E731
            step = api.create_train_step(loss_fn, tf.keras.optimizers.Adagrad(0.1), model, accumulate=2)
        api.fit(step, tf.data.Dataset.from_tensor_slices(ids).batch(6), None, epochs=2)
        ends.append(flat(model))
    np.testing.assert_allclose(*ends, rtol=0, atol=1e-6)


@requirement("FIT-013", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("is_in_scope", [False, True])
def test_a_keras_metric_counts_each_row_once_under_a_strategy(api, is_in_scope):
    """Under a strategy, a Keras metric counts each example once, wherever it was made."""
    with mirrored(2).scope():
        step, inside = step_for(api, network()), tf.keras.metrics.Mean()
    mean = inside if is_in_scope else tf.keras.metrics.Mean()

    def metrics_fn(batch):
        mean.update_state(batch[1])
        return {"label": mean}

    batches = rows().batch(len(Y) - 1)
    history = api.fit(step, batches, None, None, 2, batches, metrics_fn=metrics_fn)
    assert history["val_label"] == pytest.approx([Y.mean()] * 2, abs=1e-6)


@requirement("FIT-014", SAFETY, sources.OURS, quick=None)
def test_a_plateau_follows_the_highest_accuracy(api):
    """Given no mode, a plateau follows the highest accuracy, and refuses a metric whose name does not tell."""
    scores = iter([1, 2, 3, 3, 3])
    options = {"validation": lambda: {"accuracy": next(scores)}, "log_every": 1}
    plateau = api.ReduceRateOnPlateau("accuracy", patience=1)
    assert api.fit(descent(api)[0], ones(1), None, 5, handlers=[plateau], **options)["learning_rate"] == [1] * 4 + [0.5]
    with pytest.raises(ValueError, match='mode="max"'):
        api.ReduceRateOnPlateau("other")


@requirement("FIT-015", SAFETY, sources.OURS, quick=None)
def test_conditionals_in_the_loss_do_not_hang(api):
    """A loss with nested conditionals trains, and does not hang."""
    weight = tf.Variable(0.0)

    def nested(depth):
        return tf.cond(weight < 100, lambda: nested(depth - 1), lambda: -weight) if depth else weight + 0

    api.fit(api.create_train_step(lambda _: nested(6), tf.keras.optimizers.SGD(1.0), [weight]), rows().batch(8), None)
    assert weight.numpy() == -3


@requirement("FIT-016", SAFETY, sources.OURS, quick=None)
def test_a_damaged_checkpoint_is_set_aside_and_old_ones_are_pruned(api, tmp_path):
    """`fit` keeps `keep_checkpoints`, and resumes from the one before a damaged one, which it sets aside."""

    def run(steps):
        api.fit(step_for(api, network()), rows().batch(4), tmp_path, steps, save_every=2, keep_checkpoints=3)

    run(8)
    whole = stored(tmp_path)
    (tmp_path / "model.ckpt-8.data-00000-of-00001").write_bytes(b"torn")
    with pytest.warns(UserWarning, match="Resuming from .*model.ckpt-6"):
        run(8)
    assert stored(tmp_path) == whole and (tmp_path / "damaged").is_dir()
    assert sorted(path.stem[-1] for path in tmp_path.glob("*.index")) == ["4", "6", "8"]


@requirement("FIT-017", SAFETY, sources.OURS, quick=None)
def test_a_logdir_has_one_writer_and_is_made_again(api, tmp_path):
    """A second `fit` is kept out of a logdir, and a logdir that is removed is made again."""
    logdir = tmp_path / "lr[0.1]"

    def interfere(number):
        if number == 1:
            with pytest.raises(BlockingIOError):
                api.fit(step_for(api, network()), rows().batch(4), logdir)
            shutil.rmtree(logdir)

    api.fit(step_for(api, network()), rows().batch(4), logdir, 3, handlers=[each(api, interfere)], log_every=1)
    assert api.fit(step_for(api, network()), rows().batch(4), logdir, 4, log_every=1)["step"] == [4]


@requirement("FIT-018", SAFETY, sources.OURS, quick=None)
def test_spoilt_weights_are_not_saved(api, tmp_path):
    """Weights that are not finite are not saved, and a warning names them."""
    model = network()
    spoil = each(api, lambda _: model.weights[-1].assign([np.nan]))
    with pytest.warns(UserWarning, match="Step 1 is not saved: inf or nan in net/out/bias"):
        api.fit(step_for(api, model), rows().batch(4), tmp_path, 1, handlers=[spoil])
    assert stored(tmp_path)["global_step"] == 0


@requirement("FIT-019", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (
            lambda api: step_for(api, network(inputs=3)),
            r"hidden/kernel is float32\[3, 5\] here, and model/0 is float32\[4, 5\]",
        ),
        (lambda api: step_for(api, network(), tf.keras.optimizers.SGD()), "no place for optimizer/2"),
        (lambda api: step_for(api, network(), accumulate=2), "window/0 is missing"),
    ],
    ids=["shape", "optimizer", "window"],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(api, changed, cause, tmp_path):
    """A checkpoint that does not fit the step is refused by its first misfit, and no file changes."""
    api.fit(step_for(api, network()), rows().batch(4), tmp_path, 2)
    step, before = changed(api), {path: path.read_bytes() for path in tmp_path.iterdir()}
    batches = rows().map(lambda x, y: (x[: 3 if "kernel" in cause else 4], y)).batch(4)
    with pytest.raises(ValueError, match=cause):
        api.fit(step, batches, tmp_path, 4)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@requirement("FIT-020", SAFETY, sources.OURS, quick=None)
def test_another_dataset_starts_its_epoch_again(api, tmp_path):
    """A resume on a dataset of another length warns, and starts the epoch again."""
    api.fit(step_for(api, network()), rows().batch(4), tmp_path, steps=2)
    with pytest.warns(UserWarning, match="not the checkpoint's"):
        assert api.fit(step_for(api, network()), rows().batch(8), tmp_path, epochs=1)["step"] == [5]


@requirement("FIT-021", SAFETY, sources.OURS, quick=None)
def test_a_generator_that_runs_once_is_named_after_its_work_is_saved(api, tmp_path):
    """A generator draws one warning. If it is empty the second time it is named, after the first epoch is saved."""
    once = zip(X, Y)
    batches = tf.data.Dataset.from_generator(lambda: once, output_signature=rows().element_spec).batch(8)
    refusal = pytest.raises(ValueError, match="must start again")
    with pytest.warns(UserWarning, match="cannot be saved") as caught, refusal:
        api.fit(step_for(api, network()), batches, tmp_path, epochs=2, save_every=1)
    assert stored(tmp_path)["global_step"] == 3
    assert sum("cannot be saved" in str(one.message) for one in caught) == 1, "It warns at each save."


BAD_FITS = {
    "dataset is empty": lambda api: {"dataset": rows().batch(32, drop_remainder=True)},
    "dataset is empty.$": lambda api: {"dataset": rows().batch(4).filter(lambda *_: False), "logdir": None},
    "must be a tf.data.Dataset": lambda api: {"dataset": (X, Y)},
    "has no epochs": lambda api: {"dataset": rows().batch(4).repeat(), "epochs": 2},
    "nothing would end": lambda api: {"dataset": rows().batch(4).repeat()},
    "validation is endless": lambda api: {"validation": rows().batch(4).repeat()},
    "steps must be": lambda api: {"steps": 2.5},
    "save_every must be": lambda api: {"save_every": "2 fortnights"},
    "needs scores": lambda api: {"handlers": [api.EarlyStopping()]},
    "no score called 'mse'": lambda api: {"validation": rows().batch(4), "handlers": [api.BestCheckpoint("mse")]},
    "needs a BestCheckpoint": lambda api: {"restore_best": True},
    "must return a dict": lambda api: {"validation": rows().batch(4), "metrics_fn": lambda batch: batch[1]},
    "must be a scalar": lambda api: {
        "step": api.create_train_step(lambda b: b[1], tf.keras.optimizers.SGD(), network())
    },
    "step must come from": lambda api: {"step": len},
    "epochs must be": lambda api: {"epochs": -1},
    "keep_checkpoints must be": lambda api: {"keep_checkpoints": -1},
    "log_every must be": lambda api: {"log_every": 0},
    "validate_every must be": lambda api: {"validate_every": "0 epochs"},
    "is endless, so": lambda api: {"dataset": rows().batch(4).repeat(), "steps": 2, "save_every": "1 epoch"},
    "needs a dataset as": lambda api: {"validation": dict, "metrics_fn": dict},
    "metrics_fn must be": lambda api: {"validation": rows().batch(4), "metrics_fn": {}},
    "other scores than": lambda api: {"validation": rows().batch(4), "metrics_fn": lambda batch: {"loss": 0}},
    "validation is empty": lambda api: {"validation": rows().take(0)},
    "factor must lie": lambda api: {"handlers": [api.ReduceRateOnPlateau(factor=1)]},
    "between 0 and 1": lambda api: {"handlers": [api.ReduceRateOnPlateau(factor=0)]},
    "patience must be": lambda api: {"handlers": [api.ReduceRateOnPlateau(patience=0)]},
    "min_delta must be": lambda api: {"handlers": [api.ReduceRateOnPlateau(min_delta=-0.5)]},
}


@requirement("FIT-022", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("cause", BAD_FITS, ids=lambda cause: re.sub(r"\W+", "_", cause))
def test_bad_input_is_refused_before_anything_is_written(api, cause, tmp_path):
    """`fit` refuses bad input with an error that names the cause, before anything is written."""
    arguments = {"step": step_for(api, network()), "dataset": rows().batch(4), "logdir": tmp_path}
    with pytest.raises((TypeError, ValueError), match=cause):
        api.fit(**{**arguments, **BAD_FITS[cause](api)})
    assert not list(tmp_path.iterdir())


@requirement("FIT-023", SAFETY, sources.OURS, quick=None)
def test_a_graph_checkpoint_warm_starts_a_keras_model(api, tmp_path):
    """`warm_start` loads a graph's checkpoint by a mapping of names: all that is asked for, or nothing."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        loss = tf.reduce_sum(v1.get_variable("fc/weights", initializer=np.ones((4, 5), np.float32)))
        loss += tf.reduce_sum(v1.get_variable("fc/biases", initializer=np.zeros(5, np.float32)))
        train_op = api.create_train_op(loss, v1.train.GradientDescentOptimizer(0.25))
        api.train(train_op, tmp_path, hooks=[v1.train.StopAtStepHook(last_step=1)])
    model = network()
    with pytest.raises(ValueError, match="not written by fit"):
        api.fit(step_for(api, model), rows().batch(4), tmp_path)
    with pytest.raises(ValueError, match=r"out/bias is float32\[1\] here"):
        api.warm_start(model, tmp_path, {"fc/weights": "hidden/kernel", "fc/biases": "out/bias"})
    with pytest.raises(ValueError, match="'kernel' must name one"):
        api.warm_start(model, tmp_path, {"fc/weights": "kernel"})
    assert np.array_equal(flat(model), flat(network()))
    api.warm_start(model, tmp_path / "model.ckpt-1", {"fc/weights": "hidden/kernel", "fc/biases": model.weights[1]})
    assert flat(model.layers[0]).tolist() == [0.75] * 20 + [-0.25] * 5


@requirement("FIT-024", SAFETY, sources.OURS, quick=None)
def test_defaults_on_an_endless_dataset(api, tmp_path):
    """By default `fit` logs every 100 steps, validates as often on an endless dataset, and saves first and last."""
    history = api.fit(descent(api)[0], ones(1).repeat(), tmp_path, 201, validation=ones(1))
    assert history == {
        "step": [100, 200, 201],
        "epoch": [1, 1, 1],
        "loss": [-49.5, -149.5, -200],
        "learning_rate": [1, 1, 1],
        "val_step": [100, 200],
        "val_loss": [98**2, 198**2],
    }
    assert saved_steps(tmp_path) == [0, 201]


@requirement("FIT-025", SAFETY, sources.OURS, quick=None)
def test_summaries_follow_the_history(api, tmp_path):
    """TensorBoard gets each entry of the history with the speed since the last, and a mark where a resume starts."""
    step, _ = descent(api)
    api.fit(step, ones(3), tmp_path, 2)
    started = time.perf_counter()
    api.fit(step, ones(3), tmp_path, 6, log_every=2, handlers=[each(api, lambda _: time.sleep(0.02))])
    seconds, written = time.perf_counter() - started, summaries_in(tmp_path)
    assert [written[tag][at] for tag in ("loss", "epoch") for at in (4, 6)] == [-2.5, -4.5, 2, 2]
    # Each entry's two steps hold at least one of the sleeps.
    assert all(2 / seconds < written["global_step/sec"][at] <= 2 / 0.02 for at in (4, 6))
    events = [event for path in tmp_path.glob("*tfevents*") for event in tf.compat.v1.train.summary_iterator(str(path))]
    assert 3 in [event.step for event in events if event.session_log.status == event.session_log.START]


@requirement("FIT-026", SAFETY, sources.OURS, quick=None)
def test_a_run_without_a_score_warns(api, tmp_path):
    """A run that ends before its first validation warns, as does a `restore_best` that finds no finite metric."""
    step, weight = descent(api)
    options = {"validation": lambda: {"loss": np.nan}, "validate_every": 3, "handlers": [api.BestCheckpoint()]}
    with pytest.warns(UserWarning, match="before its first validation"):
        api.fit(step, ones(2), tmp_path, **options)
    with pytest.warns(UserWarning, match="keeps its last weights") as caught:
        api.fit(step, ones(2), tmp_path, 3, restore_best=True, **options)
    assert weight.numpy() == -3 and not [one for one in caught if "first validation" in str(one.message)]


@requirement("FIT-027", SAFETY, sources.OURS, quick=None)
def test_a_fault_in_the_midst_of_a_run_is_named(api):
    """Metrics that are no dict, input that ends early, and a plateau on a schedule each raise a clear error."""
    step, _ = descent(api)
    with pytest.raises(TypeError, match="must return a dict"):
        api.fit(step, ones(1), None, validation=lambda: 1.0)
    with pytest.raises(ValueError, match="validation is empty"):
        api.fit(step, ones(1), None, validation=ones(1).filter(lambda _: False))
    other, weight = iter(ones(1)), tf.Variable(0.0)
    reads_more = api.create_train_step(lambda _: tf.reduce_sum(next(other) * weight), sgd(), [weight])
    with pytest.raises(RuntimeError, match="has run out"):
        api.fit(reads_more, ones(2), None)
    scheduled, _ = descent(api, sgd(tf.keras.optimizers.schedules.CosineDecay(1.0, 5)))
    with pytest.raises(ValueError, match="not a schedule"):
        api.fit(scheduled, ones(1), None, validation=ones(1), handlers=[api.ReduceRateOnPlateau()])


@requirement("FIT-028", SAFETY, sources.OURS, quick=None)
def test_a_resume_through_other_stages_keeps_its_place(api, tmp_path):
    """A resume whose dataset has gained a stage warns, and reads up to its place with the same shuffle."""

    def run(logdir, steps, change=lambda dataset: dataset):
        step, weight = descent(api)
        powers = tf.data.Dataset.from_tensor_slices(np.float32([[1], [2], [4], [8], [16]]))
        api.fit(step, change(powers.shuffle(5, seed=1)), tmp_path / logdir, steps)
        return weight.numpy()

    run("resumed", 7)
    with pytest.warns(UserWarning, match="read up to its place"):
        assert run("resumed", 9, lambda dataset: dataset.take(5)) == run("uninterrupted", 9)


@requirement("FIT-029", SAFETY, sources.OURS, quick=None)
def test_warm_start_from_fit(api, tmp_path):
    """`warm_start` loads a whole model from a checkpoint of `fit`, and refuses a missing, newer or larger one."""
    step, weight = descent(api)
    with pytest.raises(FileNotFoundError, match="no TensorFlow checkpoint"):
        api.warm_start([weight], tmp_path)
    api.fit(step, ones(2), tmp_path)
    for source, expected in [(tmp_path / "model.ckpt-0", 0), (tmp_path, -2)]:
        api.warm_start([weight], source)
        assert weight.numpy() == expected
    with pytest.raises(ValueError, match=r"'Variable'\.7\" is missing there; and 2 more\."):
        api.warm_start([weight, *(tf.Variable(0.0) for _ in range(10))], tmp_path)
    assert json.loads(stored(tmp_path)["trainlib"])["version"] == 2
    newer = {"tensor_names": ["trainlib"], "shape_and_slices": [""], "tensors": [tf.constant('{"version": 3}')]}
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "newer"), **newer)
    with pytest.raises(ValueError, match="format version 3"):
        api.warm_start([weight], tmp_path / "newer")


@requirement("FIT-030", SAFETY, sources.OURS, quick=None)
def test_the_bar_knows_the_last_step(api, monkeypatch):
    """On a terminal, `fit` shows one bar with the loss, whose end is the first limit to be reached."""
    step, _ = descent(api, accumulate=2)
    for batches, epochs, steps, last in [(5, 2, None, 6), (5, 2, 4, 4), (5, 1, 4, 3), (1, 2, None, 2)]:
        monkeypatch.setattr(sys, "stderr", Terminal())
        api.fit(step, ones(batches), None, steps, epochs, handlers=[api.ProgressHandler()] if last == 3 else [])
        shown = sys.stderr.getvalue()
        assert shown.count(f" 0/{last} ") == 1 and re.search(rf" {last}/{last} .*loss=-", shown)


@requirement("FIT-034", SAFETY, sources.OURS, quick=None)
def test_a_finished_run_has_the_same_lists(api, tmp_path):
    """A run that had already finished takes no step, and its history has the same lists, all empty."""
    step, options = descent(api)[0], {"validation": ones(1), "metrics_fn": lambda batch: {"seven": 7 * batch}}
    first, again = (api.fit(step, ones(2), tmp_path, **options) for _ in range(2))
    assert first["val_seven"] == [7] and again == {name: [] for name in first}


@requirement("FIT-035", SAFETY, sources.OURS, quick=None)
def test_a_scalar_in_a_batch_reaches_every_replica(api):
    """Under a strategy, each replica gets the whole of a batch's scalar, and its share of the rest."""
    with mirrored(2).scope():
        weight = tf.Variable(0.0)
        step = api.create_train_step(lambda batch: weight * batch[1] * tf.reduce_mean(batch[0]), sgd(1.0), [weight])
    api.fit(step, ones(4).batch(4).map(lambda column: (column, 3.0)), None)
    assert weight.numpy() == -3


@requirement("FIT-036", SAFETY, sources.OURS, quick=None)
def test_a_sound_fit_is_silent(api, tmp_path, monkeypatch):
    """A sound `fit` starts, resumes and finds itself finished without a warning, and writes only in its logdir."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for epochs in (1, 2, 2):
            handlers = [api.BestCheckpoint(), api.EarlyStopping()]
            api.fit(descent(api)[0], ones(2), tmp_path / "run", None, epochs, ones(1), handlers, save_every=1)
    assert [str(each.message) for each in caught if each.category is UserWarning] == []
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
