"""A run must not end early, or go on for ever, without a word."""

import re
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import NO_FILES, EveryStep, caught_warnings, sgd, stop_at, stored_in, variable
from trainspec.suite.api.runs import Run
from trainspec.suite.api.tables import table


def numbers(count):
    return tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([1.0] * count))


def complaints_of(action):
    """The text of the warnings and of the error, if there is one."""
    errors = []
    with caught_warnings() as warnings:
        try:
            action()
        except (RuntimeError, ValueError, tf.errors.OpError) as error:
            errors.append(f"{type(error).__name__}: {error}")
    return [*warnings, *errors]


class Before(tf.train.SessionRunHook):
    def __init__(self, action):
        self.before_run = lambda context: action(context.session)


class Listener(tf.train.CheckpointSaverListener):
    def __init__(self, action):
        self.after_save = lambda session, step: bool(step and action(session))


def validating(reader, logdir):
    """More arguments for the entry point: something that reads a validation set of two batches at every step."""
    batch, batches = numbers(2).get_next(), iter(range(2))

    def read(session):
        session.run(batch)

    if reader == "summary":
        tf.summary.scalar("validation", batch)
        return {"save_summaries_steps": 1}
    hook = {
        "after_run": lambda: EveryStep(action=lambda context: read(context.session)),
        "before_run": lambda: Before(read),
        "fetch": lambda: EveryStep(batch),
        "python": lambda: EveryStep(action=lambda context: next(batches)),
        "listener": lambda: tf.train.CheckpointSaverHook(
            logdir + "-own", save_steps=1, saver=tf.train.Saver(), listeners=[Listener(read)]
        ),
    }[reader]()
    return {"hooks": [hook]}


@requirement("LOOP-025", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize(
    ("entry", "reader"),
    [
        *(("train", reader) for reader in ("after_run", "before_run", "fetch", "python", "listener", "summary")),
        *(("gan_train", reader) for reader in ("after_run", "summary")),
    ],
)
def test_other_input_does_not_pass_for_the_end(target, entry, reader, logdir):
    """If a hook, a listener or a summary runs out of its own input, the run says so, and has saved its steps."""
    steps, run = [], Run(target, entry, logdir, options=lambda: validating(reader, logdir))
    complaints = complaints_of(lambda: run.to(8, steps.append))
    assert steps[-1] == 8 or any("OutOfRange" in text or "StopIteration" in text for text in complaints), (
        f"The run ended at step {steps[-1]} of 8 without a word."
    )
    assert stored_in(logdir)["global_step"] >= steps[-1]


@requirement("LOOP-026", CORE, sources.TF_CONTRIB, quick="second_read")
@pytest.mark.parametrize("reader", ["feeding_hook", "second_read", "hook_that_trains"])
def test_training_input_may_end_in_a_hook(api, reader):
    """The training input ends a run without an error, also when it is a hook that finds it empty."""
    iterator, fed = numbers(4), tf.placeholder(tf.float32, [])
    first, second = iterator.get_next(), iterator.get_next()
    batch = {"feeding_hook": fed, "second_read": first, "hook_that_trains": 1.0}[reader]
    train_op = api.create_train_op(batch * variable("w", 0), sgd())
    other = sgd().minimize(first * variable("other", 0))

    def feed(session):
        return tf.train.SessionRunArgs(None, {fed: session.run(first)})

    def discard(session):
        session.run(second if reader == "second_read" else other)

    train, steps = api.train, EveryStep()
    hooks = [Before(feed if reader == "feeding_hook" else discard), steps, stop_at(9)]
    complaints = complaints_of(lambda: train(train_op, hooks=hooks, **NO_FILES))
    assert not [text for text in complaints if "OutOfRange" in text]
    assert len(steps.results) == (2 if reader == "second_read" else 4)


class Uncounted(tf.train.GradientDescentOptimizer):
    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        return super().apply_gradients(grads_and_vars, name=name)


@requirement("LOOP-027", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("when", ["while_it_runs", "at_the_end"])
def test_step_that_never_advances(api, when):
    """A run whose global step never moves toward its limit says so, within 2,000 runs and at its end."""
    train, train_op = api.train, api.create_train_op(2 * variable("w", 0), Uncounted(1.0))

    class GaveUp(Exception):
        pass

    def give_up(context):
        if when == "at_the_end" and len(runs.results) == 20:
            context.request_stop()
        elif len(runs.results) == 2000:
            raise GaveUp

    def attempt():
        try:
            train(train_op, hooks=[runs, stop_at(10)], **NO_FILES)
        except GaveUp:
            return

    runs = EveryStep(action=give_up)
    assert any("step" in text for text in complaints_of(attempt)), f"{len(runs.results)} runs went by without a word."


@requirement("LOOP-028", CORE, sources.TF_CONTRIB)
def test_step_may_take_many_runs(api):
    """A global step that advances once in 128 runs, as under gradient accumulation, draws no complaint."""
    train, runs = api.train, tf.assign_add(variable("runs", 0, dtype="int64", trainable=False), 1)
    train_op = tf.assign(tf.train.get_or_create_global_step(), runs // 128)
    complaints = complaints_of(lambda: train(train_op, hooks=[stop_at(2)], **NO_FILES))
    assert not [text for text in complaints if "step" in text]


@requirement("DRIVER-042", SAFETY, sources.OURS)
@pytest.mark.parametrize("ending", ["output", "training"])
def test_driver_knows_whose_input_ended(api, logdir, ending):
    """The driver ends quietly when the train op's input does, and says so when only an output's does."""
    application, batch = api.Application(), numbers(2).get_next()
    application.train_op = api.create_train_op((batch if ending == "training" else 1.0) * variable("w", 0), sgd())
    application.outputs = {api.NETWORK_OUTPUT: batch}
    complaints = complaints_of(api.ApplicationDriver(application, logdir, final_iter=8).train)
    assert any("OutOfRange" in text for text in complaints) == (ending == "output"), complaints
    assert tf.train.latest_checkpoint(logdir).endswith("-2")


@requirement("TOWER-026", SAFETY, sources.OURS)
def test_trainer_notices_an_uncounted_step(api):
    """A trainer whose optimizer does not count steps, so that the learning rate never decays, says so."""
    data = {"x": np.ones(2, np.float32)}
    tower = api.Tower(lambda batch, _: tf.reduce_mean(batch["x"] * variable("w", 0)), data)
    complaints = complaints_of(api.ModelTrainer([tower], data, batch_size=1, epochs=2, optimizer=Uncounted).train)
    assert any("step" in text for text in complaints)


def train_op_on(api, batch=1.0):
    return api.create_train_op(batch * variable("w", 0), sgd())


def by_handle(api):
    handle, training, validation = (
        tf.placeholder(tf.string, []),
        numbers(99).string_handle(),
        numbers(2).string_handle(),
    )
    batch = tf.data.Iterator.from_string_handle(handle, tf.float32, []).get_next()
    feeder = Before(lambda session: tf.train.SessionRunArgs(None, {handle: session.run(training)}))
    validator = EveryStep(action=lambda context: context.session.run(batch, {handle: context.session.run(validation)}))
    return train_op_on(api, batch), [feeder, validator]


def fetched_through(api, wrap):
    batch, other = numbers(99).get_next(), numbers(2)
    return train_op_on(api, batch), [EveryStep(wrap(other.get_next))]


def feeding_and_validating(api):
    fed, other = tf.placeholder(tf.float32, []), numbers(2).get_next()
    return train_op_on(api, fed), [
        Before(lambda session: session.run(other) and tf.train.SessionRunArgs(None, {fed: 1.0}))
    ]


UNCLEAR = {
    "string_handle": by_handle,
    "function": lambda api: fetched_through(api, lambda read: tf.function(read)()),
    "conditional": lambda api: fetched_through(api, lambda read: tf.cond(tf.random_uniform([]) < 2, read, lambda: 0.0)),
    "feeding_hook": feeding_and_validating,
}


@requirement("LOOP-031", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("reader", UNCLEAR)
def test_a_run_that_may_have_been_cut_short_says_so(api, reader):
    """Where it cannot be told whose input has ended, a run that stops before its limit says so."""
    train, (train_op, hooks) = api.train, UNCLEAR[reader](api)
    complaints = complaints_of(lambda: train(train_op, hooks=[*hooks, stop_at(9)], **NO_FILES))
    assert any("input" in text or "OutOfRange" in text for text in complaints), "The run ended without a word."


@requirement("LOOP-032", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("reader", ["train_op", "hook"])
def test_training_input_may_end_in_a_function(api, reader):
    """The training input ends a run without an error, also when it is read inside a `tf.function`."""
    iterator, train = numbers(5), api.train
    inside = tf.function(iterator.get_next, autograph=False)()
    train_op = train_op_on(api, inside if reader == "train_op" else iterator.get_next())
    steps = EveryStep(train_op, lambda context: reader == "hook" and context.session.run(inside))
    complaints = complaints_of(lambda: train(train_op, hooks=[steps, stop_at(9)], **NO_FILES))
    assert len(steps.results) == (5 if reader == "train_op" else 3)
    assert not [text for text in complaints if "OutOfRange" in text or (reader == "train_op" and "input" in text)]


@requirement("LOOP-033", SAFETY, sources.OURS, quick=None)
def test_a_saver_hook_saves_a_run_that_is_cut_short(api, logdir):
    """A run that other input cuts short raises, but only after a `CheckpointSaverHook` has saved its steps."""
    train, train_op, other = api.train, train_op_on(api), numbers(2).get_next()
    saver = tf.train.CheckpointSaverHook(logdir, save_steps=100, saver=tf.train.Saver())
    validator = EveryStep(action=lambda context: context.session.run(other))
    validator.end = lambda session: session.run(other)
    with pytest.raises((RuntimeError, tf.errors.OutOfRangeError)):
        train(train_op, logdir, hooks=[validator, saver, stop_at(9)], save_checkpoint_secs=None)
    assert stored_in(logdir)["global_step"] == 3, "The steps were not saved."


@requirement("LOOP-034", SAFETY, sources.OURS, quick=None)
def test_preemptions_do_not_go_on_for_ever(api):
    """If every new session is preempted at once, `train` raises that error after `max_wait_secs`."""
    train, started = api.train, time.monotonic()

    def preempt(session):
        assert time.monotonic() - started < 8, "It is still starting new sessions."
        raise tf.errors.UnavailableError(None, None, "preempted")

    with pytest.raises(tf.errors.UnavailableError):
        train(train_op_on(api), hooks=[Before(preempt), stop_at(9)], max_wait_secs=0.1, **NO_FILES)


@requirement("DRIVER-043", SAFETY, sources.OURS, quick=None)
@table("reader saved", [("handler", "a handler", 3), ("application", "set_iteration_update", 2)])
def test_the_driver_names_who_ran_out_and_saves(api, logdir, reader, saved):
    """If a handler or the application runs out of its own input, the driver names it, and has saved its steps."""
    application, handler, other = api.Application(), api.Handler(), numbers(2).get_next()
    application.train_op = train_op_on(api)
    driver = api.ApplicationDriver(application, logdir, final_iter=9, handlers=[handler])
    owner, method = (handler, "after_iteration") if reader == "a handler" else (application, reader)
    setattr(owner, method, lambda message: driver.session.run(other))
    assert any(f"{reader} ran out" in text for text in complaints_of(driver.train))
    assert stored_in(logdir)["global_step"] == saved


def outcome_of(action):
    """Whether it raises, warns or says nothing of an input that has run out."""
    found = [text for text in complaints_of(action) if "ran out" in text]
    return ["raises" if text.startswith("OtherInputEnded") else "warns" for text in found], " ".join(found)


@requirement("LOOP-041", SAFETY, sources.OURS, quick=None)
@table(
    "reader has_limit expected words",
    [
        ("dataset", "dataset", True, ["raises"], "EveryStep ran out of input (OutOfRangeError at held_out)"),
        ("dataset_no_limit", "dataset", False, ["warns"], "cut short"),
        ("python", "python", True, ["warns"], "EveryStep ran out of input (StopIteration)"),
        ("fetch", "fetch", True, ["raises"], "a summary or a hook's fetch ran out"),
        ("unclear", "unclear", True, ["warns"], "ended before its limit"),
        ("unclear_no_limit", "unclear", False, [], ""),
        ("handler", "handler", True, ["raises"], "a handler ran out"),
        ("handler_no_limit", "handler", False, ["warns"], "a handler ran out"),
    ],
)
def test_how_an_early_end_is_told(api, reader, has_limit, expected, words):
    """Among handlers, an end that cannot be meant raises, one that may be meant warns, and a likely one is silent."""
    handler, held_out, hooks = api.Handler(), numbers(2).get_next(name="held_out"), [stop_at(9)] * has_limit
    if reader == "unclear":
        train_op, own = feeding_and_validating(api)
    else:
        train_op, remaining = train_op_on(api), iter(range(2))
        own = {
            "dataset": [EveryStep(action=lambda context: context.session.run(held_out))],
            "python": [EveryStep(action=lambda context: next(remaining))],
            "fetch": [EveryStep(held_out)],
        }.get(reader, [])
    if reader == "handler":
        handler.begin = lambda run: setattr(handler, "after_iteration", lambda _: run.session.run(held_out))
    found, text = outcome_of(lambda: api.train(train_op, hooks=own + hooks, handlers=[handler], **NO_FILES))
    assert found == expected and words in text


@requirement("LOOP-042", SAFETY, sources.OURS, quick=None)
@table(
    "still runs counts",
    [
        ("never_moves", (0, 1100), 1100, ["0 for 1000"]),
        ("stops_moving", (5, 1100), 1100, ["5 for 1000"]),
        ("short_run", (0, 20), 20, ["0 for 20"]),
        ("moves_late", (0, 999), 1005, []),
        ("longest_pause", (5, 1004), 1010, []),
        ("ends_in_a_cycle", (5, 20), 20, []),
    ],
)
def test_when_a_step_counts_as_stalled(api, still, runs, counts):
    """Among handlers, a step draws one warning once it has stood for 1,000 runs, or at the end if it never moved."""
    handlers, run = [api.Handler()], tf.assign_add(variable("runs", 0, dtype="int64", trainable=False), 1)
    train_op = tf.assign(tf.train.get_or_create_global_step(), tf.minimum(run, still[0]) + tf.nn.relu(run - still[1]))
    hook = EveryStep(action=lambda context: len(hook.results) == runs and context.request_stop())
    said = complaints_of(lambda: api.train(train_op, hooks=[hook, stop_at(99)], handlers=handlers, **NO_FILES))
    assert re.findall(r"has stayed at (\d+ for \d+) runs", " ".join(said)) == counts


@requirement("LOOP-043", CORE, sources.TF_CONTRIB, quick=None)
def test_a_run_without_a_limit_need_not_count(api):
    """A run that no step limit waits for may leave the global step where it is, and draws no complaint."""
    train, runs = api.train, EveryStep(action=lambda context: len(runs.results) == 1001 and context.request_stop())
    tf.train.get_or_create_global_step()
    assert not [text for text in complaints_of(lambda: train(tf.no_op(), hooks=[runs], **NO_FILES)) if "step" in text]
