"""One process's place in a parameter-server cluster, from `TF_CONFIG`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
from typing import Any, Iterator, Mapping, Sequence

import tensorflow.compat.v1 as tf

from trainlib.graph.servers import attempt

_HEARTBEAT_SECS = 5.0
_REPORT_SECS = 10.0


class Cluster:
    """Starts this process's server, and lets every process exit when training is over.

    Args:
        jobs: Addresses by job: "ps", "worker", and optionally "chief". Without "chief", worker 0 is the chief.
        job: This process's job.
        index: Its position in that job.
        trusted_network: Must be True. TensorFlow's server listens on every interface, whatever its address, and
            runs any graph that is sent to it. This says that only those whom you trust can reach this machine.
        max_wait_secs: How long any process waits for the others.

    Attributes:
        master: For `train`, as are `is_chief` and `config`.
        device: For `tf.device`: it puts variables on the parameter servers and ops on this worker.
        num_workers: How many processes train, the chief included.
        worker_index: This one's position among them.
    """

    def __init__(
        self,
        jobs: Mapping[str, Sequence[str]],
        job: str,
        index: int,
        *,
        trusted_network: bool = False,
        max_wait_secs: float = 7200,
    ) -> None:
        workers = [(name, task) for name in ("chief", "worker") for task in range(len(jobs.get(name, [])))]
        self._servers = range(len(jobs.get("ps", [])))
        if not workers or not self._servers:
            raise ValueError(f'A cluster needs "ps" addresses, and "worker" or "chief" ones, but has {dict(jobs)}.')
        self.is_parameter_server = job == "ps" and index in self._servers
        if not self.is_parameter_server and (job, index) not in workers:
            raise ValueError(f"The task {job}:{index} is no parameter server or worker of the cluster {dict(jobs)}.")
        if not trusted_network:
            raise ValueError(
                f"TensorFlow's server for {jobs[job][index]} would listen on every interface, with no authentication: "
                "whoever reaches its port can read and write your files. It cannot bind to one address, not even to "
                "loopback. If a firewall or a network namespace keeps others out, pass trusted_network=True."
            )
        self.num_workers = len(workers)
        self.worker_index = -1 if self.is_parameter_server else workers.index((job, index))
        self.is_chief = self.worker_index == 0
        self._index = index
        self._max_wait_secs = max_wait_secs
        spec, task = tf.train.ClusterSpec(dict(jobs)), f"/job:{job}/task:{index}"
        self.device = tf.train.replica_device_setter(cluster=spec, worker_device=task)
        # Workers do not see each other, so that one can die and rejoin without the rest noticing.
        self.config = tf.ConfigProto(
            device_filters=["/job:ps", task], operation_timeout_in_ms=int(max_wait_secs * 1000)
        )
        self._server = tf.distribute.Server(spec, job_name=job, task_index=index)
        self.master = self._server.target

    @classmethod
    def from_tf_config(cls, *, trusted_network: bool = False, max_wait_secs: float = 7200) -> Cluster:
        """The cluster and the task that the `TF_CONFIG` environment variable describes."""
        text = os.environ.get("TF_CONFIG")
        try:
            described = json.loads(text or "")
            jobs, job, index = dict(described["cluster"]), described["task"]["type"], int(described["task"]["index"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                'TF_CONFIG must be JSON such as {"cluster": {"ps": ["host:port"], "worker": ["host:port"]}, '
                f'"task": {{"type": "worker", "index": 0}}}}, not {text!r}.'
            ) from error
        return cls(jobs, job, index, trusted_network=trusted_network, max_wait_secs=max_wait_secs)

    def serve(self) -> None:
        """On a parameter server: return when every worker has finished. Raise if they all fall silent."""
        with tf.Graph().as_default():
            report = _mailbox(self._index).dequeue()
            config = tf.ConfigProto(device_filters=[f"/job:ps/task:{self._index}"])
            options = tf.RunOptions(timeout_in_ms=self.config.operation_timeout_in_ms)
            with tf.Session(self.master, config=config) as session:
                training = set(range(self.num_workers))
                while training:
                    try:
                        worker, finished = session.run(report, options=options)
                    except tf.errors.DeadlineExceededError as error:
                        raise TimeoutError(
                            f"Workers {sorted(training)} have not finished, and none has been heard from "
                            f"for {self._max_wait_secs:g} s."
                        ) from error
                    if finished:
                        training.discard(worker)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """On a worker: keep the parameter servers up during the block, and release them if it ends normally."""
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(min(_HEARTBEAT_SECS, self._max_wait_secs / 4)):
                self._report(finished=False)

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        finally:
            stop.set()
            heart.join(_HEARTBEAT_SECS)
        self._report(finished=True)

    def _report(self, finished: bool) -> None:
        for server in self._servers:
            # A server may exit before it has answered or the session is closed, which TensorFlow 1 waits on for ever.
            attempt(self.master, functools.partial(self._tell, server, finished), _REPORT_SECS)

    def _tell(self, server: int, finished: bool) -> None:
        config = tf.ConfigProto(device_filters=[f"/job:ps/task:{server}", self.config.device_filters[1]])
        with tf.Graph().as_default(), tf.Session(self.master, config=config) as session:
            session.run(_mailbox(server).enqueue((self.worker_index, finished)))


def _mailbox(server: int) -> Any:
    with tf.device(f"/job:ps/task:{server}"):
        return tf.FIFOQueue(-1, [tf.int32, tf.bool], shapes=[(), ()], shared_name="trainlib_worker_reports")
