"""Training on TensorFlow's distributed runtime. Each test is a script for the processes, and a verdict."""

import functools
import itertools
import json
import os
import socket
import time

import pytest

from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.cluster_support import Job, play
from trainspec.suite.api.gan_support import FLOAT32, assert_trained, need_parameter
from trainspec.suite.api.helpers import stored_in, summaries_in
from trainspec.suite.api.isolation import free_addresses, isolated
from trainspec.suite.api.sync_support import regression_after, whole_batch
from trainspec.suite.api.tables import table
from trainspec_fixtures import gans

ONE_EACH = ("sequential", (1, 1))


def assert_large_batch_run(state, job):
    __tracebackhide__ = True
    assert state["global_step"] == job.steps, f"The global step is {state['global_step']}, not {job.steps}."
    if job.gan:
        schedule, ratio = job.gan
        assert_trained(state, "gan", getattr(oracle, schedule)(*ratio) * job.steps, itertools.repeat(whole_batch()))
    else:
        assert_close(state["w"], regression_after(job.steps, whole_batch()), "w", FLOAT32)


def one_worker_lags(stage, job):
    stage.server()
    return [task.finish() for task in stage.both(job, job._replace(lag=0.05))]


EXACT_RUNS = {
    "train-default_tokens": Job(6, tokens=-1),
    "gan-joint-2g1d": Job(3, ("joint", (2, 1))),
}


@requirement("CLUSTER-001", SAFETY, sources.OURS, time_limit=120)
@pytest.mark.parametrize("case", EXACT_RUNS)
def test_two_workers_equal_one_large_batch(target, tmp_path, case):
    """Two synchronous workers, a fast one and a slow one, equal one run on both their batches, and both exit."""
    job = EXACT_RUNS[case]
    for state in play(target, tmp_path, one_worker_lags, job):
        assert_large_batch_run(state, job)
        assert state["gradients"] == job.steps * (2 if job.gan else 1)
    assert_large_batch_run(stored_in(tmp_path / "worker0"), job)


def chief_comes_late(stage, job):
    """The other worker waits, and then trains steps 1 to 3 alone, while the chief is held before its first."""
    stage.server()
    other = stage.worker(1, job._replace(steps=3))
    other.expect("begun")
    time.sleep(0.5)
    assert other.is_silent(), "A worker that is not the chief did not wait for the chief to initialise the model."
    chief = stage.worker(0, job._replace(hold_at=1))
    chief.expect("held")
    theirs = other.finish()
    chief.release()
    return theirs, chief.finish()


@requirement("CLUSTER-002", CORE, sources.TF_CONTRIB, time_limit=120, quick=None)
@table("gan", [("train", None), ("gan_train", ONE_EACH)])
def test_only_the_chief_initialises_and_writes(target, tmp_path, gan):
    """Workers share one model through `master`: the others wait for the chief to initialise it, and write nothing."""
    job = Job(5, gan, sync=False, options={"save_summaries_steps": 1})
    theirs, chiefs = play(target, tmp_path, chief_comes_late, job)
    assert (theirs["global_step"], chiefs["global_step"]) == (3, 5)
    if gan:
        assert_trained(theirs, "gan", oracle.sequential(1, 1) * 3, itertools.repeat(gans.batch(1)))
    else:
        assert_close(theirs["w"], regression_after(3, gans.batch(1)), "w", FLOAT32)
    assert stored_in(tmp_path / "worker0")["global_step"] == 5
    assert summaries_in(tmp_path / "worker0").get("step")
    written = [name for _, _, names in os.walk(tmp_path / "worker1") for name in names]
    assert not written, f"A worker that is not the chief wrote {written}."


def chief_never_comes(stage, job):
    stage.server()
    return stage.worker(1, job).finish("raised")


@requirement("CLUSTER-003", CORE, sources.TF_CONTRIB, time_limit=120, quick=None)
@table("gan", [("train", None), ("gan_train", ONE_EACH)])
def test_waiting_for_the_chief_is_bounded(api, target, tmp_path, gan):
    """A worker whose chief never comes raises DeadlineExceededError after max_wait_secs."""
    job = Job(1, gan, sync=False, options={"max_wait_secs": 1})
    need_parameter(job.loop_of(api), "max_wait_secs")
    error = play(target, tmp_path, chief_never_comes, job)
    assert error.startswith("DeadlineExceededError"), error


def worker_is_killed(stage, job, at_gradient):
    stage.server()
    chief, other = stage.both(job, job._replace(hold_at=at_gradient))
    other.expect("held")
    other.end()
    return [task.finish() for task in (stage.worker(1, job), chief)]


# The GAN's worker dies between the two discriminator steps of its second iteration.
REJOINS = {"train": (Job(5), 3), "gan-sequential-1g2d": (Job(3, ("sequential", (1, 2))), 6)}


@requirement("CLUSTER-004", SAFETY, sources.OURS, time_limit=120, quick=None)
@pytest.mark.parametrize("case", REJOINS)
def test_killed_worker_rejoins(target, tmp_path, case):
    """A synchronous worker that is killed and restarted rejoins, even within an iteration, and the run stays exact."""
    job, at_gradient = REJOINS[case]
    rejoined, chiefs = play(target, tmp_path, worker_is_killed, job, at_gradient)
    assert_large_batch_run(chiefs, job)
    assert_large_batch_run(rejoined, job)
    assert rejoined["gradients"] == chiefs["gradients"] - at_gradient + 1


def server_is_killed(stage, job):
    server = stage.server()
    held = job._replace(hold_at=3)
    workers = stage.both(held, held) if job.sync else [stage.worker(0, held)]
    for worker in workers:
        worker.expect("held")
    server.end()
    stage.server()
    for worker in workers:
        worker.release()
    return workers[0].expect("connected"), [worker.finish() for worker in workers]


# Saving as often as it can, the chief has saved at least step 1 when the server dies in step 3.
SAVE_OFTEN = {"save_checkpoint_secs": 1e-6}


@requirement("CLUSTER-005", CORE, sources.TF_CONTRIB, time_limit=120, quick=None)
def test_restarted_server(target, tmp_path):
    """When the parameter server is killed and restarted, train restores the last checkpoint and finishes the run."""
    job = Job(5, sync=False, options=SAVE_OFTEN)
    restored, (state,) = play(target, tmp_path, server_is_killed, job)
    assert restored["global_step"] in (1, 2)
    assert_close(state["w"], regression_after(5, gans.batch(0)), "w", FLOAT32)


@requirement("CLUSTER-006", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_restarted_server_with_sync_workers(target, tmp_path):
    """Two synchronous workers both outlive a restart of the parameter server, and the run stays exact."""
    job = Job(5, options=SAVE_OFTEN)
    for state in play(target, tmp_path, server_is_killed, job)[1]:
        assert_large_batch_run(state, job)


def chief_stops_first(stage, job):
    stage.server()
    states = [task.finish() for task in stage.both(job, job._replace(steps=100))]
    return states, stage.worker(0, job._replace(steps=100, tokens=0)).finish("raised")


@requirement("CLUSTER-007", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_chief_ends_the_run(target, tmp_path):
    """When a synchronous chief stops, so do the others; a new chief on the used server gets an error, not silence."""
    job = Job(3, tokens=-1)
    states, error = play(target, tmp_path, chief_stops_first, job)
    for state in states:
        assert_large_batch_run(state, job)
    assert error.startswith("FailedPreconditionError"), error


def server_never_returns(stage, job):
    server = stage.server()
    worker = stage.worker(0, job._replace(hold_at=2))
    worker.expect("held")
    server.end()
    worker.release()
    return worker.finish("raised")


@requirement("CLUSTER-008", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_waiting_for_a_server_is_bounded(target, tmp_path):
    """When the parameter server dies for good, train raises after max_wait_secs."""
    job = Job(5, sync=False, options={"max_wait_secs": 5})
    error = play(target, tmp_path, server_never_returns, job)
    assert error.startswith(("DeadlineExceededError", "UnavailableError")), error


def all_use_the_helper(stage, job):
    server = stage.helper_server()
    workers = stage.both(job._replace(hold_at=2), job)
    workers[0].expect("held")
    assert server.is_silent(), "The parameter server left while the workers were training."
    workers[0].release()
    states = [worker.finish() for worker in workers]
    server.finish()
    return states


@requirement("CLUSTER-009", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_cluster_helper(api, target, tmp_path):
    """Cluster.from_tf_config gives each process its place, and the parameter server exits when the workers have."""
    job = Job(4, helper=True)
    assert api.Cluster
    for state in play(target, tmp_path, all_use_the_helper, job):
        assert_large_batch_run(state, job)


def no_worker_comes(stage):
    return stage.helper_server(max_wait_secs=0.5).finish("raised")


@requirement("CLUSTER-010", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_lonely_server_gives_up(api, target, tmp_path):
    """A Cluster's parameter server that hears from no worker for max_wait_secs raises TimeoutError."""
    assert api.Cluster
    error = play(target, tmp_path, no_worker_comes)
    assert error.startswith("TimeoutError"), error


def accepted_descriptions(target):
    server, worker = free_addresses(2)
    jobs = f'"cluster": {{"ps": ["{server}"], "worker": ["{worker}"]}}'
    accepted = []
    for text in [
        "",
        f"{{{jobs}}}",
        f'{{{jobs}, "task": {{"type": "worker", "index": 1}}}}',
        f'{{{jobs}, "task": {{"type": "ps", "index": 1}}}}',
        f'{{{jobs}, "task": {{"type": "evaluator", "index": 0}}}}',
        f'{{"cluster": {{"worker": ["{worker}"]}}, "task": {{"type": "worker", "index": 0}}}}',
        f'{{"cluster": {{"ps": ["{server}"]}}, "task": {{"type": "ps", "index": 0}}}}',
    ]:
        os.environ["TF_CONFIG"] = text
        try:
            target.api.Cluster.from_tf_config(trusted_network=True)
            accepted.append(text)
        except ValueError:
            pass
    return accepted


@requirement("CLUSTER-011", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_bad_tf_config(api, target):
    """A TF_CONFIG that is empty, lacks a job or names a task outside the cluster is a ValueError."""
    assert api.Cluster
    assert isolated(accepted_descriptions, target) == []


def a_worker_takes_long(stage):
    server = stage.helper_server(max_wait_secs=4, is_held=True)
    worker = stage.idle_worker(max_wait_secs=4)
    server.release()
    time.sleep(5)
    return server.is_silent(), worker.is_silent()


@requirement("CLUSTER-012", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_server_outlasts_a_long_run(api, target, tmp_path):
    """A Cluster's parameter server stays up while a worker is in `working()`, for longer than max_wait_secs too."""
    assert api.Cluster
    assert play(target, tmp_path, a_worker_takes_long) == (True, True), "The parameter server or the worker has left."


@requirement("CLUSTER-013", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_two_slim_workers_equal_one_large_batch(target, tmp_path):
    """With `sync_optimizer`, two workers of `slim.learning.train` equal one run on both batches, and both exit."""
    job = Job(6, slim=True)
    assert play(target, tmp_path, one_worker_lags, job) == [{"gradients": job.steps}] * 2
    assert_large_batch_run(stored_in(tmp_path / "worker0"), job)
    assert not (tmp_path / "worker1").exists()


def send_alone(task):
    """Let a held worker send its gradient. Too short a wait could only hide a fault, and never fails a sound run."""
    task.release()
    time.sleep(0.5)


def worker_is_killed_after_sending(stage, job, at_gradient):
    stage.server()
    held = job._replace(hold_at=at_gradient)
    chief, other = stage.both(held, held)
    chief.expect("held")
    other.expect("held")
    send_alone(other)
    other.end()
    other = stage.worker(1, job._replace(hold_at=1))
    other.expect("held")
    send_alone(other)
    chief.release()
    return [task.finish() for task in (other, chief)]


@requirement("CLUSTER-014", SAFETY, sources.OURS, time_limit=120, quick=None)
@pytest.mark.parametrize("case", REJOINS)
def test_rejoined_worker_counts_once(target, tmp_path, case):
    """A synchronous worker that is killed after sending its gradient, and rejoins, counts once in that update."""
    job, at_gradient = REJOINS[case]
    for state in play(target, tmp_path, worker_is_killed_after_sending, job, at_gradient):
        assert_large_batch_run(state, job)


def chief_is_killed_after_sending(stage, job):
    stage.server()
    held = job._replace(hold_at=3)
    chief, other = stage.both(held, held)
    chief.expect("held")
    other.expect("held")
    send_alone(chief)
    chief.end()
    send_alone(other)
    return stage.worker(0, job).finish("raised")


@requirement("CLUSTER-015", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_restarted_chief_refuses_later_gradients(target, tmp_path):
    """A restarted chief raises, and saves nothing, if the servers hold gradients from after its checkpoint."""
    error = play(target, tmp_path, chief_is_killed_after_sending, Job(5))
    assert error.startswith("FailedPreconditionError"), error
    assert stored_in(tmp_path / "worker0")["global_step"] == 0


_started = []  # A server that is freed aborts its process.


def servers_without_trust(target):
    """For each way to make a `Cluster`: its error, and whether its port is open after that."""
    found = []
    for host in ("127.0.0.1", "localhost", "trainer-0.invalid"):
        ports = [address.rpartition(":")[2] for address in free_addresses(2)]
        jobs = {"ps": [f"{host}:{ports[0]}"], "worker": [f"{host}:{ports[1]}"]}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": {"type": "ps", "index": 0}})
        for make in (target.api.Cluster.from_tf_config, functools.partial(target.api.Cluster, jobs, "ps", 0)):
            try:
                _started.append(make())
                return [("no error", True)]
            except ValueError as error:
                with socket.socket() as client:
                    found.append((str(error), client.connect_ex(("127.0.0.1", int(ports[0]))) == 0))
    return found


@requirement("CLUSTER-016", SAFETY, sources.OURS, time_limit=120, quick=None)
def test_cluster_needs_a_trusted_network(api, target):
    """A Cluster opens no port, for loopback addresses either, until the caller says that the network is trusted."""
    assert api.Cluster
    for error, is_open in isolated(servers_without_trust, target):
        assert "trusted_network=True" in error and not is_open, error
