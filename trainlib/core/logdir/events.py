"""Event files for TensorBoard."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.logdir import files


class EventLog:
    """One directory's event writer. Unless given, it is from TensorFlow's cache, which users' hooks share."""

    def __init__(self, directory: str, writer: tf.summary.FileWriter | None = None) -> None:
        self._directory, self._given = directory, writer
        self._open()

    def add_summary(self, summary: Any, global_step: int) -> None:
        self._write("add_summary", summary, global_step)

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        values = [tf.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self.add_summary(tf.Summary(value=values), step)

    def add_trace(self, run_metadata: tf.RunMetadata, step: int) -> None:
        tagged = {"tag": f"step_{step}", "run_metadata": run_metadata.SerializeToString()}
        self._write("add_event", tf.Event(wall_time=time.time(), step=step, tagged_run_metadata=tagged))

    def mark_start(self, first_step: int) -> None:
        """Make TensorBoard drop what an interrupted run logged from this step on."""
        self._write("add_session_log", tf.SessionLog(status=tf.SessionLog.START), first_step)

    def flush(self) -> None:
        if self._was_removed():
            self._open()
        self._write("flush")

    def close(self) -> None:
        _tf.forget_event_writer(self._directory)

    def _open(self) -> None:
        if not self._event_files():
            _tf.forget_event_writer(self._directory)  # The directory has been emptied since that writer was made.
        with files.writing(self._directory):
            files.gfile.makedirs(self._directory)
            with tf.Graph().as_default() if tf.executing_eagerly() else contextlib.nullcontext():
                self.writer = self._given or tf.summary.FileWriterCache.get(self._directory)
            if not self._given:
                self.writer.flush()  # Its thread makes the file, whose name is needed now.
        self._newest_file = self._event_files()[-1:]

    def _event_files(self) -> list[str]:
        return sorted(name for name in files.list_names(self._directory) if "tfevents" in name)

    def _was_removed(self) -> bool:
        return not all(files.gfile.exists(os.path.join(self._directory, name)) for name in self._newest_file)

    def _write(self, method: str, *args: Any) -> None:
        try:
            with files.writing(self._directory):
                getattr(self.writer, method)(*args)
        except OSError:
            _tf.forget_event_writer(self._directory)
            if not self._was_removed():
                raise
            self._open()
            self._write(method, *args)
