"""Bounds the wait for a cluster's servers, which TensorFlow itself would wait for without end."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import tensorflow.compat.v1 as tf

# Servers that are up also need a moment to answer.
_SHORTEST_WAIT_SECS = 5


def wait_for_servers(master: str, config: Any, max_wait_secs: float) -> None:
    """Return once every server that a session on `master` would use has answered."""
    if not master:
        return

    def connect() -> None:
        # Whatever goes wrong here goes wrong again in the real session, which reports it.
        with contextlib.suppress(tf.errors.OpError), tf.Session(master, tf.Graph(), config) as session:
            session.list_devices()

    # Opening a session cannot be cancelled, so it is left behind in a thread.
    attempt = threading.Thread(target=connect, daemon=True)
    attempt.start()
    seconds = min(max(max_wait_secs, _SHORTEST_WAIT_SECS), threading.TIMEOUT_MAX)
    attempt.join(seconds)
    if attempt.is_alive():
        raise tf.errors.DeadlineExceededError(
            None, None, f"A server in the cluster of {master} did not answer within {seconds:g} s. Is each one running?"
        )
