"""ProgressHook, on a terminal and off it."""

import io
import re
import sys

import pytest

tf = pytest.importorskip("tensorflow.compat.v1")

import trainlib  # noqa: E402
from trainspec.suite.api.helpers import Terminal  # noqa: E402


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


def shown_by(monkeypatch, action, stream=Terminal):
    """Each state of the bar."""
    monkeypatch.setattr(sys, "stderr", stream())
    action()
    return [line for line in re.split(r"[\r\n]", sys.stderr.getvalue()) if "step/s" in line or "s/step" in line]


def counting_down(name="weight", start=10.0, **options):
    """The loss is `start` in the first step, and one less in each after it."""
    return trainlib.create_train_op(tf.Variable(start, name=name) + 0, tf.train.GradientDescentOptimizer(1), **options)


def train(last_step, logdir="", hook=None):
    with tf.Graph().as_default():
        hooks = [hook or trainlib.ProgressHook(), tf.train.StopAtStepHook(last_step=last_step)]
        trainlib.train(counting_down(), logdir, hooks=hooks)


def test_shows_step_loss_and_time_left(monkeypatch):
    assert re.search(r"4/4 \[\d\d:\d\d<00:00, .*loss=7\]", shown_by(monkeypatch, lambda: train(4))[-1])


def test_quiet_off_a_terminal(monkeypatch):
    assert shown_by(monkeypatch, lambda: train(4), io.StringIO) == []


def test_a_resume_counts_on_with_the_same_hook(monkeypatch, tmp_path):
    hook = trainlib.ProgressHook()
    shown_by(monkeypatch, lambda: train(3, tmp_path, hook))
    shown = shown_by(monkeypatch, lambda: train(5, tmp_path, hook))
    assert " 3/5 " in shown[0] and " 5/5 " in shown[-1]


def test_own_last_step(monkeypatch):
    assert " 2/8 " in shown_by(monkeypatch, lambda: train(2, hook=trainlib.ProgressHook(last_step=8)))[-1]


def test_shows_both_losses_of_a_gan(monkeypatch):
    generator, critic = counting_down("g", 10.0, global_step=None), counting_down("d", 20.0, global_step=None)
    train_ops = trainlib.GANTrainOps(generator, critic, tf.assign_add(tf.train.get_or_create_global_step(), 1), [])
    hooks = [trainlib.ProgressHook(), tf.train.StopAtStepHook(last_step=3)]
    last = shown_by(monkeypatch, lambda: trainlib.gan_train(train_ops, "", hooks=hooks))[-1]
    assert " 3/3 " in last and "loss=8, 18]" in last


def test_works_in_a_monitored_session(monkeypatch):
    train_op = counting_down()

    def two_steps():
        with tf.train.MonitoredSession(hooks=[trainlib.ProgressHook(last_step=2)]) as session:
            session.run(train_op)
            session.run(train_op)

    assert re.search(r"2/2 .*loss=9\]", shown_by(monkeypatch, two_steps)[-1])
