"""Event files for TensorBoard."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Iterator, Mapping

import tensorflow.compat.v1 as tf

from trainlib import _tf, files


class EventLog:
    """One directory's event writer. It comes from TensorFlow's cache, so users' hooks write to the same file."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        if not any("tfevents" in name for name in files.list_names(directory)):
            _tf.forget_event_writer(directory)  # The directory has been emptied since that writer was made.
        with files.writing(directory):
            files.gfile.makedirs(directory)
            self._writer = tf.summary.FileWriterCache.get(directory)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        try:
            with files.writing(self._directory):
                yield self._writer
        except OSError:
            _tf.forget_event_writer(self._directory)
            raise

    def add_summary(self, summary: Any, global_step: int) -> None:
        with self._writing() as writer:
            writer.add_summary(summary, global_step)

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        values = [tf.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.add_summary(tf.Summary(value=values), step)

    def add_trace(self, run_metadata: Any, step: int) -> None:
        tagged = {"tag": f"step_{step}", "run_metadata": run_metadata.SerializeToString()}
        with self._writing() as writer:
            writer.add_event(tf.Event(wall_time=time.time(), step=step, tagged_run_metadata=tagged))

    def mark_start(self, first_step: int) -> None:
        """Make TensorBoard drop what an interrupted run logged from this step on."""
        with self._writing() as writer:
            writer.add_session_log(tf.SessionLog(status=tf.SessionLog.START), first_step)

    def flush(self) -> None:
        with self._writing() as writer:
            writer.flush()
