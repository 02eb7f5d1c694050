"""`slim.learning`."""

import functools
import json
import os
import re
import threading
import time

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import SessionInterface

from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import (
    events_in,
    initialized_session,
    no_warning,
    sgd,
    state_of,
    stored_in,
    summaries_in,
    tensorflow_log,
    variable,
    warning_from,
)
from trainspec.suite.api.isolation import free_addresses, isolated
from trainspec.suite.api.tables import table


@pytest.fixture
def learning(api):
    return api.slim.learning


@pytest.fixture
def train(learning):
    """With nothing timed. The original saves in a thread, which may name an early checkpoint as the last."""
    return functools.partial(learning.train, save_interval_secs=0, save_summaries_secs=0)


def descent(learning, slope=1.0, **options):
    """Each step takes the slope from the weight, which is also the loss."""
    weight = variable("weight", 0)
    tf.summary.scalar("level", weight)
    return learning.create_train_op(slope * weight, sgd(), **options)


def slow_descent(learning, slope=1.0):
    return descent(learning, tf.py_func(lambda value: time.sleep(0.05) or value, [slope], tf.float32))


def weight_and_step(logdir):
    stored = stored_in(logdir)
    return stored["weight"], stored["global_step"]


@requirement("SLIM-001", CORE, sources.TF_CONTRIB)
@table(
    "options expected",
    [
        ("plain", {}, [-3, -4]),
        ("off", {"clip_gradient_norm": 0, "gradient_multipliers": {}}, [-3, -4]),
        ("negative", {"clip_gradient_norm": -1}, [-3, -4]),
        ("clipped", {"clip_gradient_norm": 2.5}, [-1.5, -2]),
        ("clipped_below_1", {"clip_gradient_norm": 0.5}, [-0.3, -0.4]),
        ("multiplied", {"gradient_multipliers": {"weight": 4.0}}, [-12, -16]),
        ("multiplied_then_clipped", {"gradient_multipliers": {"weight": 4.0}, "clip_gradient_norm": 10}, [-6, -8]),
    ],
)
def test_train_op(learning, options, expected):
    """`create_train_op` multiplies gradients and then clips them. A limit of 0 clips nothing."""
    train_op = learning.create_train_op(tf.reduce_sum(variable("weight", [0, 0]) * [3, 4]), sgd(), **options)
    with initialized_session() as session:
        session.run(train_op)
        assert_close(state_of(session), {"weight": expected, "global_step": 1})


@requirement("SLIM-002", CORE, sources.TF_CONTRIB)
def test_train_op_passes_options_on(learning):
    """The step, the update ops, the variables, the summaries and the guard are as in the other `create_train_op`."""
    counter, left, own_step = (variable(name, 0, dtype="int64") for name in ("counter", "left", "own"))
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, left.assign_add(1))
    trained, kept = variable("trained", 0), variable("kept", 0)
    options = {"update_ops": [counter.assign_add(5)], "variables_to_train": [trained], "summarize_gradients": True}
    train_op = learning.create_train_op(trained + kept + float("inf"), sgd(), own_step, check_numerics=False, **options)
    with initialized_session() as session:
        session.run(train_op)
        assert state_of(session) == {"counter": 5, "left": 0, "own": 1, "trained": -1, "kept": 0}
    assert len(tf.get_collection(tf.GraphKeys.SUMMARIES)) == 2


@requirement("SLIM-003", CORE, sources.TF_CONTRIB)
def test_gradient_summaries(learning):
    """`add_gradients_summaries` tags them NAME/gradient and NAME/gradient_norm."""
    summaries = learning.add_gradients_summaries([(tf.constant([3.0, 4.0]), variable("weight", [0, 0]))])
    with initialized_session() as session:
        values = tf.Summary.FromString(session.run(tf.summary.merge(summaries))).value
    assert {value.tag: value.simple_value for value in values} == {"weight/gradient": 0, "weight/gradient_norm": 5}


@requirement("SLIM-004", CORE, sources.TF_CONTRIB, quick=None)
def test_trains_and_resumes(learning, train, logdir):
    """`number_of_steps` is a total across resumes. The last step is saved, also with the intervals at 0."""
    for steps in (3, 5):
        with tf.Graph().as_default() as graph:
            train_op = descent(learning)
        loss = train(train_op, logdir, graph=graph, number_of_steps=steps)
        assert weight_and_step(logdir) == (-steps, steps) and loss in (1 - steps, -steps)


@requirement("SLIM-005", CORE, sources.TF_CONTRIB)
def test_ends_with_the_input(learning, train, logdir):
    """Without `number_of_steps` it trains until the input ends, and saves."""
    slope = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([1.0, 2.0, 4.0])).get_next()
    train(descent(learning, slope), logdir)
    assert weight_and_step(logdir) == (-7, 3)


@requirement("SLIM-006", CORE, sources.TF_CONTRIB, quick=None)
def test_initialisers(learning, train, logdir):
    """`init_op`, with its feeds, and then `init_fn` start a new run and no resumed one. `local_init_op` starts both."""
    slope = tf.get_variable("slope", initializer=1.0, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    train_op, (weight,), start = descent(learning, slope), tf.trainable_variables(), tf.placeholder(tf.float32, [])
    double = weight.assign(2 * weight)
    options = {
        "init_op": tf.group(weight.assign(start), tf.train.get_global_step().initializer),
        "init_feed_dict": {start: 50},
        "init_fn": lambda session: session.run(double),
        "local_init_op": slope.assign(10),
    }
    for steps in (1, 3):
        train(train_op, logdir, number_of_steps=steps, **options)
        tf.get_default_graph()._unsafe_unfinalize()
    assert weight_and_step(logdir) == (70, 3)


@requirement("SLIM-007", CORE, sources.TF_CONTRIB)
def test_nothing_initialises(learning, train, logdir):
    """`init_op=None` initialises nothing, which is an error if there is no checkpoint."""
    train_op = descent(learning)
    with pytest.raises(RuntimeError):
        train(train_op, logdir, init_op=None, number_of_steps=1)


@requirement("SLIM-008", CORE, sources.TF_CONTRIB)
def test_own_step(learning, train, logdir):
    """`train_step_fn` takes each step, in the wrapped session, and its results are the loss and when to stop."""
    slope, seen = tf.placeholder(tf.float32, []), []

    class Wrapper(SessionInterface):
        graph = tf.get_default_graph()

        def __init__(self, session):
            self.run = session.run

    def step(session, train_op, global_step, kwargs):
        session.run(train_op, {slope: kwargs["slope"]})
        seen.append((type(session), session.run(global_step)))
        return "loss", len(seen) == 3

    options = {"train_step_fn": step, "train_step_kwargs": {"slope": 2}, "session_wrapper": Wrapper}
    assert train(descent(learning, slope), logdir, **options) == "loss"
    assert seen == [(Wrapper, 1), (Wrapper, 2), (Wrapper, 3)] and weight_and_step(logdir) == (-6, 3)


@requirement("SLIM-009", CORE, sources.TF_CONTRIB)
def test_own_step_on_the_usual_one(learning, train, logdir):
    """A `train_step_fn` can hand its arguments on to `train_step`, which stops at `number_of_steps`."""
    stops = []

    def step(*arguments):
        loss, should_stop = learning.train_step(*arguments)
        stops.append(bool(should_stop))
        return loss, should_stop

    train(descent(learning), logdir, train_step_fn=step, number_of_steps=3)
    assert stops == [False, False, True] and weight_and_step(logdir) == (-3, 3)


@requirement("SLIM-010", CORE, sources.TF_CONTRIB)
def test_traces(learning, train, logdir):
    """`trace_every_n_steps` writes a timeline of every so-manyth step."""
    train(descent(learning), logdir, number_of_steps=7, trace_every_n_steps=3)
    names = [name for name in os.listdir(logdir) if name.startswith("tf_trace-")]
    assert len(names) == 3
    with open(os.path.join(logdir, names[0])) as file:
        assert json.load(file)["traceEvents"]


@requirement("SLIM-011", CORE, sources.TF_CONTRIB)
@table("every lines", [("each_third", 3, 2), ("never", 0, 0), ("negative", -1, 0)])
def test_logs(learning, train, every, lines):
    """The loss is logged every `log_every_n_steps`, through TensorFlow's logger. No logdir is needed."""
    with tensorflow_log() as logged:
        train(descent(learning), None, number_of_steps=7, log_every_n_steps=every)
    assert sum("loss = " in line for line in logged) == lines


@requirement("SLIM-012", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("way", ["usual", "own_op", "own_writer", "own_step", "no_op", "no_writer"])
def test_summaries(learning, train, logdir, way):
    """Summaries are written every `save_summaries_secs`: those of `summary_op`, with `summary_writer`. None is off."""
    train_op, elsewhere = slow_descent(learning), f"{logdir}-own"
    options = {
        "own_op": lambda: {"summary_op": tf.summary.scalar("own", 1.0)},
        "own_writer": lambda: {"summary_writer": tf.summary.FileWriter(elsewhere)},
        "own_step": lambda: {"train_step_fn": lambda *arguments: learning.train_step(*arguments)},
        "no_op": lambda: {"summary_op": None},
        "no_writer": lambda: {"summary_writer": None},
    }.get(way, dict)()
    train(train_op, logdir, number_of_steps=8, save_summaries_secs=0.01, **options)
    written = summaries_in(elsewhere if way == "own_writer" else logdir)
    expected = {"own_op": {"own"}, "no_op": set(), "no_writer": set()}.get(way, {"level"})
    assert {tag for tag, values in written.items() if len(values) > 1} - {"global_step/sec"} == expected


@requirement("SLIM-013", CORE, sources.TF_CONTRIB)
def test_own_saver_step_and_config(learning, train, logdir):
    """`saver` writes the checkpoints, `global_step` counts and numbers them, and `session_config` is the session's."""
    counter = variable("counter", 10, trainable=False, dtype="int64")
    with tf.device("/cpu:1"):
        train_op = descent(learning, global_step=counter)
    options = {"saver": tf.train.Saver({"renamed": counter}), "session_config": tf.ConfigProto(device_count={"CPU": 2})}
    train(train_op, logdir, global_step=counter, number_of_steps=12, **options)
    assert stored_in(logdir) == {"renamed": 12} and tf.train.latest_checkpoint(logdir).endswith("-12")


@requirement("SLIM-014", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("name", ["train_op", "summary_op", "saver", "trace", "no_steps", "not_sync", "delay"])
def test_refusals(learning, train, name):
    """What needs a logdir without one, a limit of 0 steps, and a wrong or delayed `sync_optimizer` are refused."""
    options = {"train_op": descent(learning), "logdir": None, "number_of_steps": 1}
    replicas = tf.train.SyncReplicasOptimizer(sgd(), 1)
    if name == "delay":  # Or the optimizer itself would raise, for having no update.
        options["train_op"] = learning.create_train_op(1.0 * variable("synchronous", 0), replicas)
    options.update(
        {
            "train_op": {"train_op": None},
            "summary_op": {"summary_op": tf.summary.merge_all()},
            "saver": {"saver": tf.train.Saver()},
            "trace": {"trace_every_n_steps": 1},
            "no_steps": {"number_of_steps": 0},
            "not_sync": {"sync_optimizer": [sgd()]},
            "delay": {"sync_optimizer": replicas, "startup_delay_steps": 1},
        }[name]
    )
    with pytest.raises(ValueError):
        train(**options)


@requirement("SLIM-015", SAFETY, sources.OURS, quick=None)
def test_finished_run_trains_nothing(learning, train, logdir):
    """A run that has reached `number_of_steps` takes no further step when it is started again."""
    for _ in range(2):
        with tf.Graph().as_default():
            train(descent(learning), logdir, number_of_steps=2)
    assert weight_and_step(logdir) == (-2, 2)


@requirement("SLIM-016", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("way", ["usual", "traced", "wrapped", "handed_on"])
def test_summaries_use_up_no_input(learning, train, logdir, way):
    """Summaries of the batch take none from training, as long as `train_step` takes the steps."""
    slope = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([1.0] * 6)).get_next()
    tf.summary.scalar("slope", slope)
    options = {
        "traced": {"trace_every_n_steps": 100},
        "wrapped": {"session_wrapper": lambda session: session},
        "handed_on": {"train_step_fn": lambda *arguments: learning.train_step(*arguments)},
    }
    train(slow_descent(learning, slope), logdir, save_summaries_secs=0.01, **options.get(way, {}))
    assert weight_and_step(logdir) == (-6, 6) and len(summaries_in(logdir)["slope"]) > 1


@requirement("SLIM-017", SAFETY, sources.OURS, time_limit=30, quick=None)
def test_synchronous(learning, train, logdir):
    """With `sync_optimizer`, it sets up the optimizer's queues, makes exactly the steps asked for, and ends at once."""
    optimizer = tf.train.SyncReplicasOptimizer(sgd(), 1)
    with tf.control_dependencies([learning.create_train_op(1.0 * variable("weight", 0), optimizer)]):
        # By the end of a step, the optimizer's thread is waiting for the next gradient.
        train_op = tf.py_func(lambda: time.sleep(0.2) or 0.0, [], tf.float64)
    train(train_op, logdir, number_of_steps=4, sync_optimizer=optimizer)
    assert weight_and_step(logdir) == (-4, 4)


@requirement("SLIM-018", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("stepping", ["built_in", "own"])
def test_new_run_takes_a_step(learning, train, logdir, stepping):
    """A new run whose `init_fn` brings the global step past `number_of_steps` takes one step, and returns its loss."""
    train_op, jump = descent(learning), tf.train.get_global_step().assign(30)
    own = {"train_step_fn": lambda *given: learning.train_step(*given)} if stepping == "own" else {}
    loss = train(train_op, logdir, number_of_steps=2, init_fn=lambda session: session.run(jump), **own)
    assert weight_and_step(logdir) == (-1, 31) and loss in (0, -1)


@requirement("SLIM-019", CORE, sources.TF_CONTRIB, quick=None)
def test_saves_by_the_clock(learning, train, logdir):
    """Checkpoints are written every `save_interval_secs`."""
    train(
        slow_descent(learning), logdir, number_of_steps=8, save_interval_secs=0.01, saver=tf.train.Saver(max_to_keep=0)
    )
    assert sum(name.endswith(".index") for name in os.listdir(logdir)) > 2


@requirement("SLIM-020", CORE, sources.TF_CONTRIB)
@pytest.mark.parametrize("way", ["unchecked", "by_local_init_op"])
def test_variable_that_init_op_leaves_out(learning, train, way):
    """A variable may be left to `local_init_op`, or with `ready_op=None`, stay without a value."""
    train_op, init_op, spare = descent(learning), tf.global_variables_initializer(), variable("spare", 0)
    options = {"ready_op": None} if way == "unchecked" else {"local_init_op": spare.initializer}
    assert train(train_op, None, number_of_steps=2, init_op=init_op, **options) in (-1, -2)


def other_worker(target, logdir):
    """The chief moves the global step to 5 half a second after the worker has started."""
    learning = target.api.slim.learning
    with tf.Graph().as_default(), tf.device("/job:worker"):
        master = tf.distribute.Server({"worker": free_addresses(1)}).target
        train_op, chief = descent(learning), tf.Session(master)
        chief.run(tf.global_variables_initializer())
        later = threading.Timer(0.5, chief.run, [tf.train.get_global_step().assign(5)])
        later.start()
        learning.train(train_op, logdir, master=master, is_chief=False, startup_delay_steps=5, number_of_steps=7)
        later.join()
        return state_of(chief)


@requirement("SLIM-021", CORE, sources.TF_CONTRIB, time_limit=120, quick=None)
@pytest.mark.usefixtures("learning")
def test_other_worker(target, logdir):
    """A worker that is not the chief joins the model at `master` after `startup_delay_steps`, and saves nothing."""
    assert isolated(other_worker, target, logdir) == {"weight": -2, "global_step": 7}
    assert not tf.train.latest_checkpoint(logdir)


@requirement("SLIM-022", CORE, sources.TF_CONTRIB)
def test_train_step_traces_without_a_writer(learning, tmp_path):
    """`train_step` writes a trace with no summary writer, and refuses to trace with no logdir."""
    train_op, step, signals = descent(learning), tf.train.get_global_step(), {"should_trace": tf.constant(True)}
    with initialized_session() as session:
        with pytest.raises(ValueError, match="logdir"):
            learning.train_step(session, train_op, step, signals)
        learning.train_step(session, train_op, step, {**signals, "logdir": str(tmp_path)})
    # The original reads the step while it is being counted.
    assert os.listdir(tmp_path) in (["tf_trace-0.json"], ["tf_trace-1.json"])


def handed_on(learning):
    return {"train_step_fn": lambda *arguments: learning.train_step(*arguments)}


@requirement("SLIM-023", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("stepping", ["built_in", "own"])
@table(
    "options steps",
    [("default", {}, 6), ("each_third", {"log_every_n_steps": 3}, 2), ("never", {"log_every_n_steps": 0}, 0)],
)
def test_log_lines(learning, train, stepping, options, steps):
    """A line of the log has the step, the loss to four places and the step's time, also under a `train_step_fn`."""
    train_op, own = slow_descent(learning), handed_on(learning) if stepping == "own" else {}
    started = time.monotonic()
    with tensorflow_log() as logged:
        train(train_op, None, number_of_steps=6, **options, **own)
    lines = [line for line in logged if "loss = " in line]
    found = [re.fullmatch(r"global step \d: loss = -?\d\.0000 \((\d+\.\d{3}) sec/step\)", line) for line in lines]
    assert len(found) == steps and all(found), lines
    assert all(0.04 < float(each[1]) < time.monotonic() - started for each in found)


@requirement("SLIM-024", CORE, sources.TF_CONTRIB, quick=None)
def test_own_signals_decide(learning, train, logdir):
    """With `train_step_kwargs` of the caller's, their `should_stop` ends the run, and `number_of_steps` does not."""
    for last_step in (3, 5):
        with tf.Graph().as_default():
            train_op = descent(learning)
            signals = {"should_stop": tf.train.get_global_step() >= last_step}
            train(train_op, logdir, train_step_kwargs=signals, number_of_steps=2)
        assert weight_and_step(logdir) == (-last_step, last_step)


@requirement("SLIM-025", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("folder", ["logdir", "own_writer"])
def test_traces_reach_tensorboard(learning, train, logdir, folder):
    """A trace is also written for TensorBoard, with `summary_writer` if there is one, and has the step's timings."""
    place = logdir if folder == "logdir" else f"{logdir}-own"
    options = {} if folder == "logdir" else {"summary_writer": tf.summary.FileWriter(place)}
    train(descent(learning), logdir, number_of_steps=4, trace_every_n_steps=3, **options)
    traces = [event.tagged_run_metadata for event in events_in(place) if event.HasField("tagged_run_metadata")]
    assert len(traces) == 2 and all(tf.RunMetadata.FromString(one.run_metadata).step_stats.dev_stats for one in traces)


@requirement("SLIM-026", CORE, sources.TF_CONTRIB, quick=None)
def test_the_graph_keeps_its_global_step(learning, train):
    """Counting in another `global_step` leaves the graph's own as it was. A run may be one step long."""
    usual, counter = tf.train.get_or_create_global_step(), variable("counter", 0, trainable=False, dtype="int64")
    loss = train(descent(learning, global_step=counter), None, global_step=counter, number_of_steps=1)
    assert loss in (0, -1) and tf.train.get_global_step() is usual


@requirement("SLIM-027", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("stepping", ["built_in", "own"])
@pytest.mark.parametrize("secs", [0, 600])
def test_nothing_is_written_before_it_is_due(learning, train, logdir, secs, stepping):
    """Within `save_summaries_secs` and `save_interval_secs`, only the first of each is written. At 0, no summary is."""
    options = {
        "save_summaries_secs": secs,
        "save_interval_secs": secs,
        **(handed_on(learning) if stepping == "own" else {}),
    }
    train(slow_descent(learning), logdir, number_of_steps=4, saver=tf.train.Saver(max_to_keep=0), **options)
    assert len(summaries_in(logdir).get("level", {})) <= bool(secs)
    assert sum(name.endswith(".index") for name in os.listdir(logdir)) <= 2


@requirement("SLIM-028", SAFETY, sources.OURS, quick=None)
def test_intervals_are_checked(learning, train, logdir):
    """A negative interval of summaries, checkpoints or traces is a `ValueError` that names it."""
    train_op = descent(learning)
    for name in ("trace_every_n_steps", "save_summaries_secs", "save_interval_secs"):
        with pytest.raises(ValueError, match=name):
            train(train_op, logdir, number_of_steps=1, **{name: -1})


@requirement("SLIM-029", SAFETY, sources.OURS, quick=None)
def test_a_count_that_is_loaded_is_named(learning, train):
    """A new run whose `init_fn` brings the global step to its limit draws a warning, which blames the call."""
    train_op, jump = descent(learning), tf.train.get_global_step().assign(30)
    with warning_from(__file__, "starts at global step 30"):
        train(train_op, None, number_of_steps=2, init_fn=lambda session: session.run(jump))
    with no_warning("starts at global step"):
        train(train_op, None, number_of_steps=32, init_fn=lambda session: session.run(jump))
