"""Makes `SyncReplicasOptimizer` exact: one gradient from every worker in every update."""

from __future__ import annotations

import time
from typing import Any, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Feeds
from trainlib.graph.runner import Runner


def is_sync(optimizer: tf.train.Optimizer) -> bool:
    return isinstance(optimizer, tf.train.SyncReplicasOptimizer)


class _Receipt(NamedTuple):
    """For one variable: the last update for which each worker's gradient has arrived. `write` sends this worker's."""

    write: tf.Operation
    read: list[tf.Tensor]


def _receipt(send: tf.Operation, worker: tf.Tensor) -> _Receipt:
    accumulator, update = send.inputs[0], send.inputs[1]
    name = accumulator.op.get_attr("shared_name") + b"/senders"
    # On the accumulator's server, where a worker's death does not come between the two. A table needs no initialiser.
    with tf.colocate_with(accumulator.op, ignore_existing=True):
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.string, value_dtype=tf.int64, shared_name=name)
        read = tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys=tf.string, Tvalues=tf.int64)
        with tf.control_dependencies([send]):
            return _Receipt(tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=worker, values=update), list(read))


class Replica:
    """This worker's side of one synchronous train op.

    The optimizer's tokens alone do not keep workers in step. With spare ones, from the default `num_tokens` or
    from a worker that died, a fast worker supplies several gradients to one update. So a worker labels its
    gradient with the current count of updates, and then waits for that count to move.

    The servers note each gradient that they receive, so that a worker that is killed and restarted sends only those
    that had not arrived.
    """

    def __init__(self, optimizer: tf.train.Optimizer, counter: tf.Variable) -> None:
        aggregated, self.workers = _tf.replica_counts(optimizer)
        # Backup workers, and several gradients from each worker, are inexact by design.
        self.in_lockstep = aggregated == self.workers
        self.counter = counter
        queue = _tf.private_token_queue(optimizer, f"{counter.op.name}/sync_token_q")
        self.release_workers = queue.close(cancel_pending_enqueues=True)
        self._chief_has_left = queue.is_closed()
        self._catch_up = optimizer.local_step_init_op
        self._session = None
        self._missed = 0
        self._token = next(op for op in queue.queue_ref.consumers() if op.type.startswith("QueueDequeue")).outputs[0]
        self._name, self._name_feed = b"", tf.constant("", name="worker_name")
        sends = self._token.op.control_inputs if self.workers > 1 else []
        self._receipts = [_receipt(send, self._name_feed) for send in sends if "Accumulator" in send.type]
        self._worker_device = optimizer.local_step_init_op.device
        # The update that this worker had begun to send before it was killed, and what the servers still lack of it.
        self._unfinished: tuple[int, list[_Receipt]] | None = None
        # Without this, TensorFlow logs an error for a graph that is built but never run.
        getattr(optimizer.ready_for_local_init_op, "mark_used", bool)()

    def run(
        self,
        runner: Runner,
        fetches: Sequence[Any],
        feeds: Feeds,
        options: tf.RunOptions | None = None,
        metadata: tf.RunMetadata | None = None,
    ) -> list[Any]:
        """Run `fetches`, which hold the train op, and return once the update has been applied."""
        session = runner.session
        if session is not self._session:
            self._check_queue_is_open(session)
        deadline = time.monotonic() + runner.max_wait_secs
        options = options or tf.RunOptions()
        options.timeout_in_ms = options.timeout_in_ms or max(1, int(min(runner.max_wait_secs * 1000, 2**31 - 1)))
        updates = session.run(self._catch_up) if self.in_lockstep else None
        due, feeds = self._receipts, {**feeds, self._name_feed: self._name}
        if self._unfinished:
            (updates, due), self._unfinished = self._unfinished, None
            # With its token fed, the train op sends nothing. Only the receipts that are fetched do.
            feeds[self._token] = updates
        try:
            *values, _ = runner.run([*fetches, [receipt.write for receipt in due]], feeds, options, metadata)
        except tf.errors.DeadlineExceededError as error:
            raise self._gave_up(options.timeout_in_ms / 1000) from error
        while self.in_lockstep and session.run(self.counter) <= updates:
            if session.run(self._chief_has_left) and session.run(self.counter) <= updates:
                raise tf.errors.OutOfRangeError(None, None, "The chief has stopped.")
            if time.monotonic() > deadline:
                raise self._gave_up(runner.max_wait_secs)
            time.sleep(0.001)
        return values

    def check_servers(self, session: tf.Session, is_chief: bool) -> None:
        """Before any hook starts the chief's thread, which would apply the gradients that a killed run has left."""
        if not self._receipts or (self._name and not is_chief):
            return
        tables = self._senders(session)
        last = max((update for senders in tables for update in senders.values()), default=-1)
        # A chief that has lost one server goes back to its checkpoint. Another that still knows it has not gone back.
        if last > session.run(self.counter) or any(self._name in senders for senders in tables):
            raise tf.errors.FailedPreconditionError(
                None,
                None,
                "The parameter servers hold gradients from after the checkpoint, as they do when the chief or one of "
                "several servers has been killed. Restart them and the workers: training resumes from the checkpoint.",
            )

    def join(self, session: tf.Session) -> int:
        """Look for what this worker sent before it was killed. Return the count of updates."""
        updates, self._unfinished = int(session.run(self.counter)), None
        if self._receipts and not self._name:
            # A graph need not say which task it is for. The first device is that of the session's own server.
            self._name = f"{self._worker_device} {session.list_devices()[0].name}".encode()
            sent = [senders.get(self._name) == updates for senders in self._senders(session)]
            if any(sent) and self.in_lockstep:
                self._unfinished = updates, [receipt for receipt, is_sent in zip(self._receipts, sent) if not is_sent]
        return updates

    def _senders(self, session: tf.Session) -> list[dict[bytes, int]]:
        return [dict(zip(*table)) for table in session.run([receipt.read for receipt in self._receipts])]

    def skip_if_missed(self) -> bool:
        """Whether the next update was applied before this worker rejoined, and so is to be passed over."""
        self._missed -= 1
        return self._missed >= 0

    def _check_queue_is_open(self, session: tf.Session) -> None:
        """A closed queue looks like the end of the input, so a second run would end silently, having done nothing."""
        if session.run(self._chief_has_left):
            raise tf.errors.FailedPreconditionError(
                None,
                None,
                "A chief has already ended a synchronous run on these parameter servers, and TensorFlow cannot "
                "reopen its token queue. Restart the parameter servers: training resumes from the checkpoint.",
            )
        self._session = session

    def _gave_up(self, seconds: float) -> Exception:
        return tf.errors.DeadlineExceededError(
            None,
            None,
            f"No synchronous update came within {seconds:g} s. Check that all {self.workers} workers are running, "
            "and that each one passes the optimizer's hook to train().",
        )


def rejoin(session: tf.Session, step: int, updates_per_step: Mapping[Replica, int]) -> None:
    """Find how far into this iteration the other workers are. They wait there for a worker that restarts."""
    missed = {
        replica: replica.join(session) - per_step * step
        for replica, per_step in updates_per_step.items()
        if replica.in_lockstep and replica.workers > 1
    }
    # If earlier steps ran at another ratio, the counts say nothing.
    telling = all(0 <= count <= updates_per_step[replica] for replica, count in missed.items())
    for replica, count in missed.items():
        replica._missed = count if telling else 0
