"""Whole GAN runs: the schedules and gan_train."""

import io
import itertools
import logging
import os
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.api.gan_support import (
    FLOAT32,
    FULL_LOSS,
    CallableObject,
    Gan,
    assert_trained,
    constant_batch,
    hooks_fn,
    numbered_batches,
    streamed,
)
from trainspec.suite.api.helpers import (
    NO_FILES,
    EveryStep,
    FinalState,
    Terminal,
    initialized_session,
    pause,
    sgd,
    state_of,
    stop_at,
    stored_in,
    summaries_in,
    variable,
)
from trainspec.suite.api.tables import table
from trainspec_fixtures import gans
from trainspec_fixtures.gans import KINDS


def run(api, ops, iterations, hooks=(), **options):
    """Every variable after gan_train."""
    final = FinalState()
    api.gan_train(ops, **{**NO_FILES, **options}, hooks=[*hooks, stop_at(iterations), final])
    return final.values


RUNS = [
    *(("gan", "sequential", steps) for steps in [(1, 3), (2, 1), (0, 2)]),
    *(("gan", "joint", steps) for steps in [(2, 3), (3, 1), (1, 0)]),
    *((kind, "sequential", (1, 2)) for kind in ("infogan", "cyclegan")),
    *((kind, "joint", (2, 1)) for kind in ("acgan", "cyclegan", "stargan")),
]


@requirement("GANTRAIN-001", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize(("kind", "schedule", "steps"), RUNS, ids=[f"{k}-{s}-{g}g{d}d" for k, s, (g, d) in RUNS])
def test_runs_follow_the_oracle(api, kind, schedule, steps):
    """Sequential hooks run g generator steps and then d discriminator steps; joint hooks run min(g, d) together first.

    Every step takes a batch of its own, and a joint step takes one for both networks.
    """
    regularized = kind != "stargan"
    gan = Gan(api, kind, streamed(numbered_batches()), regularized=regularized, wrap=CallableObject)
    state = run(api, gan.race_free_train_ops(), 2, get_hooks_fn=hooks_fn(api, schedule, steps))
    assert_trained(state, kind, getattr(oracle, schedule)(*steps) * 2, numbered_batches(), regularized=regularized)
    assert state["global_step"] == 2


@requirement("GANTRAIN-002", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("schedule", ["gan_train", "sequential", "joint"])
def test_default_is_one_step_each(api, schedule):
    """By default an iteration is one step of each network in turn, and gan_train returns the step as a scalar."""
    options = {} if schedule == "gan_train" else {"get_hooks_fn": getattr(api, f"get_{schedule}_train_hooks")()}
    final, ops = FinalState(), Gan(api).race_free_train_ops()
    returned = api.gan_train(ops, **NO_FILES, hooks=[tf.train.StopAtStepHook(num_steps=2), final], **options)
    assert np.isscalar(returned) and returned == 2
    assert_trained(final.values, "gan", (oracle.joint if schedule == "joint" else oracle.sequential)(1, 1) * 2)


@requirement("GANTRAIN-003", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", KINDS)
def test_patch_discriminators(api, evaluate, kind):
    """A discriminator may return a grid of logits, whose losses are averaged."""
    gan = Gan(api, kind, patches=True)
    # The penalty's slope is that of the grid's sum, which is four times the single logit's.
    loss = gan.loss(**FULL_LOSS[kind], gradient_penalty_target=4.0)
    expected = oracle.losses(kind, gans.initial_weights(kind), gans.batch(), **FULL_LOSS[kind])
    assert_close(evaluate(gan.by_scope(loss)), expected, "the loss", FLOAT32)
    if kind == "gan":
        assert_trained(run(api, gan.train_ops(loss=loss), 2), kind, oracle.sequential(1, 1) * 2)


@requirement("GANTRAIN-004", SAFETY, sources.OURS)
@pytest.mark.parametrize("late", ["generator", "discriminator"])
def test_joint_gradients_come_first(api, late, resource):
    """In a joint step both gradients are taken before either update, however long one of them takes."""
    model = Gan(api).model
    ours, theirs = variable("ours", 1.0, resource), variable("theirs", 2.0, resource)
    with tf.control_dependencies([pause(0.5)]):
        slow_loss = ours * theirs.read_value()
    order = 1 if late == "generator" else -1
    (generator, discriminator), losses = [ours, theirs][::order], [slow_loss, 3 * theirs][::order]
    model = model._replace(generator_variables=[generator], discriminator_variables=[discriminator])
    ops = api.gan_train_ops(model, api.GANLoss(*losses), sgd(), sgd())
    config = tf.ConfigProto(inter_op_parallelism_threads=4, use_per_session_threads=True)
    state = run(api, ops, 1, get_hooks_fn=api.get_joint_train_hooks(), config=config)
    assert_close([state["ours"], state["theirs"]], [1 - 2, 2 - 3], "the weights")


@requirement("GANTRAIN-005", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("schedule", ["sequential", "joint"])
def test_feeds_reach_the_train_ops(api, schedule):
    """What a FeedFnHook feeds reaches every train op of that iteration."""
    default = constant_batch(gans.batch(99))
    data = gans.Batch(*(tf.placeholder_with_default(part, part.shape) for part in default))
    batches = numbered_batches()
    feeder = tf.train.FeedFnHook(lambda: dict(zip(data, next(batches))))
    state = run(api, Gan(api, data=data).train_ops(), 2, [feeder], get_hooks_fn=hooks_fn(api, schedule, (1, 2)))
    iteration = getattr(oracle, schedule)(1, 2)
    assert_trained(state, "gan", iteration * 2, (gans.batch(number) for number in range(2) for _ in iteration))


@requirement("GANTRAIN-006", SAFETY, sources.OURS)
@pytest.mark.parametrize("schedule", ["sequential", "joint"])
def test_summaries_change_nothing(api, logdir, schedule):
    """Summaries use up no batch: they show the losses that training saw."""
    ops = Gan(api, data=streamed(numbered_batches())).train_ops()
    state = run(api, ops, 3, get_hooks_fn=hooks_fn(api, schedule, (2, 1)), logdir=logdir, save_summaries_steps=1)
    assert_trained(state, "gan", getattr(oracle, schedule)(2, 1) * 3, numbered_batches())
    logged = summaries_in(logdir)["generator_lsq_loss"]
    first = oracle.losses("gan", gans.initial_weights("gan"), gans.batch(), **FULL_LOSS["gan"])["Generator"]
    assert sorted(logged) == [1, 2, 3]
    assert_close(logged[1], first, "the first summary", FLOAT32)


@requirement("GANTRAIN-007", CORE, sources.TF_GAN, quick=None)
def test_resume(api, logdir):
    """gan_train saves to its logdir, and a second call carries on from there."""
    for last in (2, 3):
        with tf.Graph().as_default():
            options = {"get_hooks_fn": hooks_fn(api, "sequential", (1, 2)), "hooks": [stop_at(last)]}
            assert api.gan_train(Gan(api).train_ops(), logdir, **options) == last
    assert_trained(stored_in(logdir), "gan", oracle.sequential(1, 2) * 3)
    assert "generator_lsq_loss" in summaries_in(logdir)


@requirement("GANTRAIN-008", SAFETY, sources.OURS, quick=None)
def test_finished_run_stays_finished(api, logdir):
    """Run again after its last step, gan_train trains nothing and returns that step."""
    for _ in range(2):
        with tf.Graph().as_default():
            assert api.gan_train(counting_ops(api), logdir, hooks=[stop_at(2)]) == 2
    assert stored_in(logdir)["count"] == 22


def counting_ops(api):
    """Train ops that add 1 and 10 to the variable `count`."""
    count = variable("count", 0.0)
    tf.summary.scalar("counted", count)
    increment = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    return api.GANTrainOps(tf.assign_add(count, 1.0), tf.assign_add(count, 10.0), increment)


@requirement("GANTRAIN-009", CORE, sources.TF_GAN)
def test_loop_options_are_passed_on(api):
    """gan_train honours scaffold, chief_only_hooks and config, and runs the train ops' own hooks."""
    ops, devices = counting_ops(api), []
    start = tf.assign(tf.trainable_variables()[0], 100.0)
    own, chief = EveryStep(), EveryStep(action=lambda context: devices.append(context.session.list_devices()))
    state = run(
        api,
        ops._replace(train_hooks=[own]),
        2,
        scaffold=tf.train.Scaffold(init_fn=lambda _, session: session.run(start)),
        chief_only_hooks=[chief],
        config=tf.ConfigProto(device_count={"CPU": 3}),
    )
    assert state["count"] == 122
    assert len(own.results) == len(chief.results) == 2
    assert sum(device.device_type == "CPU" for device in devices[0]) == 3


@requirement("GANTRAIN-010", CORE, sources.TF_GAN)
@pytest.mark.parametrize("saved", ["summaries", "checkpoints"])
def test_what_is_saved(api, logdir, saved):
    """Checkpoints and summaries each have their own switch, and either needs a logdir."""
    options = {"save_summaries_steps": 3} if saved == "summaries" else {"save_checkpoint_secs": 600}
    ops = counting_ops(api)
    with pytest.raises(ValueError):
        run(api, ops, 1, **options)
    run(api, ops, 8, logdir=logdir, **options)
    assert any(name.endswith(".index") for name in os.listdir(logdir)) == (saved == "checkpoints")
    # TensorFlow's summary hook reads the step in a race with its increment, and so may write a step early or late.
    assert len(summaries_in(logdir).get("counted", ())) in ((2, 3, 4) if saved == "summaries" else (0,))


@requirement("GANTRAIN-011", CORE, sources.TF_GAN, quick=None)
@table("steps", [("default", None), ("2g3d", (2, 3))])
def test_train_step_function(api, steps):
    """The function from get_sequential_train_steps runs one iteration and returns its summed loss and should_stop."""
    train_step = api.get_sequential_train_steps(*([api.GANTrainSteps(*steps)] if steps else []))
    ops, step = Gan(api).train_ops(), tf.train.get_global_step()
    iteration = oracle.sequential(*steps or (1, 1))
    weights, total = gans.initial_weights("gan"), 0
    for roles in iteration:
        total += oracle.losses("gan", weights, gans.batch(), **FULL_LOSS["gan"])[roles[0]]
        weights = oracle.trained("gan", [roles], [gans.batch()], weights, **FULL_LOSS["gan"])
    with initialized_session() as session:
        loss, stop = train_step(session, ops, step, {})
        assert_close(loss, total, "the summed loss", FLOAT32)
        stops = [train_step(session, ops, step, {"should_stop": step >= 3})[1] for _ in range(2)]
        assert [stop, *stops] == [False, False, True]
        assert_trained(state_of(session), "gan", iteration * 3)


@requirement("GANTRAIN-012", CORE, sources.TF_GAN)
@table("should_log", [("on", True), ("off", False)])
def test_train_step_function_logs(api, caplog, should_log):
    """The train step function logs the loss when should_log is true."""
    train_step, ops = api.get_sequential_train_steps(), counting_ops(api)
    with initialized_session() as session, caplog.at_level(logging.INFO, "tensorflow"):
        logger = logging.getLogger("tensorflow")
        logger.addHandler(caplog.handler)
        try:
            train_step(session, ops, tf.train.get_global_step(), {"should_log": tf.constant(should_log)})
        finally:
            logger.removeHandler(caplog.handler)
    assert ("loss" in caplog.text) == should_log


@requirement("GANTRAIN-013", CORE, sources.TF_GAN, quick=None)
@table("schedule count", [("sequential", "sequential", 2), ("joint", "joint", 3)])
def test_hooks_work_in_a_monitored_session(api, schedule, count):
    """The schedules' hooks, two sequential or three joint ones, also work in TensorFlow's own MonitoredSession."""
    ops = Gan(api).race_free_train_ops()
    hooks, final = hooks_fn(api, schedule, (2, 1))(ops), FinalState()
    assert len(hooks) == count and all(isinstance(hook, api.RunTrainOpsHook) for hook in hooks)
    with tf.train.MonitoredSession(hooks=[*hooks, final]) as session:
        session.run(ops.global_step_inc_op)
    assert_trained(final.values, "gan", getattr(oracle, schedule)(2, 1))


@requirement("GANTRAIN-014", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("kind", KINDS)
def test_float64(api, evaluate, kind):
    """Every kind of GAN works in float64, on ref variables too."""
    gan = Gan(api, kind, constant_batch(gans.batch(), np.float64), resource=False)
    options, tolerance = {**FULL_LOSS[kind], "gradient_penalty_weight": 0.5}, TOLERANCES["float64"]
    losses = evaluate(gan.by_scope(gan.loss(**options)))
    assert {loss.dtype.name for loss in losses.values()} == {"float64"}
    assert_close(losses, oracle.losses(kind, gans.initial_weights(kind), gans.batch(), **options), "loss", tolerance)
    if kind == "gan":
        assert_trained(run(api, gan.train_ops(), 2), kind, oracle.sequential(1, 1) * 2, tolerance=tolerance)


@requirement("GANTRAIN-015", SAFETY, sources.OURS)
@table("steps", [("negative", (-1, 1)), ("fraction", (1, 1.5))])
@pytest.mark.parametrize("name", ["sequential_train_hooks", "joint_train_hooks", "sequential_train_steps"])
def test_step_counts_are_checked(api, name, steps):
    """A step count that is negative or no whole number is a ValueError at once."""
    schedule, steps = getattr(api, f"get_{name}"), api.GANTrainSteps(*steps)
    with pytest.raises(ValueError):
        schedule(steps)


@requirement("GANTRAIN-016", CORE, sources.TF_GAN, quick=None)
def test_sparse_gradients_in_a_joint_step(api):
    """A joint step trains a network that looks up embeddings, repeated rows included."""
    table, scale = variable("table", [1.0, 2.0, 3.0]), variable("scale", 2.0)
    model = Gan(api).model._replace(generator_variables=[table], discriminator_variables=[scale])
    loss = api.GANLoss(tf.reduce_sum(tf.square(tf.gather(table, [0, 2, 0]))), tf.square(scale))
    ops = api.gan_train_ops(model, loss, sgd(0.1), sgd(0.1))
    state = run(api, ops, 2, get_hooks_fn=api.get_joint_train_hooks())
    assert_close([*state["table"], state["scale"]], [0.6**2, 2, 3 * 0.8**2, 2 * 0.8**2], "the weights")


@requirement("GANTRAIN-017", CORE, sources.TF_GAN, quick=None)
def test_training_ends_with_the_input(api):
    """gan_train returns the number of whole iterations when the input runs out."""
    ops = Gan(api, data=streamed(itertools.islice(numbered_batches(), 5))).train_ops()
    assert api.gan_train(ops, **NO_FILES, hooks=[stop_at(9)]) == 2


@requirement("GANTRAIN-018", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["terminal", "own_last_step", "pipe"])
def test_progress(api, monkeypatch, case):
    """A ProgressHook shows the step, the last step and both losses on a terminal, and is silent elsewhere."""
    hook = api.ProgressHook(**({"last_step": 7} if case == "own_last_step" else {}))
    stream = io.StringIO() if case == "pipe" else Terminal()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size((120, 24)))
    assert run(api, counting_ops(api), 3, [hook])["count"] == 33
    shown = stream.getvalue()
    if case == "pipe":
        assert "3/3" not in shown
    else:
        assert ("3/7" if case == "own_last_step" else "3/3") in shown and "23, 33" in shown
        assert shown.endswith("\n"), "The bar was not closed."


@requirement("GANTRAIN-019", CORE, sources.TF_GAN, quick=None)
def test_default_summary_interval(api, logdir):
    """By default gan_train writes summaries every 100 steps. The stock hook's race may make one a step early."""
    ops = counting_ops(api)
    tf.summary.scalar("iteration", ops.global_step_inc_op)
    api.gan_train(ops, logdir, hooks=[stop_at(103)])
    assert sorted(summaries_in(logdir)["iteration"].values()) in ([1, 100], [1, 101])


@requirement("GANTRAIN-020", SAFETY, sources.OURS, quick=None)
def test_summaries_of_separate_inputs(api, logdir):
    """Where each network has an input of its own, summaries use up neither."""
    ops = []
    for name in ("generator", "discriminator"):
        batch = tf.data.make_one_shot_iterator(tf.data.Dataset.range(1, 99)).get_next()
        tf.summary.scalar(f"{name}_batch", batch)
        ops.append(tf.assign_add(variable(name, 0, dtype=np.int64), batch))
    increment = tf.assign_add(tf.train.get_or_create_global_step(), 1)
    state = run(api, api.GANTrainOps(*ops, increment), 3, logdir=logdir, save_summaries_steps=1)
    assert state["generator"] == state["discriminator"] == 1 + 2 + 3
    logged = summaries_in(logdir)
    assert logged["generator_batch"] == logged["discriminator_batch"] == {1: 1, 2: 2, 3: 3}


@requirement("GANTRAIN-021", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("shared", ["arithmetic", "weights"])
def test_a_summary_goes_with_its_batch(api, logdir, shared):
    """A summary is fetched with the network whose batch it reads, however much else it shares with the other."""
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([1.0, 2.0, 3.0, 4.0])).get_next()
    terms = [variable(f"w{n}", 1) if shared == "weights" else tf.constant(1.0) for n in range(9)]
    one, total = tf.reduce_mean(terms), variable("total", 0)
    tf.summary.scalar("batch", one * batch)
    ops = api.GANTrainOps(one, tf.assign_add(total, batch), tf.assign_add(tf.train.get_or_create_global_step(), 1), [])
    api.gan_train(ops, logdir, hooks=[stop_at(2)], save_summaries_steps=1)
    assert stored_in(logdir)["total"] == 3 and list(summaries_in(logdir)["batch"].values()) == [1, 2]
