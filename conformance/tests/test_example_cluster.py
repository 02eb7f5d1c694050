"""examples/train_cluster.py, in a short form, and the isolation that it runs in."""

import json
import os
import runpy
import socket
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import trainlib
from trainlib.graph.train_op import update_behind
from trainspec.harness.processes import Child, in_new_process
from trainspec.suite.api import isolation
from trainspec.suite.api.helpers import FinalState, stop_at, stored_in

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_cluster.py")


def run_example(logdir, tf_config=None):
    if tf_config:
        os.environ["TF_CONFIG"] = json.dumps(tf_config)
    runpy.run_path(EXAMPLE)["main"]([logdir, "--steps", "40", "--trusted-network"])


def run_cluster(logdir):
    server, *workers = isolation.free_addresses(3)
    cluster = {"ps": [server], "worker": workers}
    tasks = [{"type": job, "index": index} for job in cluster for index in range(len(cluster[job]))]
    children = [Child(run_example, logdir, {"cluster": cluster, "task": task}, fork=True) for task in tasks]
    processes = [child.process for child in children]
    deadline = time.monotonic() + 80
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in processes]


def test_cluster_equals_one_process(tmp_path, capsys, monkeypatch):
    assert isolation.isolated(run_cluster, str(tmp_path / "cluster")) == [0, 0, 0]
    monkeypatch.delenv("TF_CONFIG", raising=False)
    run_example(str(tmp_path / "alone"))
    assert float(capsys.readouterr().out.split()[-1]) < 1

    cluster, alone = (stored_in(tmp_path / name) for name in ("cluster", "alone"))
    assert cluster["global_step"] == 40
    for name in alone:
        np.testing.assert_allclose(cluster[name], alone[name], atol=1e-5)


def surroundings():
    return os.getpid(), [name for _, name in socket.if_nameindex() if is_up(name)]


def is_up(interface):
    import fcntl

    with socket.socket() as handle:
        return fcntl.ioctl(handle, 0x8913, interface.encode().ljust(40, b"\0"))[16] & 1


@pytest.mark.skipif(isolation.OPT_IN in os.environ, reason="there may be no namespace")
def test_isolation_leaves_loopback_alone():
    assert isolation.isolated(surroundings) == (1, ["lo"])


def test_no_namespace_means_not_run(monkeypatch):
    def refuse():
        raise OSError("refused by the test")

    monkeypatch.delenv(isolation.OPT_IN, raising=False)
    monkeypatch.setattr(isolation, "_unshare", refuse)
    monkeypatch.setattr(isolation, "in_new_process", lambda function, *args, fork=False: function(*args))
    with pytest.raises(unittest.SkipTest, match=f"refused by the test.*{isolation.OPT_IN}"):
        isolation.isolated(os.getpid)


def connects_to_itself():
    with socket.socket() as server, socket.socket() as client:
        server.bind(("127.0.0.1", 0))
        server.listen()
        return client.connect_ex(server.getsockname()) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("denied", ["pathlib.Path.write_text", "fcntl.ioctl"])
def test_opting_in_gives_loopback_where_a_namespace_is_denied_halfway(monkeypatch, denied):
    def deny(*_):
        raise PermissionError("denied by the test")

    monkeypatch.setenv(isolation.OPT_IN, "1")
    monkeypatch.setattr(denied, deny)
    # A fork, so that the denial goes with it.
    monkeypatch.setattr(isolation, "in_new_process", lambda *args, fork=True: in_new_process(*args, fork=True))
    assert isolation.isolated(connects_to_itself)


class Killed(Exception):
    pass


def rejoin_after_half_a_send():
    """The workers' gradients are 1 and 100. The second dies when only one variable's has arrived."""
    server, *workers = isolation.free_addresses(3)
    jobs = {"ps": [server], "worker": workers}
    tasks = [("worker", 0), ("worker", 1), ("ps", 0)]
    clusters = [trainlib.Cluster(jobs, *task, trusted_network=True, max_wait_secs=30) for task in tasks]

    def work(cluster, dies=False):
        with tf.Graph().as_default():
            optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(1.0), 2)
            with tf.device(cluster.device):
                dense, table = tf.get_variable("dense", initializer=0.0), tf.get_variable("table", initializer=[0.0])
                loss = -(dense + tf.gather(table, 0)) * 100.0**cluster.worker_index
                train_op = trainlib.create_train_op(loss, optimizer)
            replica, final = update_behind(train_op).replica, FinalState()

            class Dying(tf.train.SessionRunHook):
                def before_run(self, context):
                    context.session.run(replica._receipts[0].write, {replica._name_feed: replica._name})
                    raise Killed

            hooks = [optimizer.make_session_run_hook(cluster.is_chief, 0), stop_at(2), Dying() if dies else final]
            options = {"hooks": hooks, "config": cluster.config, "max_wait_secs": 30}
            trainlib.train(train_op, "", cluster.master, cluster.is_chief, **options)
            return final.values

    with ThreadPoolExecutor() as threads:
        chief = threads.submit(work, clusters[0])
        with pytest.raises(Killed):
            work(clusters[1], dies=True)
        work(clusters[1])
        return float(chief.result()["dense"]), float(chief.result()["table"][0])


def test_a_worker_that_died_while_sending_sends_only_the_rest():
    assert isolation.isolated(rejoin_after_half_a_send) == (101, 101)
