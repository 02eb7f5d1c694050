"""`train`: when it stops, what it returns, and how it starts."""

import contextlib
import os
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.outcomes import NotRun
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import (
    NO_FILES,
    EveryStep,
    FinalState,
    sgd,
    start_marks_in,
    stop_at,
    stored_in,
    stuck_thread,
    summaries_in,
    variable,
)
from trainspec.suite.api.runs import Run, each_variant
from trainspec.suite.api.tables import table
from trainspec_fixtures import graph_models, problems


def counting_op():
    """Adds one to the global step, and evaluates to ten times the result."""
    return 10 * tf.assign_add(tf.train.get_or_create_global_step(), 1)


def classic_train_op(api, problem=None, scale=1.0):
    problem = problem or problems.one_unit()
    variables, batch = graph_models.create_variables(problem), graph_models.batch_at(problem, 0)
    loss = graph_models.loss_of(problem, scale * graph_models.logits_of(problem, variables, batch["inputs"]), batch)
    return api.create_train_op(loss, sgd())


@requirement("LOOP-001", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("limit", ["last_step", "num_steps"])
def test_stops_at_the_step(api, limit):
    """`train` runs until a `StopAtStepHook` stops it, and returns the train op's last value."""
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, variable("global_step", 2, trainable=False, dtype=np.int64))
    hooks = [tf.train.StopAtStepHook(**{limit: 5}), stop_at(9)]
    assert api.train(counting_op(), hooks=hooks, **NO_FILES) == {"last_step": 50, "num_steps": 70}[limit]


@requirement("LOOP-002", CORE, sources.TF_CONTRIB, time_limit=60)
def test_stops_past_the_step(api):
    """A global step that jumps over the limit stops the run too."""
    backstop = EveryStep(action=lambda context: len(backstop.results) >= 20 and context.request_stop())
    jump = tf.assign_add(tf.train.get_or_create_global_step(), 3)
    assert 7 < api.train(jump, hooks=[stop_at(7), backstop], **NO_FILES) <= 12


@requirement("LOOP-003", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("source", ["dataset", "queue_runner", "feed_fn"])
def test_stops_when_the_input_ends(api, logdir, source):
    """When the input ends, `train` returns the last value, calls each hook's `end` and saves."""
    values, final, hooks = [1.0, 2.0, 4.0], FinalState(), []
    if source == "dataset":
        value = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(values)).get_next()
    elif source == "queue_runner":
        value = tf.train.input_producer(values, num_epochs=1, shuffle=False).dequeue()
    else:
        value, remaining = tf.placeholder(tf.float32, []), iter(values)
        hooks = [tf.train.FeedFnHook(lambda: {value: next(remaining)})]
    with tf.control_dependencies([tf.assign_add(variable("total", 0), value)]):
        train_op = counting_op()
    assert api.train(train_op, logdir, hooks=[*hooks, final]) == 30
    assert final.values.get("total") == stored_in(logdir)["total"] == 7


@requirement("LOOP-004", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("source", ["train_op", "hook", "queue_runner"])
def test_errors_reach_the_caller(api, source):
    """An error in the train op, a hook or a queue runner ends the run and reaches the caller."""
    train, broken, hooks = api.train, tf.check_numerics(tf.log(variable("w", -1)), "broken"), [stop_at(3)]
    if source == "hook":
        hooks.append(EveryStep(action=lambda context: context.session.run(broken)))
    elif source == "queue_runner":
        queue = tf.FIFOQueue(1, tf.float32)
        tf.train.add_queue_runner(tf.train.QueueRunner(queue, [queue.enqueue(broken)]))
        broken = queue.dequeue()
    with tf.control_dependencies([] if source == "hook" else [broken]):
        train_op = counting_op()
    with pytest.raises(tf.errors.InvalidArgumentError, match="broken"):
        train(train_op, hooks=hooks, **NO_FILES)


@requirement("LOOP-005", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("kept", ["save_checkpoint_secs", "save_summaries_steps"])
def test_logdir_none_needs_saving_off(api, kept):
    """`logdir=None` on the chief is a `ValueError` unless checkpoints and summaries are both off."""
    train, options = api.train, {name: value for name, value in NO_FILES.items() if name != kept}
    with pytest.raises(ValueError, match="logdir"):
        train(counting_op(), hooks=[stop_at(1)], **options)


@requirement("LOOP-006", CORE, sources.TF_CONTRIB)
def test_empty_logdir_writes_nothing(api, tmp_path, monkeypatch):
    """`logdir=""` trains and writes nothing."""
    monkeypatch.chdir(tmp_path)
    assert api.train(counting_op(), "", hooks=[stop_at(2)]) == 20
    assert os.listdir(tmp_path) == []


@requirement("LOOP-007", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("case", ["no_logdir", "local_variable"])
def test_classic_thresholds(api, logdir, case):
    """The 16×4 problem reaches a loss below 0.015 without a logdir, and with its output times a local variable."""
    if case == "no_logdir":
        assert api.train(classic_train_op(api), hooks=[stop_at(300)], **NO_FILES) < 0.015
    else:
        one = tf.Variable(1.0, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
        assert api.train(classic_train_op(api, scale=one), logdir, hooks=[stop_at(300)]) < 0.015


@requirement("LOOP-008", CORE, sources.TF_CONTRIB, quick=None)
def test_classic_warm_start(api, tmp_path):
    """One step leaves the loss above 0.5, 300 more take it below 0.02, and a new run started from there stays below."""
    first, second, losses = str(tmp_path / "first"), str(tmp_path / "second"), []
    for steps in (1, 300):
        with tf.Graph().as_default():
            losses.append(api.train(classic_train_op(api), first, hooks=[tf.train.StopAtStepHook(num_steps=steps)]))
    train_op = classic_train_op(api, problems.one_unit().with_other_start())
    assign = api.assign_from_checkpoint_fn(tf.train.latest_checkpoint(first), tf.trainable_variables())
    scaffold = tf.train.Scaffold(init_fn=lambda _, session: assign(session))
    losses.append(api.train(train_op, second, scaffold=scaffold, hooks=[stop_at(1)]))
    assert losses[0] > 0.5 and losses[1] < 0.02 and losses[2] < 0.02


@requirement("LOOP-009", CORE, sources.TF_CONTRIB, quick=None)
def test_what_each_start_initialises(api, logdir):
    """A scaffold's `init_fn` runs on a fresh start only; local variables and tables are initialised on every start."""
    seen = []
    for last_step in (2, 3):
        with tf.Graph().as_default():
            given, local = (
                tf.placeholder(tf.float32, []),
                tf.Variable(0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES], trainable=False),
            )
            saved = tf.Variable(given)
            bump = tf.assign_add(saved, 100.0)
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7.0]), 0.0)
            watch = EveryStep([tf.assign_add(saved, 1.0), tf.assign_add(local, 1.0), table.lookup(tf.constant("a"))])
            scaffold = tf.train.Scaffold(
                init_feed_dict={given: 10}, init_fn=lambda _, session, op=bump: session.run(op)
            )
            api.train(counting_op(), logdir, scaffold=scaffold, hooks=[watch, stop_at(last_step)])
            seen += watch.results
    assert seen == [[111, 1, 7], [112, 2, 7], [113, 1, 7]]


@requirement("LOOP-010", CORE, sources.TF_CONTRIB)
@table("interval last_step", [("5", 5, 14), ("off", None, 3), ("default", "default", 110)])
def test_summary_interval(api, logdir, interval, last_step):
    """Summaries are written at the first step, and about every `save_summaries_steps` from there.

    The stock hook reads the step in a race with its increment, so it may be one step early.
    """
    train_op = counting_op()
    tf.summary.scalar("tenfold", train_op)
    options = {} if interval == "default" else {"save_summaries_steps": interval}
    api.train(train_op, logdir, hooks=[stop_at(last_step)], **options)
    written = summaries_in(logdir).get("tenfold", {})
    steps, gap = [value / 10 for value in written.values()], options.get("save_summaries_steps", 100)
    assert steps[:1] == ([1] if gap else [])
    if gap:
        assert set(np.diff(steps)) <= {gap - 1, gap} and last_step - steps[-1] < gap, steps
        assert set(np.subtract(list(written), steps)) <= {0, 1}, f"The steps {steps} were logged as {list(written)}."


@requirement("LOOP-011", CORE, sources.TF_CONTRIB)
def test_scaffold_summary_and_speed(api, logdir):
    """A scaffold's `summary_op` replaces the collection's, and the speed is logged as global_step/sec."""
    tf.summary.scalar("collected", 1.0)
    scaffold = tf.train.Scaffold(summary_op=tf.summary.scalar("chosen", 2.0, collections=[]))
    api.train(counting_op(), logdir, scaffold=scaffold, hooks=[stop_at(110)])
    written = summaries_in(logdir)
    assert set(written) == {"chosen", "global_step/sec"}
    assert min(written["global_step/sec"].values()) > 0


@requirement("LOOP-012", CORE, sources.TF_CONTRIB)
def test_config_reaches_the_session(api):
    """`config` configures the session."""
    devices = []
    watch = EveryStep(action=lambda context: devices.extend(device.name for device in context.session.list_devices()))
    api.train(counting_op(), hooks=[watch, stop_at(1)], config=tf.ConfigProto(device_count={"CPU": 3}), **NO_FILES)
    assert any(name.endswith("/device:CPU:2") for name in devices)


@requirement("LOOP-013", CORE, sources.TF_CONTRIB)
def test_run_metadata_is_filled(api):
    """`run_metadata` is filled in with the trace that a hook asks for."""

    class Tracer(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs(None, options=tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE))

    metadata = tf.RunMetadata()
    api.train(counting_op(), hooks=[Tracer(), stop_at(1)], run_metadata=metadata, **NO_FILES)
    assert metadata.step_stats.dev_stats


@requirement("LOOP-014", CORE, sources.TF_CONTRIB)
def test_train_op_may_be_a_structure(api):
    """The train op may be any structure of fetches, in a graph with no global step."""
    count = tf.assign_add(variable("count", 0), 1.0)
    watch = EveryStep(count, lambda context: len(watch.results) == 3 and context.request_stop())
    assert api.train({"count": count, "more": [2 * count, tf.no_op()]}, hooks=[watch], **NO_FILES) == {
        "count": 3,
        "more": [6, None],
    }


@requirement("LOOP-015", CORE, sources.TF_CONTRIB, quick=None)
def test_train_twice_in_one_graph(api, logdir):
    """`train` may be called again in the same graph, and goes on from its checkpoint."""
    train_op = api.create_train_op(2 * variable("w", 0), sgd())
    steps = EveryStep()
    for last_step in (2, 5):
        api.train(train_op, logdir, hooks=[steps, stop_at(last_step)])
    assert len(steps.results) == 5
    assert_close(stored_in(logdir), {"w": -10, "global_step": 5}, "the checkpoint")


@requirement("LOOP-016", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("fault", ["no_global_step", "hook_class", "not_a_hook"])
def test_bad_arguments(api, logdir, fault):
    """A logdir without a global step, or a hook that is none, raises before anything is trained."""
    train, ran = api.train, []

    def attempt(hooks):
        stop = EveryStep(action=lambda context: context.request_stop())
        train(tf.py_func(lambda: ran.append(1), [], []), logdir, hooks=[*hooks, stop])

    if fault != "no_global_step":
        tf.train.create_global_step()
    with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)) as raised:
        attempt({"no_global_step": [], "hook_class": [tf.train.StopAtStepHook], "not_a_hook": ["stop"]}[fault])
    # The originals just call the hook's first method. Any other missing attribute is a crash, not a refusal.
    assert raised.type is not AttributeError or "'str' object" in str(raised.value), f"It crashed: {raised.value!r}."
    assert not ran
    with tf.Graph().as_default():
        tf.train.create_global_step()
        attempt([])
    assert ran, "It does not train with good arguments either."


@requirement("LOOP-017", CORE, sources.TF_CONTRIB)
def test_only_the_chief_initialises(api, logdir):
    """A worker that is not the chief neither initialises nor writes: it waits, for `max_wait_secs` at most."""
    train = api.train
    with pytest.raises(tf.errors.DeadlineExceededError):
        train(counting_op(), logdir, is_chief=False, hooks=[stop_at(1)], max_wait_secs=0)
    assert not os.path.exists(logdir)


@requirement("LOOP-018", CORE, sources.TF_CONTRIB)
def test_step_limit_is_exact(api):
    """A run stops exactly at `last_step`, also when a hook is what advances the step."""
    advance = counting_op()
    hook = EveryStep(action=lambda context: context.session.run(advance))
    api.train(tf.no_op(), hooks=[hook, stop_at(4)], **NO_FILES)
    assert len(hook.results) == 4


@requirement("LOOP-019", SAFETY, sources.OURS, quick=None)
def test_stuck_thread_does_not_hold_the_run(api):
    """An input thread that ignores the coordinator neither fails a finished run nor holds it up for long."""
    with stuck_thread() as hook:
        assert api.train(counting_op(), hooks=[hook, stop_at(1)], **NO_FILES) == 10


@requirement("LOOP-020", SAFETY, sources.OURS)
@table("hook", [("hook_class", tf.train.StopAtStepHook), ("not_a_hook", "stop")])
def test_bad_hook_is_named(api, hook):
    """A hook that is none is a `TypeError` or a `ValueError` that shows it."""
    train = api.train
    with pytest.raises((TypeError, ValueError), match=getattr(hook, "__name__", hook)):
        train(counting_op(), hooks=[hook, stop_at(1)], **NO_FILES)


@requirement("LOOP-021", CORE, sources.TF_CONTRIB, quick=None)
@each_variant("ending", ["finished", "failed"])
def test_graph_is_open_afterwards(target, entry, logdir, ending):
    """The graph takes new ops again once a run has ended, by an error too."""
    graphs = []

    def after_step(step):
        graphs.append(tf.get_default_graph())
        if ending == "failed":
            raise ZeroDivisionError

    with contextlib.suppress(ZeroDivisionError):
        Run(target, entry, logdir).to(2, after_step)
    assert not graphs[0].finalized


@requirement("LOOP-022", CORE, sources.TF_CONTRIB, quick=None)
def test_variable_added_between_two_calls(api):
    """Between two calls of `train`, a model may grow, if the second scaffold initialises and saves all of it."""
    api.train(counting_op(), hooks=[stop_at(1)], **NO_FILES)
    train_op, final = api.create_train_op(2 * variable("late", 0), sgd()), FinalState()
    scaffold = tf.train.Scaffold(tf.global_variables_initializer(), saver=tf.train.Saver())
    api.train(train_op, scaffold=scaffold, hooks=[stop_at(3), final], **NO_FILES)
    assert final.values["late"] == -6


@requirement("LOOP-023", CORE, sources.TF_CONTRIB, time_limit=30, quick=None)
def test_operation_timeout_holds_at_every_step(api):
    """The config's `operation_timeout_in_ms` ends a step that takes too long, however many quick ones came before."""
    train, count, watch = api.train, counting_op(), EveryStep()
    rounds = tf.where(count >= 800, 20_000_000, 0)
    slow = tf.while_loop(lambda done: done < rounds, lambda done: done + 1, [0])
    with pytest.raises(tf.errors.DeadlineExceededError):
        train(slow, hooks=[watch, stop_at(80)], config=tf.ConfigProto(operation_timeout_in_ms=2000), **NO_FILES)
    assert len(watch.results) == 79


@requirement("LOOP-024", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("kind", ["sparse", "slices"])
def test_train_op_may_hold_composite_tensors(api, logdir, kind):
    """The train op may hold whatever `Session.run` can fetch, such as a sparse tensor."""
    values = [counting_op()]
    fetch = (
        tf.SparseTensor([[0]], values, [3])
        if kind == "sparse"
        else tf.IndexedSlices(tf.stack(values), tf.constant([0]))
    )
    assert api.train({"fetch": fetch}, logdir, hooks=[stop_at(3)])["fetch"].values.tolist() == [30]


@requirement("LOOP-035", CORE, sources.TF_CONTRIB, quick=None)
def test_speed_is_in_steps_a_second(api, logdir):
    """global_step/sec is the number of steps since the last summary, over the seconds since then."""
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, variable("global_step", 1000, trainable=False, dtype=np.int64))
    ends = []
    slow = EveryStep(action=lambda context: time.sleep(0.002) or ends.append(time.perf_counter()))
    api.train(counting_op(), logdir, hooks=[slow, stop_at(1110)], save_checkpoint_secs=None)
    (speed,) = summaries_in(logdir)["global_step/sec"].values()
    assert 99 / (ends[-1] - ends[0] + 0.1) / 2 < speed < 1.05 / 0.002


@requirement("LOOP-036", CORE, sources.TF_CONTRIB)
def test_the_graphs_local_init_op_stays(api):
    """An op in the LOCAL_INIT_OP collection starts the run, and is still there afterwards."""
    local = tf.Variable(0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES], trainable=False)
    own, watch = tf.group(local.assign(5.0)), EveryStep(local)
    tf.add_to_collection(tf.GraphKeys.LOCAL_INIT_OP, own)
    api.train(counting_op(), hooks=[watch, stop_at(1)], **NO_FILES)
    assert watch.results == [5] and tf.get_collection(tf.GraphKeys.LOCAL_INIT_OP) == [own]


@requirement("LOOP-037", CORE, sources.TF_CONTRIB)
def test_feeds_for_the_local_init_op(api):
    """A scaffold's `local_init_feed_dict` feeds its `local_init_op`, where TensorFlow has that option."""
    train, fed = api.train, tf.placeholder(tf.float32, [])
    if not hasattr(tf.train.Scaffold, "local_init_feed_dict"):
        raise NotRun("this TensorFlow has no local_init_feed_dict")
    watch = EveryStep(tf.Variable(fed, collections=[tf.GraphKeys.LOCAL_VARIABLES], trainable=False))
    scaffold = tf.train.Scaffold(local_init_feed_dict={fed: 5})
    train(counting_op(), scaffold=scaffold, hooks=[watch, stop_at(1)], **NO_FILES)
    assert watch.results == [5]


@requirement("LOOP-038", SAFETY, sources.OURS)
@pytest.mark.parametrize("name", ["save_checkpoint_secs", "save_summaries_steps"])
def test_negative_interval(api, logdir, name):
    """A negative interval of checkpoints or of summaries is a `ValueError` that names it."""
    train = api.train
    with pytest.raises(ValueError, match=name):
        train(counting_op(), logdir, hooks=[stop_at(1)], **{name: -1})


@requirement("LOOP-039", CORE, sources.TF_CONTRIB, quick=None)
def test_a_start_is_marked(api, logdir):
    """Each start marks its first step for TensorBoard, which then drops what an interrupted run logged from there."""
    train_op = counting_op()
    tf.summary.scalar("tenfold", train_op)
    for last_step in (5, 8):
        api.train(train_op, logdir, hooks=[stop_at(last_step)])
    # The stock hook reads the step in a race with its increment.
    assert np.allclose(start_marks_in(logdir), [1.5, 6.5], atol=0.5)


@requirement("LOOP-040", SAFETY, sources.OURS, quick=None)
def test_summaries_before_a_failure_are_kept(api, logdir):
    """The summaries of the steps before an error are on disk when the error reaches the caller."""
    train_op = counting_op()
    tf.summary.scalar("tenfold", train_op)
    failing = EveryStep(action=lambda context: 1 / (3 - len(failing.results)))
    with pytest.raises(ZeroDivisionError):
        api.train(train_op, logdir, hooks=[failing], save_summaries_steps=1)
    assert {10, 20} <= set(summaries_in(logdir).get("tenfold", {}).values())
