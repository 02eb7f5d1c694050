"""The defaults and the spellings of `fit`'s options, and what it shows to handlers."""

import signal
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

from trainspec.harness.processes import in_new_process
from trainspec.harness.tf_data import untuned
from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.applications import Watcher
from trainspec.suite.api.eager.models import descent, each, network, ones, rows, saved_steps, sgd
from trainspec.suite.api.helpers import Terminal, caught_warnings, no_warning, warning_from
from trainspec.suite.api.interruptions import send
from trainspec.suite.api.tables import table


@requirement("FIT-037", SAFETY, sources.OURS, quick=None)
def test_an_interval_may_be_spelt_freely(api):
    """An interval is a number of steps, or text in any case, with or without spaces and the plural."""
    step, _ = descent(api, accumulate=2)
    # An epoch is 5 batches, and so 3 steps. The 8th batch comes after step 4.
    due = {"4": [4], " 2 Steps ": [2, 4, 6], "2epoch": [6], "4 BATCHES": [2, 4]}
    for text, steps in due.items():
        assert api.fit(step, ones(5), None, 6, validation=dict, validate_every=text)["val_step"] == steps, text


@requirement("FIT-038", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(("options", "first"), [({}, 3), ({"keep_checkpoints": 0}, 0)], ids=["default", "0"])
def test_checkpoints_that_are_kept(api, options, first, tmp_path):
    """`fit` keeps five checkpoints by default, and all of them with `keep_checkpoints=0`."""
    api.fit(descent(api)[0], ones(7), tmp_path, save_every=1, **options)
    assert saved_steps(tmp_path) == list(range(first, 8))


@requirement("FIT-039", SAFETY, sources.OURS, quick=None)
def test_the_bar_can_be_turned_off(api, monkeypatch):
    """With `progress=False`, `fit` shows no bar on a terminal."""
    monkeypatch.setattr(sys, "stderr", Terminal())
    api.fit(descent(api)[0], ones(3), None, progress=False)
    assert "3/3" not in sys.stderr.getvalue()


@requirement("FIT-040", SAFETY, sources.OURS, quick=None)
def test_plateau_defaults(api):
    """By default a plateau halves the learning rate after three validations with no gain. A new run starts afresh."""
    plateau = api.ReduceRateOnPlateau()
    for _ in range(2):
        scores = iter([2, 1, 1 - 1e-6, 1, 1, 1, 1, 1, 1, 1])
        options = {"validation": lambda scores=scores: {"loss": next(scores)}, "handlers": [plateau], "log_every": 1}
        history = api.fit(descent(api)[0], ones(1), None, 10, **options)
        assert history["learning_rate"] == [1] * 6 + [0.5] * 3 + [0.25]


@requirement("FIT-041", SAFETY, sources.OURS, quick=None)
def test_what_handlers_are_shown(api):
    """Handlers get each update's loss, the run, and each epoch's end before its validation. They can stop there."""
    step, seen = descent(api, accumulate=2)[0], []

    class Listener(api.Handler):
        def after_iteration(self, message):
            if message.is_training:
                seen.append((message.current_iter, message.output_for(api.CONSOLE)))

        def after_epoch(self, message):
            seen.append("epoch")
            message.should_stop = message.current_iter == 4

        def after_validation(self, message, scores):
            seen.append(dict(scores))

        def end(self, run):
            seen.append((run.iteration, run.epoch, run.step is step, run.history["val_step"]))

    api.fit(step, ones(3), None, epochs=5, validation=ones(1), handlers=[Listener()])
    first = [(1, {"loss": 0}), (2, {"loss": -1}), "epoch", {"loss": 0}]
    assert seen == [*first, (3, {"loss": -2}), (4, {"loss": -3}), "epoch", {"loss": 4}, (4, 2, True, [2, 4])]


def interrupted_fit(target, logdir):
    api, calls = target.api, []
    signal.signal(signal.SIGTERM, lambda *_: calls.append(saved_steps(logdir)))
    step, weight = descent(api, sgd(1.0, use_ema=True))
    handlers = [api.BestCheckpoint(), each(api, lambda at: at == 4 and send("SIGTERM"))]
    api.fit(step, ones(1), logdir, 9, None, ones(1), handlers, restore_best=True)
    return calls, float(weight.numpy())


@requirement("FIT-042", SAFETY, sources.OURS, quick=None)
def test_an_interrupted_run_keeps_its_last_weights(target, tmp_path):
    """If a signal's handler returns, `fit` has saved, and leaves the last weights: neither averages nor the best."""
    assert in_new_process(interrupted_fit, target, tmp_path) == ([[0, 4]], -4)


@requirement("FIT-043", SAFETY, sources.OURS, quick=None)
def test_a_generator_outside_the_model_is_saved(api, tmp_path):
    """A `tf.random.Generator` that the step samples from resumes with it, though it is no part of the model."""

    def run(logdir, steps):
        weight, draws = tf.Variable(0.0), tf.random.Generator.from_seed(1)
        step = api.create_train_step(lambda _: weight * draws.normal([]), sgd(), [weight])
        api.fit(step, ones(2), tmp_path / logdir, steps)
        return weight.numpy()

    run("resumed", 3)
    assert run("resumed", 5) == run("uninterrupted", 5)


@requirement("FIT-044", SAFETY, sources.OURS, quick=None)
def test_averages_of_no_update_are_not_used(api):
    """A run that makes no update leaves the weights alone, and one that makes one puts in their averages."""
    step, weight = descent(api, sgd(1.0, use_ema=True))
    weight.assign(5)
    api.fit(step, ones(1), None, 0)
    assert weight.numpy() == 5
    api.fit(step, ones(1), None, 1, handlers=[each(api, lambda _: weight.assign(np.float32(9)))])
    assert weight.numpy() == 4


@requirement("FIT-064", SAFETY, sources.OURS, quick=None)
def test_warnings_blame_the_call(api, tmp_path):
    """A warning about the arguments of `fit` or of a step blames the caller's line, so each such call draws one."""
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1, dtype="mixed_float16")])
    with warning_from(__file__, "float16"):
        api.create_train_step(model, sgd(), model)
    bare = api.create_train_step(lambda batch: tf.reduce_sum(model(batch[0])), sgd(), model.weights)
    with warning_from(__file__, "without their layers"):
        api.fit(bare, rows().batch(23), None, validation=rows().batch(23))
    options = {"validation": dict, "validate_every": 9, "handlers": [api.BestCheckpoint()], "restore_best": True}
    with warning_from(__file__, "first validation|last weights"):
        api.fit(descent(api)[0], ones(1), tmp_path, **options)


def drawing(api, in_training):
    weight = tf.Variable(0.0)

    def loss_fn(batch, training):
        return weight + (tf.random.uniform([]) if training == in_training else 0)

    return api.create_train_step(loss_fn, sgd(), [weight])


@requirement("FIT-065", SAFETY, sources.OURS, quick=None)
def test_only_what_would_spoil_a_resume_is_named(api, tmp_path):
    """The warning of the global random state tells validation from the step. A run with no logdir draws none."""
    with caught_warnings() as said:
        api.fit(drawing(api, in_training=False), ones(1), tmp_path, validation=ones(1))
    assert [text.partition(" draws")[0] for text in said if " draws" in text] == ["Validation"]
    noisy = ones(1).map(lambda batch: batch + tf.random.uniform([]))
    with no_warning("draws|cannot be saved"):
        api.fit(drawing(api, in_training=True), noisy, None)


@requirement("FIT-066", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("remedy", ["model", "training"])
def test_either_remedy_ends_the_warning_of_layers(api, remedy):
    """Validation does not warn of its mode if the step has the layers, or if `loss_fn` has a parameter `training`."""
    model = network()

    def told(batch, *, training):
        return tf.reduce_mean(model(batch[0], training=training))

    loss_fn, given = (told, model.weights) if remedy == "training" else (lambda b: told(b, training=True), model)
    with no_warning("their layers"):
        api.fit(api.create_train_step(loss_fn, sgd(), given), rows().batch(23), None, validation=rows().batch(23))


@requirement("FIT-067", SAFETY, sources.OURS, quick=None)
def test_saving_by_the_clock(api, tmp_path):
    """With `save_every` in seconds, a step that ends after so long is saved, and the next no sooner than as long."""
    started, wait = time.monotonic(), each(api, lambda at: at == 2 and time.sleep(1))
    api.fit(descent(api)[0], ones(30), tmp_path, save_every="1 second", keep_checkpoints=0, handlers=[wait])
    periodic = saved_steps(tmp_path)[1:-1]
    assert 2 in periodic and len(periodic) <= time.monotonic() - started


@requirement("FIT-068", SAFETY, sources.OURS, quick=None)
def test_a_handler_may_end_an_endless_run(api):
    """An endless dataset needs no `steps` if a handler can end the run. Validation by epoch is refused there."""
    step, endless = descent(api)[0], ones(1).repeat()
    options = {"validation": ones(1), "handlers": [api.EarlyStopping(patience=2)]}
    assert api.fit(step, endless, None, validate_every=1, **options)["val_loss"] == [1, 0, 1, 4]
    with pytest.raises(ValueError, match="has no epochs"):
        api.fit(step, endless, None, validate_every="1 epoch", **options)


@requirement("FIT-069", SAFETY, sources.OURS, quick=None)
def test_a_skipped_update_is_a_step_without_a_loss(api):
    """A skipped update counts as a step, and stays out of the history's mean loss. With no other, that is NaN."""
    step, _ = descent(api, skip_overflows=True)
    batches = untuned(tf.data.Dataset.from_tensor_slices(np.float32([[1], [1], [1], [np.inf], [np.inf], [np.inf]])))
    history = api.fit(step, batches, None, log_every=2)
    assert history["step"] == [2, 4, 6]
    np.testing.assert_array_equal(history["loss"], [-0.5, -2, np.nan])


@requirement("FIT-087", SAFETY, sources.OURS, quick=None)
def test_a_cycle_that_has_overflowed_is_saved(api, tmp_path):
    """A checkpoint inside an accumulation cycle that has overflowed is written, and the resume skips that update."""
    batches = untuned(tf.data.Dataset.from_tensor_slices(np.float32([[1], [1], [np.nan], [1], [4], [4]])))
    step, _ = descent(api, skip_overflows=True, accumulate=2)
    with pytest.raises(ZeroDivisionError):  # A crash, one batch after the checkpoint.
        api.fit(step, batches, tmp_path, validation=lambda: 1 / 0, validate_every="4 batches", save_every="3 batches")
    step, weight = descent(api, skip_overflows=True, accumulate=2)
    assert api.fit(step, batches, tmp_path, log_every=1)["step"] == [2, 3]
    assert weight.numpy() == -5


@requirement("FIT-070", SAFETY, sources.OURS, quick=None)
def test_the_losses_of_a_gan_are_shown_apart(api):
    """Handlers get a GAN's two losses as a list, the discriminator's first. The history has the mean of each."""
    networks = [tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)]) for _ in range(2)]
    losses = [lambda gan, n=n: n + 0 * tf.reduce_sum(gan.discriminator_gen_outputs) for n in (3, 5)]
    step, watcher = api.create_gan_step(*networks, sgd(), sgd(), *losses, train_steps=(2, 1), noise_dims=1), Watcher()
    watcher.end = lambda run: None
    history = api.fit(step, ones(4).batch(1), None, handlers=[watcher], log_every=3)
    shown = [message.output_for(api.CONSOLE)["loss"] for message in watcher.messages]
    np.testing.assert_array_equal(shown, [[5, np.nan], [np.nan, 3], [np.nan, 3], [5, np.nan]])
    np.testing.assert_array_equal([history["discriminator_loss"], history["generator_loss"]], [[5, 5], [3, np.nan]])


@requirement("FIT-071", SAFETY, sources.OURS, quick=None)
def test_several_learning_rates(api):
    """A plateau cuts the learning rate of each optimizer, and the history has the first one's."""
    first, second = tf.Variable(0.0), tf.Variable(0.0)
    step = api.create_train_step(lambda _: first + second, {sgd(1.0): [first], sgd(4.0): [second]}, [first, second])
    options = {"validation": lambda: {"loss": 1}, "handlers": [api.ReduceRateOnPlateau(patience=1)], "log_every": 1}
    assert api.fit(step, ones(1), None, 4, **options)["learning_rate"] == [1, 1, 0.5, 0.25]
    assert (first.numpy(), second.numpy()) == (-2.75, -11)


@requirement("FIT-072", SAFETY, sources.OURS, quick=None)
def test_a_plateau_and_a_new_learning_rate_across_resumes(api, tmp_path):
    """A resume keeps a plateau's best, its wait and its cuts. A learning rate that the user has changed holds."""

    def rates(step, steps):
        scores = {"validation": lambda: {"loss": 7}, "handlers": [api.ReduceRateOnPlateau(patience=2)]}
        return api.fit(step, ones(1), tmp_path, steps, log_every=1, **scores)["learning_rate"]

    assert rates(descent(api)[0], 2) + rates(descent(api)[0], 4) == [1, 1, 1, 0.5]
    optimizer = sgd(1.0)
    step, _ = descent(api, optimizer)
    assert rates(step, 6) == [0.5, 0.25]
    optimizer.learning_rate = 0.125
    assert rates(step, 8) == [0.125, 0.0625]
    assert rates(descent(api, sgd(8.0))[0], 9) == [8]


@requirement("FIT-073", SAFETY, sources.OURS, quick=None)
def test_a_cycle_may_be_cut_by_a_validation(api):
    """Validation in the midst of a cycle adds no step to the history, and shows handlers none."""
    steps, (step, _) = [], descent(api, accumulate=3)
    options = {"validation": dict, "validate_every": "2 batches", "handlers": [each(api, steps.append)], "log_every": 1}
    history = api.fit(step, ones(6), None, **options)
    assert (steps, history["step"], history["val_step"]) == ([1, 2], [1, 2], [0, 1, 2])
    assert (history["loss"], history["learning_rate"]) == ([0, -1], [1, 1])


@requirement("FIT-084", SAFETY, sources.OURS, quick=None)
@table("options", [("no_validation", {}), ("validation_each_step", {"validation": dict, "validate_every": 1})])
def test_each_epoch_ends_once(api, options):
    """`after_epoch` is called once for each whole epoch, with its last training message, however a run validates."""
    ends, handler = [], api.Handler()
    handler.after_epoch = lambda message: ends.append((message.current_iter, message.phase))
    with no_warning("after_epoch"):
        api.fit(descent(api)[0], ones(2), None, 5, handlers=[handler], **options)
    assert ends == [(2, api.TRAIN), (4, api.TRAIN)]


@requirement("FIT-085", SAFETY, sources.OURS, quick=None)
def test_long_epochs(api):
    """Epochs of hundreds of batches end where they should, with their short cycles and their validations."""
    history = api.fit(descent(api, accumulate=2)[0], ones(601), None, epochs=2, validation=dict, log_every=301)
    assert (history["step"], history["epoch"], history["val_step"]) == ([301, 602], [1, 2], [301, 602])


@requirement("FIT-086", SAFETY, sources.OURS, quick=None)
def test_many_metrics(api):
    """Validation takes any number of metrics, and gives each its own mean."""
    factors = {"one": 1, "two": 2, "three": 3}
    options = {"validation": ones(2), "metrics_fn": lambda batch: {name: n * batch for name, n in factors.items()}}
    history = api.fit(descent(api)[0], ones(5), None, **options)
    assert [history[f"val_{name}"] for name in ["loss", *factors]] == [[9], [1], [2], [3]]
