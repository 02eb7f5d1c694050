"""The defaults and the spellings of `fit`'s options, and what it shows to handlers."""

import signal
import sys

import numpy as np
import pytest
import tensorflow as tf

from trainspec.harness.processes import in_new_process
from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.eager.models import descent, each, ones, saved_steps, sgd
from trainspec.suite.api.helpers import Terminal
from trainspec.suite.api.interruptions import send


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
