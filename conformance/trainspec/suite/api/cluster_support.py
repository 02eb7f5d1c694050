"""Parameter servers and two workers, as processes that a script starts, holds, kills and waits for.

A script runs in `isolated`, and never runs TensorFlow itself, so that it can go on forking.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import time
from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf

from trainspec.harness.processes import Child, to_parent
from trainspec.harness.target import Target
from trainspec.suite.api.gan_support import Gan, constant_batch, hooks_fn
from trainspec.suite.api.helpers import state_of, stop_at
from trainspec.suite.api.isolation import free_addresses, isolated
from trainspec.suite.api.sync_support import Ending, momentum, regression_loss, sync_gan_optimizers, synchronous
from trainspec_fixtures import gans

# The longest wait for one thing to happen. TensorFlow's own workers look for their chief every 30 s.
PATIENCE_SECS = 45


class Job(NamedTuple):
    """What a worker does. Worker i trains on batch i at every step.

    Attributes:
        steps: The last global step.
        gan: A schedule and a step ratio, for `gan_train`. Otherwise `train` fits the regression.
        sync: Whether the optimizers wait for both workers.
        tokens: The regression's `num_tokens`.
        hold_at: Stop for the script's word before computing gradients for this time, counted from 1.
        lag: Seconds to wait before every gradient.
        options: For the loop.
        helper: Join the cluster through the target's `Cluster`.
        slim: Train synchronously with `slim.learning.train`. It takes no hooks, so only the gradients are counted.
        servers: How many parameter servers there are.
        backups: How many workers the regression counts on that never come.
    """

    steps: int
    gan: tuple[str, tuple[int, int]] | None = None
    sync: bool = True
    tokens: int = 0
    hold_at: int = 0
    lag: float = 0
    options: Any = None
    helper: bool = False
    slim: bool = False
    servers: int = 1
    backups: int = 0

    def loop_of(self, api: Any) -> Any:
        """Asking for it makes a target without it unsupported."""
        if self.slim:
            return api.slim.learning.train
        return api.gan_train if self.gan else api.create_train_op and api.train


class Task(Child):
    """A process of the cluster, as the script sees it."""

    def __init__(self, name: str, function: Callable[..., Any], *args: Any) -> None:
        super().__init__(function, *args, fork=True)
        self._name = name

    def expect(self, wanted: str) -> Any:
        """Wait for an event, passing over others, and return its value."""
        while True:
            assert self.connection.poll(PATIENCE_SECS), f"{self._name} hung before it had {wanted}."
            try:
                event, value = self.connection.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"{self._name} died before it had {wanted}.") from None
            if event == wanted:
                return value
            assert event not in ("returned", "failed", "raised"), (
                f"{self._name} should have {wanted}, but {event} {value}."
            )

    def is_silent(self) -> bool:
        return not self.connection.poll()

    def release(self) -> None:
        self.connection.send(None)

    def finish(self, outcome: str = "returned") -> Any:
        """Wait for the process to end by itself."""
        value = self.expect(outcome)
        self.process.join(PATIENCE_SECS)
        assert self.process.exitcode == 0, f"{self._name} {outcome}, but its exit code is {self.process.exitcode}."
        return value


class Stage:
    """Starts the cluster's processes."""

    def __init__(self, pickled_target: bytes, folder: str, servers: int) -> None:
        self._target = pickled_target
        self._folder = folder
        addresses = free_addresses(servers + 2)
        self._jobs = {"ps": addresses[:servers], "worker": addresses[servers:]}

    def server(self, index: int = 0) -> Task:
        task = Task("The parameter server", _serve, self._jobs, index)
        task.expect("listened")
        return task

    def helper_server(self, max_wait_secs: float = PATIENCE_SECS, is_held: bool = False) -> Task:
        """One that is held starts to wait for the workers only when it is released."""
        task = Task("The parameter server", _serve_by_helper, self._target, self._jobs, max_wait_secs)
        task.expect("listened")
        if not is_held:
            task.release()
        return task

    def idle_worker(self, max_wait_secs: float) -> Task:
        task = Task("The worker", _idle, self._target, self._jobs, max_wait_secs)
        task.expect("held")
        return task

    def worker(self, index: int, job: Job) -> Task:
        logdir = os.path.join(self._folder, f"worker{index}")
        return Task(f"Worker {index}", _work, self._target, self._jobs, index, job, logdir)

    def both(self, chief_job: Job, other_job: Job) -> tuple[Task, Task]:
        """The second worker starts when the model is ready, which saves it a wait between polls."""
        chief = self.worker(0, chief_job)
        chief.expect("connected")
        return chief, self.worker(1, other_job)


def play(target: Target, folder: Any, script: Callable[..., Any], *args: Any) -> Any:
    """Run the module-level `script(stage, *args)`, with any `Job` first. Worker i's logdir is `folder`/worker<i>."""
    for job in args[:1]:
        job.loop_of(target.api)
    # Each process loads the target for itself, as an import may start threads, which a fork would lose.
    return isolated(_play, pickle.dumps(target), str(folder), script, args)


def _play(pickled_target: bytes, folder: str, script: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return script(Stage(pickled_target, folder, args[0].servers if args else 1), *args)


def _serve(jobs: dict[str, list[str]], index: int) -> None:
    _server = tf.distribute.Server(jobs, job_name="ps", task_index=index)
    to_parent().send(("listened", None))
    signal.pause()


def _helper(api: Any, jobs: dict[str, list[str]], job: str, index: int, max_wait_secs: float) -> Any:
    # With a "chief" job, the second worker is task 0 of "worker".
    described = {"ps": jobs["ps"], "chief": jobs["worker"][:1], "worker": jobs["worker"][1:]}
    task = {"type": "chief" if (job, index) == ("worker", 0) else job, "index": 0}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": described, "task": task})
    return api.Cluster.from_tf_config(trusted_network=True, max_wait_secs=max_wait_secs)


def _serve_by_helper(target: bytes, jobs: dict[str, list[str]], max_wait_secs: float) -> None:
    cluster = _helper(pickle.loads(target).api, jobs, "ps", 0, max_wait_secs)
    assert cluster.is_parameter_server and not cluster.is_chief
    to_parent().send(("listened", None))
    to_parent().recv()
    cluster.serve()


def _idle(target: bytes, jobs: dict[str, list[str]], max_wait_secs: float) -> None:
    with _helper(pickle.loads(target).api, jobs, "worker", 0, max_wait_secs).working():
        to_parent().send(("held", None))
        to_parent().recv()


class _Reporter(Ending):
    """Tells the script of each session, and keeps the variables as the run ends."""

    def begin(self) -> None:
        to_parent().send(("begun", None))

    def after_create_session(self, session: Any, coord: Any) -> None:
        to_parent().send(("connected", state_of(session)))


def _train_with_slim(learning: Any, loss: Any, optimizer: Any, steps: int, logdir: str, options: Any) -> None:
    learning.train(
        learning.create_train_op(loss, optimizer),
        logdir,
        master=options["master"],
        is_chief=options["is_chief"],
        session_config=options["config"],
        number_of_steps=steps,
        init_fn=lambda _: to_parent().send(("connected", None)),
        sync_optimizer=optimizer,
    )


def _work(target: bytes, jobs: dict[str, list[str]], index: int, job: Job, logdir: str) -> Any:
    """Train, and return the variables at the end with the number of gradients that this process computed."""
    api = pickle.loads(target).api
    gradients: list[None] = []

    def before_gradient() -> None:
        gradients.append(None)
        time.sleep(job.lag)
        if len(gradients) == job.hold_at:
            to_parent().send(("held", None))
            to_parent().recv()

    with contextlib.ExitStack() as stack:
        if job.helper:
            cluster = _helper(api, jobs, "worker", index, PATIENCE_SECS)
            assert (cluster.worker_index, cluster.num_workers, cluster.is_parameter_server) == (index, 2, False)
            assert cluster.is_chief == (index == 0), "The chief is the first worker, and no other."
            master, is_chief, device, config = cluster.master, cluster.is_chief, cluster.device, cluster.config
            stack.enter_context(cluster.working())
        else:
            server, task = tf.distribute.Server(jobs, job_name="worker", task_index=index), f"/job:worker/task:{index}"
            master, is_chief, config = server.target, index == 0, tf.ConfigProto(device_filters=["/job:ps", task])
            device = tf.train.replica_device_setter(cluster=jobs, worker_device=task)
        stack.enter_context(tf.Graph().as_default())
        reporter = _Reporter()
        hooks = [reporter, stop_at(job.steps)]
        options = {"master": master, "is_chief": is_chief, "config": config, "save_summaries_steps": None}
        with tf.device(device):
            with tf.control_dependencies([tf.py_func(before_gradient, [], [])]):
                data = constant_batch(gans.batch(index))
            if job.gan:
                optimizers = sync_gan_optimizers(2) if job.sync else None
                train, ops = api.gan_train, Gan(api, data=data).train_ops(optimizers, is_chief=is_chief)
                options["get_hooks_fn"] = hooks_fn(api, *job.gan)
            else:
                optimizer = synchronous(momentum(), 2) if job.sync else momentum()
                if job.backups:
                    optimizer = tf.train.SyncReplicasOptimizer(momentum(), 2, 2 + job.backups)
                if job.slim:
                    _train_with_slim(api.slim.learning, regression_loss(data), optimizer, job.steps, logdir, options)
                    return {"gradients": len(gradients)}
                train, ops = api.train, api.create_train_op(regression_loss(data), optimizer)
                hooks[:0] = [optimizer.make_session_run_hook(is_chief, job.tokens)] if job.sync else []
            tf.summary.scalar("step", tf.train.get_global_step())
        train(ops, logdir, hooks=hooks, **{**options, **(job.options or {})})
    return {**reporter.values, "gradients": len(gradients)}
