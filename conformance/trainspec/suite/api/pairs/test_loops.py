"""Options in pairs: `train`, `gan_train`, `slim.learning.train` and the metric handlers."""

import glob
import logging
import os
import threading
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import SessionInterface

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.applications import Watcher
from trainspec.suite.api.helpers import EveryStep, sgd, stop_at, stored_in, summaries_in, variable
from trainspec.suite.api.pairs.serving import ABSENT_DEVICE, SOFT_PLACEMENT, assert_ran_at, with_master
from trainspec.suite.api.runs import saved_steps
from trainspec.suite.pairs import Given, in_pairs

OUR_OPTIONS = "handlers validation validation_every_n validation_max_iter"
ON_THE_CHIEF = "scaffold chief_only_hooks save_checkpoint_secs save_summaries_steps"
LOOP = f"master is_chief max_wait_secs hooks config {ON_THE_CHIEF}"
# In the other rows only a worker is told how long to wait, and it has no use for the chief's options.
PATIENT_CHIEF = f"master max_wait_secs {ON_THE_CHIEF}"
APART = {"is_chief": f"{ON_THE_CHIEF} handlers validation"}
NEEDS = {
    "is_chief": "master",
    "max_wait_secs": "is_chief",
    "run_metadata": "hooks",
    "validation": "validation_every_n",
    "validation_every_n": "validation",
    "validation_max_iter": "validation",
}
SLIM_LOOP = (
    "master train_step_fn train_step_kwargs log_every_n_steps graph global_step number_of_steps init_op init_feed_dict "
    "local_init_op init_fn ready_op summary_op save_summaries_secs summary_writer saver save_interval_secs "
    "session_config session_wrapper trace_every_n_steps"
)
SIGNALS = "log_every_n_steps number_of_steps trace_every_n_steps"
STEPS = 4


class Tracer(tf.train.SessionRunHook):
    def before_run(self, run_context):
        return tf.train.SessionRunArgs(None, options=tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE))


def noting(values, tensor, limit, before=lambda: None):
    """An op that notes the tensor's value, and ends the input once it has done so `limit` times."""

    def note(value):
        if len(values) == limit:
            raise StopIteration
        before()
        values.append(float(value))

    return tf.py_func(note, [tensor], [])


def check_loop(api, given, master, entry, logdir):
    loop, step, starts = getattr(api, entry), tf.train.get_or_create_global_step(), []
    with tf.device(ABSENT_DEVICE if "config" in given else ""):
        start = variable("start", 0, trainable=False)
    tf.summary.scalar("level", 1.0)
    with tf.control_dependencies([noting(starts, start, STEPS)]):
        count = tf.identity(tf.assign_add(step, tf.constant(1, tf.int64)))
    move, generated = start.assign(7), variable("generated", 0, trainable=False)
    hook, chiefs_hook, schedule, watcher, validations = EveryStep(), EveryStep(), EveryStep(), Watcher(), []
    options = given.pick(
        loop,
        master=master,
        is_chief=False,
        max_wait_secs=0 if "is_chief" in given else 60,
        hooks=[hook, Tracer()],
        config=SOFT_PLACEMENT,
        scaffold=tf.train.Scaffold(init_fn=lambda _, session: session.run(move)),
        chief_only_hooks=[chiefs_hook],
        save_checkpoint_secs=1e-9,
        save_summaries_steps=1,
        handlers=[watcher],
        validation=lambda session: validations.append(len(starts)) or {"score": 1.0},
        validation_every_n=2,
        validation_max_iter=3,
        run_metadata=tf.RunMetadata(),
        get_hooks_fn=lambda train_ops: [schedule],
    )
    work = count if entry == "train" else api.GANTrainOps(generated.assign_add(1), tf.no_op(), count)
    if "max_wait_secs" in options and "is_chief" in given:
        with pytest.raises(tf.errors.DeadlineExceededError):
            loop(work, logdir, **options)
        tf.get_default_graph()._unsafe_unfinalize()
    if "is_chief" in given:
        with tf.Session(master, config=SOFT_PLACEMENT) as chief:
            chief.run(tf.global_variables_initializer())
            chief.run(move)
    loop(work, logdir, **options)

    assert_ran_at(master, step)
    acting = {*options} - {*APART["is_chief"].split() * ("is_chief" in given)}
    assert starts == [7 if given & {"scaffold", "is_chief"} else 0] * STEPS
    for name, each in [("hooks", hook), ("chief_only_hooks", chiefs_hook), ("get_hooks_fn", schedule)]:
        assert len(each.results) == STEPS * (name in acting), name
    assert len(watcher.iterations.split("T")) - 1 == STEPS * ("handlers" in acting)
    assert validations == sorted([2, 4] * options.get("validation_max_iter", 1)) * ("validation" in acting)
    assert "run_metadata" not in options or options["run_metadata"].step_stats.dev_stats
    if "is_chief" in given:
        assert not os.path.exists(logdir)
    else:
        assert saved_steps(logdir) == list(range(0, STEPS + 1, 1 if "save_checkpoint_secs" in given else STEPS))
        assert (len(summaries_in(logdir)["level"]) > 1) == ("save_summaries_steps" in given)
        assert bool(stored_in(logdir)["generated"]) == (entry == "gan_train" and "get_hooks_fn" not in given)


@requirement("PAIR-007", CORE, sources.TF_CONTRIB, quick=None)
@in_pairs(f"{LOOP} run_metadata", NEEDS, APART, also=[PATIENT_CHIEF])
def test_train(target, logdir, given):
    """Each option of `train` has its effect, with and without each other one."""
    with_master(check_loop, target, given, "train", logdir)


@requirement("PAIR-008", CORE, sources.TF_GAN, quick=None)
@in_pairs(f"{LOOP} get_hooks_fn", NEEDS, APART, also=[PATIENT_CHIEF])
def test_gan_train(target, logdir, given):
    """Each option of `gan_train` has its effect, with and without each other one."""
    with_master(check_loop, target, given, "gan_train", logdir)


@requirement("PAIR-038", SAFETY, sources.OURS, quick=None)
@in_pairs(
    f"{OUR_OPTIONS} {LOOP} run_metadata",
    NEEDS,
    APART,
    each_with_one_of=OUR_OPTIONS,
    also=[f"{PATIENT_CHIEF} {OUR_OPTIONS}"],
)
def test_train_with_handlers(target, logdir, given):
    """In `train`, handlers and validation have their effect beside each other option, which keeps its own."""
    assert target.api.Handler
    with_master(check_loop, target, given, "train", logdir)


@requirement("PAIR-039", SAFETY, sources.OURS, quick=None)
@in_pairs(
    f"{OUR_OPTIONS} {LOOP} get_hooks_fn",
    NEEDS,
    APART,
    each_with_one_of=OUR_OPTIONS,
    also=[f"{PATIENT_CHIEF} {OUR_OPTIONS}"],
)
def test_gan_train_with_handlers(target, logdir, given):
    """In `gan_train`, handlers and validation have their effect beside each other option, which keeps its own."""
    assert target.api.Handler
    with_master(check_loop, target, given, "gan_train", logdir)


@requirement("PAIR-040", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("entry", ["train", "gan_train"])
def test_worker_with_every_option(target, logdir, entry):
    """A worker that is given the chief's options too still waits for the chief, and does none of its work."""
    assert target.api.Handler
    own = "run_metadata" if entry == "train" else "get_hooks_fn"
    with_master(check_loop, target, Given(f"{LOOP} {OUR_OPTIONS} {own}".split()), entry, logdir)


def check_slim_loop(api, given, master, logdir):
    learning, levels, taken, wrapped, summarised = api.slim.learning, [], [], [], set()

    def let_threads_catch_up():
        """An implementation may save and summarise in threads, which a busy machine holds back."""
        time.sleep(0.03)
        deadline = time.monotonic() + 5
        while len(levels) == 2 and "is_chief" not in given and time.monotonic() < deadline:
            has_saved = "save_interval_secs" not in given or len(glob.glob(f"{glob.escape(logdir)}/*.index")) > 1
            if has_saved and ("save_summaries_secs" not in given or len(summarised) > 1):
                return
            time.sleep(0.01)

    def one():
        return tf.reshape(tf.py_func(lambda at: summarised.add(int(at)) or 1.0, [step], tf.float64), [])

    graph = tf.Graph() if "graph" in given else tf.get_default_graph()
    with graph.as_default(), tf.device("/job:worker" if "is_chief" in given else ""):
        with tf.device(ABSENT_DEVICE if "session_config" in given else ""):
            level = variable("level", 0, trainable=False)
        local = tf.get_variable("local", initializer=0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        # The graph's own step stays at 0 beside another one.
        step, other = tf.train.get_or_create_global_step(), variable("other", 0, trainable=False, dtype="int64")
        step = other if "global_step" in given else step
        replicas, also = None, []
        if "sync_optimizer" in given:
            # It counts in a thread, and so has a counter of its own.
            replicas = tf.train.SyncReplicasOptimizer(sgd(), 1)
            updates = variable("updates", 0, trainable=False, dtype="int64")
            also = [replicas.minimize(1.0 * variable("weight", 0), updates)]
        with tf.control_dependencies([noting(levels, level + local, 6, let_threads_catch_up), *also]):
            train_op = tf.cast(tf.assign_add(step, tf.constant(1, tf.int64)), tf.float32)
        tf.summary.scalar("usual", one())
        fed, add = tf.placeholder_with_default(1.0, []), level.assign_add(100)
        init_op = tf.group(level.assign(fed), [each.initializer for each in tf.global_variables() if each is not level])
        unset = tf.get_variable("unset", initializer=0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        local_init_op = tf.group(local.assign(1000), [] if "ready_op" in given else unset.initializer)

        class Wrapper(SessionInterface):
            def __init__(self, session):
                self.run = lambda *arguments, **more: wrapped.append(1) or session.run(*arguments, **more)
                self.make_callable = session.make_callable

        Wrapper.graph = graph
        options = given.pick(
            learning.train,
            train_step_fn=lambda *arguments: taken.append(1) or learning.train_step(*arguments),
            train_step_kwargs={"should_stop": step >= 3},
            log_every_n_steps=2,
            graph=graph,
            master=master,
            global_step=step,
            number_of_steps=4,
            init_op=init_op,
            init_feed_dict={fed: 10},
            local_init_op=local_init_op,
            init_fn=lambda session: session.run(add),
            ready_op=None,
            summary_op=tf.summary.scalar("own", one(), collections=[]),
            save_summaries_secs=0.01,
            summary_writer=tf.summary.FileWriter(f"{logdir}-own"),
            saver=tf.train.Saver({"renamed": level}),
            save_interval_secs=0.01,
            session_config=SOFT_PLACEMENT,
            session_wrapper=Wrapper,
            trace_every_n_steps=2,
            is_chief=False,
            startup_delay_steps=2,
            sync_optimizer=replicas,
            ignore_live_threads=True,
        )
        if "is_chief" in given:
            chief = tf.Session(master, config=SOFT_PLACEMENT)
            chief.run(init_op, {fed: 7})
            threading.Timer(0.5, chief.run, [step.assign(2)]).start()
    logger = logging.getLogger("tensorflow")
    with mock.patch.object(logger, "handle") as handle, mock.patch.object(logger, "isEnabledFor"):
        learning.train(train_op, logdir, **options)

    assert_ran_at(master, level)
    steps = 3 if "train_step_kwargs" in given else options.get("number_of_steps", 6)
    start = 10 if "init_feed_dict" in given else int("init_op" in given)
    start += 100 * ("init_fn" in given)
    if "is_chief" in given:
        steps, start = steps - 2, 7
    assert levels == [start + 1000 * ("local_init_op" in given)] * steps
    assert (bool(taken), bool(wrapped)) == ("train_step_fn" in given, "session_wrapper" in given)
    logged = sum("loss = " in call[0][0].getMessage() for call in handle.call_args_list)
    assert logged == (0 if "train_step_kwargs" in given else steps // options.get("log_every_n_steps", 1))
    if "is_chief" in given:
        assert not glob.glob(os.path.join(logdir, "*")) and not summaries_in(f"{logdir}-own")
        return
    is_traced = "trace_every_n_steps" in given and "train_step_kwargs" not in given
    assert bool(glob.glob(os.path.join(logdir, "tf_trace-*"))) == is_traced
    assert ("renamed" in stored_in(logdir)) == ("saver" in given)
    assert (len(saved_steps(logdir)) > 2) == ("save_interval_secs" in given) and saved_steps(logdir)[-1] == steps
    written = summaries_in(f"{logdir}-own" if "summary_writer" in given else logdir)
    assert (len(written.get("own" if "summary_op" in given else "usual", ())) > 1) == ("save_summaries_secs" in given)


@requirement("PAIR-009", CORE, sources.TF_CONTRIB, quick=None)
@in_pairs(
    SLIM_LOOP,
    needs={
        "init_feed_dict": "init_op",
        "ready_op": "local_init_op",
        "summary_op": "save_summaries_secs",
        "summary_writer": "save_summaries_secs",
    },
    apart={"train_step_kwargs": SIGNALS},
    also=[SLIM_LOOP],
)
def test_slim_train(target, logdir, given):
    """Each option of `slim.learning.train` on the chief has its effect, with and without each other one."""
    with_master(check_slim_loop, target, given, logdir)


ALL_OF_SLIMS = pytest.mark.parametrize(
    "given",
    [{*SLIM_LOOP.split(), "ignore_live_threads"} - {*left_out.split()} for left_out in (SIGNALS, "train_step_kwargs")],
    ids=["own_signals", "built_in_signals"],
)


@requirement("PAIR-043", CORE, sources.TF_CONTRIB, quick=None)
@ALL_OF_SLIMS
def test_slim_worker(target, logdir, given):
    """A delayed worker of `slim.learning.train` keeps the effect of each option, and does none of the chief's work."""
    with_master(check_slim_loop, target, Given({*given, "is_chief", "startup_delay_steps"}), logdir)


@requirement("PAIR-044", SAFETY, sources.OURS, time_limit=30, quick=None)
@ALL_OF_SLIMS
def test_slim_synchronous(target, logdir, given):
    """With `sync_optimizer`, `slim.learning.train` keeps the effect of each other option, and ends at once."""
    with_master(check_slim_loop, target, Given({*given, "sync_optimizer"}), logdir)


# Both the lows and the highs gain less and less, and then end. "late_loss" is the same, two steps later.
SWINGS = np.array([-1, 1, -2, 2, -2.25, 2.25, -2.375, 2.375] + [0] * 10)
SCORES = {"loss": SWINGS, "late_loss": np.concatenate([[-0.25, 0.25], SWINGS[:-2]])}


def last_step_with(api, handler, logdir):
    step = tf.train.get_or_create_global_step()

    def validation(session):
        return {name: values[session.run(step) - 1] for name, values in SCORES.items()}

    options = {"handlers": [handler], "validation": validation, "validation_every_n": 1}
    return api.train(tf.assign_add(step, 1), logdir, hooks=[stop_at(len(SWINGS))], **options)


@requirement("PAIR-010", SAFETY, sources.OURS)
@in_pairs("score patience min_delta mode")
def test_early_stopping(api, logdir, given):
    """Each option of `EarlyStopping` has its effect, with and without each other one."""
    options = given.pick(api.EarlyStopping, score="late_loss", patience=3, min_delta=0.5, mode="max")
    best_at = (3 if "min_delta" in given else 7) + 2 * ("score" in given) + ("mode" in given)
    assert last_step_with(api, api.EarlyStopping(**options), logdir) == best_at + options.get("patience", 5)


@requirement("PAIR-011", SAFETY, sources.OURS, quick=None)
@in_pairs("score mode folder")
def test_best_checkpoint(api, logdir, given):
    """Each option of `BestCheckpoint` has its effect, with and without each other one."""
    options = given.pick(api.BestCheckpoint, score="late_loss", mode="max", folder="own")
    last_step_with(api, api.BestCheckpoint(**options), logdir)
    best = saved_steps(os.path.join(logdir, options.get("folder", "best")))
    assert best == [7 + 2 * ("score" in given) + ("mode" in given)]
