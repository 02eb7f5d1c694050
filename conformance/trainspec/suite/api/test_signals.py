"""SIGTERM, Ctrl-C and SIGKILL. A case that signals does so in a process of its own."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import stored_in
from trainspec.suite.api.interruptions import check_survives, ending_by, in_child, random_kills, send
from trainspec.suite.api.runs import each_entry, each_variant, saved_steps

NAMES = ("SIGTERM", "SIGINT")


def send_at(at, *names):
    return lambda step: [send(name) for name in names if step == at]


def handlers():
    return [signal.getsignal(getattr(signal, name)) for name in NAMES]


def signal_inside_step_three(run, name):
    sent = []

    def send_once(finished):
        if finished == 2 and not sent:
            sent.append(name)
            send(name)
        return np.float32(0)

    def term():
        return tf.reshape(tf.py_func(send_once, [tf.train.get_global_step()], tf.float32), [])

    run.but(extra=term).to(8)


@requirement("SIGNAL-001", SAFETY, sources.OURS)
@each_variant("name", NAMES)
def test_signal_saves_the_step(run, name):
    """At SIGTERM or Ctrl-C, the step under way is finished and saved, and the process then ends as the signal asks."""
    assert in_child(signal_inside_step_three, run, name) == ending_by(name)
    assert saved_steps(run.logdir) == [0, 3], f"The signal came in step 3, but {saved_steps(run.logdir)} are saved."
    run.assert_unbroken_at(3)


def with_own_handlers(run, names):
    calls = []
    for name in NAMES:
        signal.signal(getattr(signal, name), lambda number, frame: calls.append((number, saved_steps(run.logdir))))
    before = handlers()
    steps = run.to(8, send_at(3, *names))
    return steps, calls, handlers() == before


@requirement("SIGNAL-002", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(("entry", "names"), [("train", "SIGINT+SIGTERM+SIGTERM"), ("ApplicationDriver", "SIGTERM")])
def test_earlier_handler_is_called(run, names):
    """The user's own handler is called once, after the save, and is in place afterwards."""
    sent = names.split("+")
    how, (steps, calls, restored) = in_child(with_own_handlers, run, sent)
    assert (how, steps, restored) == ("returned", [1, 2, 3], True)
    assert calls == [(getattr(signal, name), [0, 3]) for name in dict.fromkeys(sent)]


def handlers_survive(run, ending):
    def after_step(step):
        if ending == "error":
            raise ZeroDivisionError
        if ending == "replaced":
            signal.signal(signal.SIGTERM, print)

    expected = [print, handlers()[1]] if ending == "replaced" else handlers()
    try:
        run.to(2, after_step)
    except ZeroDivisionError:
        assert ending == "error"
    assert handlers() == expected


@requirement("SIGNAL-003", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("ending", ["normal", "error", "replaced"])
def test_handlers_are_put_back(run, ending):
    """However training ends, the signal handlers are then those that the user last installed."""
    assert in_child(handlers_survive, run, ending)[0] == "returned"


def ignoring_sigterm(run):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return run.to(4, send_at(2, "SIGTERM"))


@requirement("SIGNAL-004", CORE, sources.TF_CONTRIB, quick=None)
def test_ignored_signal_stays_ignored(run):
    """A signal that the process ignores does not stop training."""
    assert in_child(ignoring_sigterm, run) == ("returned", [1, 2, 3, 4])


def stuck_after(run, names):
    def after_step(step):
        send_at(1, *names)(step)
        time.sleep(0.1)
        os._exit(1)  # The step went on. An exception would be replaced by the signal, once that is delivered.

    run.to(2, after_step)


@requirement("SIGNAL-005", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("case", ["second-ctrl-c", "nothing-to-save"])
def test_no_waiting(run, case):
    """A second Ctrl-C does not wait for the step to end, and no signal does in a run that saves nothing."""
    names = ["SIGINT", "SIGINT"] if case == "second-ctrl-c" else ["SIGTERM"]
    assert in_child(stuck_after, run.but(logdir="") if case == "nothing-to-save" else run, names) == ending_by(names[0])


def terminating_a_fork(run):
    statuses = []

    def after_step(step):
        pid = os.fork()
        if pid == 0:
            try:
                send("SIGTERM")
                time.sleep(0.1)
            finally:
                os._exit(0)
        statuses.append(os.waitpid(pid, 0)[1])

    run.to(1, after_step)
    return statuses


@requirement("SIGNAL-006", CORE, sources.TF_CONTRIB, quick=None)
def test_forked_child_can_be_terminated(run):
    """A process that is forked during training, as a data loader is, still ends at SIGTERM."""
    assert in_child(terminating_a_fork, run) == ("returned", [signal.SIGTERM])


@requirement("SIGNAL-007", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("entry", ["train", "ApplicationDriver"])
def test_outside_the_main_thread(run):
    """Training works outside the main thread, where Python allows no signal handlers."""
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run.to, 2).result() == [1, 2]
    assert stored_in(run.logdir)["global_step"] == 2


def saving_by_own_hook(run):
    def options():
        return {"hooks": [tf.train.CheckpointSaverHook(run.logdir, save_steps=100)], "save_checkpoint_secs": None}

    run.but(options=options).to(8, send_at(3, "SIGTERM"))


@requirement("SIGNAL-008", SAFETY, sources.OURS, quick=None)
def test_users_saver_hook_saves_at_a_signal(run):
    """A run that saves through the user's `CheckpointSaverHook` alone loses no step to SIGTERM either."""
    assert in_child(saving_by_own_hook, run) == ending_by("SIGTERM")
    assert saved_steps(run.logdir) == [0, 3]


@requirement("SIGNAL-009", SAFETY, sources.OURS, quick=None)
@each_entry
def test_killed_again_and_again(run):
    """A run killed at random moments ends bit-identical to an uninterrupted one, and only SIGKILL costs a step."""
    check_survives(run, random_kills(3, seed=len(run.entry)))


def steps_with_signals_held(run):
    usual, held = signal.getsignal(signal.SIGTERM), []
    run.to(2, lambda _: held.append(signal.getsignal(signal.SIGTERM) != usual))
    return held


@requirement("SIGNAL-010", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("entry", ["ApplicationDriver"])
def test_a_driver_that_saves_nothing_holds_no_signal(run):
    """A driver holds signals back only if it has a `model_dir` to save in."""
    assert in_child(steps_with_signals_held, run) == ("returned", [True, True])
    assert in_child(steps_with_signals_held, run.but(logdir=None)) == ("returned", [False, False])
