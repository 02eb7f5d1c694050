"""SyncReplicasOptimizer and its hooks, in one process."""

import threading
import time

import pytest
import tensorflow.compat.v1 as tf

from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.gan_support import (
    FLOAT32,
    Gan,
    assert_trained,
    changed,
    constant_batch,
    hooks_fn,
    need_parameter,
)
from trainspec.suite.api.helpers import (
    NO_FILES,
    EveryStep,
    initialized_session,
    sgd,
    state_of,
    stop_at,
    stuck_thread,
    variable,
)
from trainspec.suite.api.sync_support import (
    RATE,
    Ending,
    SlowDescent,
    momentum,
    regression_after,
    regression_loss,
    sync_gan_optimizers,
    synchronous,
)
from trainspec.suite.api.tables import table
from trainspec_fixtures import gans

# No run of these tiny models waits this long unless it hangs. It also frees a thread that an implementation leaves.
HANG_SECS = 16


def bounded_config():
    return tf.ConfigProto(operation_timeout_in_ms=HANG_SECS * 1000)


def run(train, ops, last_step, hooks=(), **options):
    """Train, and return the `Ending`. A hang is a failure."""
    ending = Ending()
    try:
        train(ops, **{**NO_FILES, **options}, hooks=[*hooks, stop_at(last_step), ending], config=bounded_config())
    except tf.errors.DeadlineExceededError:
        pytest.fail(f"The run hung: a step waited for {HANG_SECS} s.")
    return ending


def sync_hook_type():
    return type(synchronous(sgd()).make_session_run_hook(True))


@requirement("SYNC-001", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("which", ["neither", "generator", "discriminator", "both"])
def test_sync_hooks_are_passed_on(api, which):
    """train_hooks holds one of its own hooks for each SyncReplicasOptimizer, and both schedules include them."""
    optimizers = [synchronous(sgd()) if which in (role, "both") else sgd() for role in ("generator", "discriminator")]
    count = {"neither": 0, "both": 2}.get(which, 1)
    gan = Gan(api)
    trainable = len(tf.trainable_variables())
    ops = gan.train_ops(optimizers)
    assert [type(hook) for hook in ops.train_hooks] == [sync_hook_type()] * count
    assert len(tf.trainable_variables()) == trainable
    for schedule, own in [(api.get_sequential_train_hooks(), 2), (api.get_joint_train_hooks(), 3)]:
        hooks = schedule(ops)
        assert len(hooks) == own + count
        assert all(hook in hooks for hook in ops.train_hooks)


class RecordingSync(tf.train.SyncReplicasOptimizer):
    """Notes the hooks that it makes, each with its `is_chief`."""

    def __init__(self):
        super().__init__(sgd(), 1, 1)
        self.made = []

    def make_session_run_hook(self, is_chief, *args, **kwargs):
        self.made.append((super().make_session_run_hook(is_chief, *args, **kwargs), is_chief))
        return self.made[-1][0]


@requirement("SYNC-002", CORE, sources.TF_CONTRIB, quick="worker")
@table("options", [("default", {}), ("chief", {"is_chief": True}), ("worker", {"is_chief": False})])
def test_hooks_carry_is_chief(api, options):
    """Each optimizer makes one of the two hooks, with the given is_chief, on the chief and on other workers alike."""
    optimizers = [RecordingSync(), RecordingSync()]
    ops = Gan(api).train_ops(optimizers, **options)
    assert len(ops.train_hooks) == 2
    for optimizer in optimizers:
        assert [(hook in ops.train_hooks, chief) for hook, chief in optimizer.made] == [
            (True, options.get("is_chief", True))
        ]


@requirement("SYNC-003", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_sync_ops_leave_the_global_step(api, dtype):
    """With sync optimizers too, a user's own global step is kept, and neither train op advances it.

    The optimizers count in variables with TF-GAN's names.
    """
    step = variable("my_step", 0, trainable=False, dtype=dtype)
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, step)
    ops = Gan(api).train_ops(sync_gan_optimizers())
    counters = {item.op.name for item in tf.global_variables() if item.dtype.is_integer}
    assert counters == {"my_step", "dummy_global_step_generator", "dummy_global_step_discriminator"}
    for hook in ops.train_hooks:
        hook.begin()
    coordinator = tf.train.Coordinator()
    with initialized_session(bounded_config()) as session:
        for hook in ops.train_hooks:
            hook.after_create_session(session, coordinator)
        try:
            for op, role in zip(ops, oracle.ROLES):
                before, _, deadline = state_of(session), session.run(op), time.monotonic() + HANG_SECS
                while f"{role}/w" not in changed(before, state_of(session)):
                    assert time.monotonic() < deadline, f"{role}/w was never updated."
                    time.sleep(0.01)
            assert session.run(step) == 0
            assert session.run(ops.global_step_inc_op) == 1
        finally:
            coordinator.request_stop()
    coordinator.join(ignore_live_threads=True, stop_grace_period_secs=1)


GAN_RUNS = [
    ("gan", "sequential", (1, 1)),
    ("gan", "sequential", (1, 2)),
    ("gan", "joint", (3, 1)),
    ("cyclegan", "sequential", (1, 2)),
]


@requirement("SYNC-004", SAFETY, sources.OURS, quick="gan-sequential-1g2d")
@pytest.mark.parametrize(
    ("kind", "schedule", "steps"), GAN_RUNS, ids=[f"{k}-{s}-{g}g{d}d" for k, s, (g, d) in GAN_RUNS]
)
def test_sync_gan_applies_every_update(api, kind, schedule, steps):
    """A synchronous gan_train applies exactly the updates asked for, in order, at any step ratio and for a CycleGAN."""
    ops = Gan(api, kind).train_ops(sync_gan_optimizers(inner=SlowDescent))
    assert len(ops.train_hooks) == 2 * len(gans.prefixes(kind))
    state = run(api.gan_train, ops, 2, get_hooks_fn=hooks_fn(api, schedule, steps)).values
    assert_trained(state, kind, getattr(oracle, schedule)(*steps) * 2)
    assert state["global_step"] == 2


@requirement("SYNC-005", SAFETY, sources.OURS, quick=None)
def test_one_sync_optimizer_beside_a_plain_one(api):
    """A joint step works with a synchronous generator and a plain discriminator."""
    rates = list(oracle.RATES.values())
    ops = Gan(api).train_ops([synchronous(SlowDescent(rates[0])), sgd(rates[1])])
    state = run(api.gan_train, ops, 2, get_hooks_fn=api.get_joint_train_hooks()).values
    assert_trained(state, "gan", oracle.joint(1, 1) * 2)


@requirement("SYNC-006", SAFETY, sources.OURS, quick=None)
def test_several_gradients_from_one_worker(api):
    """With replicas_to_aggregate=2 on one worker, every two steps of a network make one update."""
    ops = Gan(api).train_ops(sync_gan_optimizers(2, 1, SlowDescent))
    state = run(api.gan_train, ops, 2, get_hooks_fn=hooks_fn(api, "sequential", (2, 2))).values
    assert_trained(state, "gan", oracle.sequential(1, 1) * 2)


@requirement("SYNC-007", SAFETY, sources.OURS, quick=None)
def test_sync_gan_resumes(api, logdir):
    """A synchronous GAN resumes exactly, at another step ratio too."""
    for last, steps in [(1, (1, 2)), (3, (2, 1))]:
        with tf.Graph().as_default():
            ops = Gan(api).train_ops(sync_gan_optimizers(inner=SlowDescent))
            options = {"get_hooks_fn": hooks_fn(api, "sequential", steps), "save_checkpoint_secs": 600}
            state = run(api.gan_train, ops, last, logdir=logdir, **options).values
    assert_trained(state, "gan", oracle.sequential(1, 2) + oracle.sequential(2, 1) * 2)


def regression_op(api, optimizer, sparse=False):
    return api.create_train_op(regression_loss(constant_batch(gans.batch()), sparse), optimizer)


@requirement("SYNC-008", CORE, sources.TF_CONTRIB, quick=None)
@table("sparse", [("dense", False), ("sparse", True)])
def test_train_without_spare_tokens(api, sparse):
    """With its hook and num_tokens=0, train on one replica equals training with the inner optimizer."""
    optimizer = synchronous(sgd(RATE) if sparse else momentum())
    train_op = regression_op(api, optimizer, sparse)
    state = run(api.train, train_op, 4, [optimizer.make_session_run_hook(True, num_tokens=0)]).values
    expected = regression_after(4, gans.batch(), 0) if sparse else regression_after(4, gans.batch())
    assert_close(state["w"], expected, "w", FLOAT32)


@requirement("SYNC-009", SAFETY, sources.OURS, quick=None)
def test_train_with_default_tokens(api):
    """With the hook's default tokens too, each step of train returns only when its update has been applied."""
    optimizer = synchronous(SlowDescent(RATE))
    train_op, seen = regression_op(api, optimizer), []
    step = tf.train.get_global_step()
    watch = EveryStep(action=lambda context: seen.append(context.session.run(step)))
    state = run(api.train, train_op, 4, [optimizer.make_session_run_hook(True), watch]).values
    assert seen == [1, 2, 3, 4]
    assert_close(state["w"], regression_after(4, gans.batch(), 0), "w", FLOAT32)


@requirement("SYNC-010", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("loop", ["train", "gan_train", "train-wrapped"])
def test_stopping_is_prompt(api, loop, monkeypatch, capsys):
    """A synchronous run returns within seconds of its last step, and no thread prints a traceback."""
    name, _, is_wrapped = loop.partition("-")
    train, crashes, earlier_threads = getattr(api, name), [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", crashes.append, raising=False)  # Python 3.7 prints instead.
    if name == "train":
        optimizer = synchronous(sgd())
        ops, hooks = regression_op(api, optimizer), [optimizer.make_session_run_hook(True, num_tokens=0)]
    else:
        ops, hooks = Gan(api).train_ops(sync_gan_optimizers()), []
    if is_wrapped:
        # By the end of a step, the optimizer's thread is waiting for the next gradient.
        ops = tf.py_func(lambda loss: time.sleep(0.2) or loss, [ops], ops.dtype)
    ended = run(train, ops, 1, hooks).time
    assert time.monotonic() - ended < HANG_SECS / 2, "The loop waited for the chief's thread, which never ends."
    for thread in set(threading.enumerate()) - earlier_threads:
        if thread.name.startswith("QueueRunnerThread"):
            thread.join(1)
    assert not crashes and "Exception in thread" not in capsys.readouterr().err


@requirement("SYNC-011", SAFETY, sources.OURS, quick=None)
@pytest.mark.parametrize("case", ["no_tokens", "default_tokens", "gan"])
def test_missing_worker_is_an_error(api, case):
    """A worker whose partner never sends a gradient gives up after max_wait_secs, rather than wait or go on alone."""
    if case == "gan":
        train, ops, hooks = api.gan_train, Gan(api).train_ops(sync_gan_optimizers(2)), []
        need_parameter(train, "max_wait_secs")
    else:
        train, optimizer = api.train, synchronous(sgd(), 2)
        ops = regression_op(api, optimizer)
        hooks = [optimizer.make_session_run_hook(True, num_tokens=0 if case == "no_tokens" else -1)]

    class Clock(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            self.started = time.monotonic()

    clock = Clock()
    with pytest.raises(tf.errors.DeadlineExceededError):
        train(ops, **NO_FILES, hooks=[*hooks, clock, stop_at(2)], max_wait_secs=0.5, config=bounded_config())
    assert time.monotonic() - clock.started < HANG_SECS * 0.75, "max_wait_secs did not bound the wait."


@requirement("SYNC-012", SAFETY, sources.OURS, quick=None)
def test_stuck_thread_does_not_hold_a_sync_run(api):
    """An input thread that ignores the coordinator neither fails a finished synchronous run nor holds it up."""
    train, optimizer = api.train, synchronous(sgd())
    train_op = regression_op(api, optimizer)
    with stuck_thread() as hook:
        ending = run(train, train_op, 1, [optimizer.make_session_run_hook(True, num_tokens=0), hook])
    assert ending.values["global_step"] == 1
