"""ProgressHook, on a terminal and off it."""

import io
import re
import sys

import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import SAFETY, requirement
from trainspec.suite.api.helpers import Terminal


def shown_by(monkeypatch, action, stream=Terminal):
    """Each state of the bar."""
    monkeypatch.setattr(sys, "stderr", stream())
    action()
    return [line for line in re.split(r"[\r\n]", sys.stderr.getvalue()) if "step/s" in line or "s/step" in line]


def counting_down(api, name="weight", start=10.0, **options):
    """The loss is `start` in the first step, and one less in each after it."""
    return api.create_train_op(tf.Variable(start, name=name) + 0, tf.train.GradientDescentOptimizer(1), **options)


def train(api, last_step, logdir="", hook=None):
    with tf.Graph().as_default():
        hooks = [hook or api.ProgressHook(), tf.train.StopAtStepHook(last_step=last_step)]
        api.train(counting_down(api), logdir, hooks=hooks)


@requirement("PROGRESS-001", SAFETY, sources.OURS)
def test_shows_step_loss_and_time_left(api, monkeypatch):
    """On a terminal, `ProgressHook` shows the step, the last step, the time left and the loss."""
    assert re.search(r"4/4 \[\d\d:\d\d<00:00, .*loss=7\]", shown_by(monkeypatch, lambda: train(api, 4))[-1])


@requirement("PROGRESS-002", SAFETY, sources.OURS)
def test_quiet_off_a_terminal(api, monkeypatch):
    """Off a terminal it shows nothing."""
    assert shown_by(monkeypatch, lambda: train(api, 4), io.StringIO) == []


@requirement("PROGRESS-003", SAFETY, sources.OURS, quick=None)
def test_a_resume_counts_on_with_the_same_hook(api, monkeypatch, tmp_path):
    """After a resume the bar starts at the resumed step, even with the same hook."""
    hook = api.ProgressHook()
    shown_by(monkeypatch, lambda: train(api, 3, tmp_path, hook))
    shown = shown_by(monkeypatch, lambda: train(api, 5, tmp_path, hook))
    assert " 3/5 " in shown[0] and " 5/5 " in shown[-1]
    assert all(" 5/5 " in line for line in shown_by(monkeypatch, lambda: train(api, 5, tmp_path, hook)))


@requirement("PROGRESS-004", SAFETY, sources.OURS)
def test_own_last_step(api, monkeypatch):
    """The hook's own `last_step` is the bar's end."""
    assert " 2/8 " in shown_by(monkeypatch, lambda: train(api, 2, hook=api.ProgressHook(last_step=8)))[-1]


@requirement("PROGRESS-005", SAFETY, sources.OURS, quick=None)
def test_shows_both_losses_of_a_gan(api, monkeypatch):
    """In `gan_train` the bar shows both losses."""
    generator, critic = counting_down(api, "g", 10.0, global_step=None), counting_down(api, "d", 20.0, global_step=None)
    train_ops = api.GANTrainOps(generator, critic, tf.assign_add(tf.train.get_or_create_global_step(), 1), [])
    hooks = [api.ProgressHook(), tf.train.StopAtStepHook(last_step=3)]
    last = shown_by(monkeypatch, lambda: api.gan_train(train_ops, "", hooks=hooks))[-1]
    assert " 3/3 " in last and "loss=8, 18]" in last


@requirement("PROGRESS-006", SAFETY, sources.OURS)
def test_works_in_a_monitored_session(api, monkeypatch):
    """The hook works in a plain `MonitoredSession`."""
    train_op = counting_down(api)

    def two_steps():
        with tf.train.MonitoredSession(hooks=[api.ProgressHook(last_step=2)]) as session:
            session.run(train_op)
            session.run(train_op)

    assert re.search(r"2/2 .*loss=9\]", shown_by(monkeypatch, two_steps)[-1])


@requirement("PROGRESS-007", SAFETY, sources.OURS)
def test_train_op_without_a_loss(api, monkeypatch):
    """A train op that gives no loss gets a bar without one."""
    hooks, count = [api.ProgressHook(), tf.train.StopAtStepHook(last_step=3)], tf.train.get_or_create_global_step()
    shown = shown_by(monkeypatch, lambda: api.train(tf.assign_add(count, 1), "", hooks=hooks))
    assert "3/3" in shown[-1] and "loss" not in shown[-1]
