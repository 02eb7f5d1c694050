"""Bounds the waits for a cluster's servers. TensorFlow opens and closes sessions with no time limit."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from trainlib.core import _tf

# Servers that are up also need a moment to answer.
_SHORTEST_WAIT_SECS = 5


def _patience(max_wait_secs: float) -> float:
    return min(max(max_wait_secs, _SHORTEST_WAIT_SECS), threading.TIMEOUT_MAX)


def attempt(master: str, action: Callable[[], Any], max_wait_secs: float = 0) -> bool:
    """Call `action`, ignoring TensorFlow's errors. On a cluster, return False if it takes too long."""

    def quietly() -> None:
        with contextlib.suppress(tf.errors.OpError):
            action()

    if not master:
        quietly()
        return True
    # Such a call cannot be cancelled, so it is left behind in its thread.
    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    thread.join(_patience(max_wait_secs))
    return not thread.is_alive()


def wait_for_servers(master: str, config: tf.ConfigProto, max_wait_secs: float) -> None:
    """Return once every server that a session on `master` would use has answered. That session reports any error."""

    def connect() -> None:
        # Not list_devices(), which holds the interpreter's lock while it waits.
        with tf.Graph().as_default(), tf.Session(master, config=config) as session:
            session.run(tf.no_op())

    if master and not attempt(master, connect, max_wait_secs):
        raise tf.errors.DeadlineExceededError(
            None, None, f"A server in the cluster of {master} did not answer within max_wait_secs. Is each one running?"
        )


def watched(session: tf.Session, run: Callable[[], Any], max_wait_secs: float) -> Any:
    """The result of `run`, which may take any time as long as the session's servers still answer."""
    if not (session.sess_str and _tf.RUNS_WAIT_FOR_DEAD_SERVERS):
        return run()
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, whose threads would keep the process from exiting.
    threading.Thread(target=work, daemon=True).start()
    while not concurrent.futures.wait([outcome], _patience(max_wait_secs)).done:
        wait_for_servers(session.sess_str, _tf.config_of(session), 0)
    return outcome.result()
