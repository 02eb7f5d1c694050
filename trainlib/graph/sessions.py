"""A session's life: initialise or restore, start the queue runners, and stop without waiting on them."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.graph.restore import Restorer
from trainlib.graph.servers import attempt, wait_for_servers

PREEMPTED = (tf.errors.AbortedError, tf.errors.UnavailableError)
RETRY_SECS = 0.25


class _Coordinator(tf.train.Coordinator):
    def request_stop(self, ex: Any = None) -> None:
        # TensorFlow's raises once it is joined, so a thread that the session's end cancels would print a traceback.
        if not self.joined:
            super().request_stop(ex)


@contextlib.contextmanager
def open_session(
    scaffold: tf.train.Scaffold,
    restorer: Restorer,
    *,
    master: str = "",
    is_chief: bool = True,
    config: tf.ConfigProto | None = None,
    max_wait_secs: float = 7200,
    closing_ops: Sequence[tf.Operation] = (),
) -> Iterator[tuple[tf.Session, Any]]:
    """Yield a ready session and its coordinator.

    The chief restores its checkpoint, or initialises the model, and runs `closing_ops` when it leaves. Other
    workers wait for the chief. `scaffold` must be finalized.
    """
    wait_for_servers(master, config, max_wait_secs)
    manager = tf.train.SessionManager(
        local_init_op=scaffold.local_init_op,
        ready_op=scaffold.ready_op,
        ready_for_local_init_op=scaffold.ready_for_local_init_op,
        recovery_wait_secs=RETRY_SECS,
        **_tf.local_init_arguments(scaffold),
    )
    if not is_chief:
        session = manager.wait_for_session(master, config=config, max_wait_secs=max_wait_secs)
    elif restorer.checkpoint is None:
        session = manager.prepare_session(
            master, scaffold.init_op, config=config, init_feed_dict=scaffold.init_feed_dict, init_fn=scaffold.init_fn
        )
    else:
        session = manager.prepare_session(
            master, saver=restorer, checkpoint_filename_with_path=restorer.checkpoint, config=config
        )
        restorer.resume_input(session)
    coordinator = _Coordinator(clean_stop_exception_types=[])
    try:
        if tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS):  # Without any, TensorFlow logs two warnings.
            tf.train.start_queue_runners(sess=session, coord=coordinator)
        yield session, coordinator
    finally:
        coordinator.request_stop()
        if is_chief and closing_ops:
            attempt(master, lambda: session.run(list(closing_ops)), max_wait_secs)
        try:
            # This raises what a thread raised, which is the cause of whatever the caller saw.
            if closing_ops:
                # A join would wait out its grace period for the chief's gradient collector.
                coordinator.raise_requested_exception()
            else:
                coordinator.join(stop_grace_period_secs=2, ignore_live_threads=True)
        finally:
            # Closing cancels a thread that is still inside an op, as the chief's gradient collector always is.
            attempt(master, session.close)
        coordinator.join(stop_grace_period_secs=2, ignore_live_threads=True)
