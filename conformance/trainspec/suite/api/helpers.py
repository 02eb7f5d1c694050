"""Small tools for the API tier."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import re
import threading
import time
import warnings
from typing import Any, Callable, Iterator

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

# For `train`, when nothing is to be written.
NO_FILES: dict[str, Any] = {"logdir": None, "save_checkpoint_secs": None, "save_summaries_steps": None}


def variable(name: str, value: Any, resource: bool = True, trainable: bool = True, dtype: Any = np.float32) -> Any:
    return tf.get_variable(name, initializer=np.array(value, dtype), use_resource=resource, trainable=trainable)


def sgd(rate: Any = 1.0) -> Any:
    return tf.train.GradientDescentOptimizer(rate)


def stop_at(step: int) -> Any:
    return tf.train.StopAtStepHook(last_step=step)


def initialized_session(config: Any = None) -> Any:
    session = tf.Session(config=config)
    session.run(tf.global_variables_initializer())
    if tf.local_variables():
        session.run(tf.local_variables_initializer())
    return session


def state_of(session: Any) -> dict[str, Any]:
    """A copy of every global variable, by name."""
    return {name: np.array(value) for name, value in session.run({v.op.name: v for v in tf.global_variables()}).items()}


def stored_in(path: Any) -> dict[str, Any]:
    """Every value in a checkpoint, or in a directory's latest one."""
    prefix = tf.train.latest_checkpoint(str(path)) if os.path.isdir(path) else str(path)
    assert prefix, f"{path} holds no checkpoint."
    reader = tf.train.NewCheckpointReader(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def summaries_in(directory: Any) -> dict[str, dict[int, float]]:
    """The values in a directory's event files, by tag and step. A histogram gives its sum."""
    found: dict[str, dict[int, float]] = {}
    if not os.path.isdir(directory):
        return found
    for name in sorted(name for name in os.listdir(directory) if "tfevents" in name):
        # A writer that is still open may have written half a record.
        with contextlib.suppress(tf.errors.DataLossError):
            for event in tf.train.summary_iterator(os.path.join(directory, name)):
                for tag, value in summary_values(event.summary).items():
                    found.setdefault(tag, {})[event.step] = value
    return found


def events_in(directory: Any) -> list[Any]:
    names = sorted(name for name in os.listdir(directory) if "tfevents" in name)
    return [event for name in names for event in tf.train.summary_iterator(os.path.join(directory, name))]


def start_marks_in(directory: Any) -> list[int]:
    """The steps from which TensorBoard drops what was logged before."""
    return sorted({event.step for event in events_in(directory) if event.session_log.status == tf.SessionLog.START})


def summary_values(summary: Any) -> dict[str, float]:
    """A `Summary`, parsed or not, by tag. A histogram gives its sum."""
    summary = tf.Summary.FromString(summary) if isinstance(summary, bytes) else summary
    return {value.tag: value.histo.sum if value.HasField("histo") else value.simple_value for value in summary.value}


def call_with_none(function: Callable[..., Any]) -> Any:
    """With None for each argument that it must have."""
    parameters = inspect.signature(function).parameters.values()
    return function(*[None for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD])


def pause(seconds: float = 0.05) -> Any:
    """An op that takes its time. Putting it on one side of a race makes the other side win, if it is allowed to."""
    return tf.py_func(lambda: time.sleep(seconds), [], [])


@contextlib.contextmanager
def classic_control_flow() -> Iterator[None]:
    """Build conditionals and loops as TensorFlow 1 does, with their ops in the graph itself."""
    modern = getattr(tf, "control_flow_v2_enabled", bool)()
    if modern:
        tf.disable_control_flow_v2()
    try:
        yield
    finally:
        if modern:
            tf.enable_control_flow_v2()


@contextlib.contextmanager
def caught_warnings() -> Iterator[list[str]]:
    """Collect warnings of either kind, Python's or a logger's. The list is complete when the block ends."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if "deprecated" not in record.getMessage():
                messages.append(record.getMessage())

    collector, loggers = Collector(logging.WARNING), [logging.getLogger(), logging.getLogger("tensorflow")]
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        for logger in loggers:
            logger.addHandler(collector)
            stack.callback(logger.removeHandler, collector)
        yield messages
    noise = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ResourceWarning)
    messages += [str(warning.message) for warning in caught if not issubclass(warning.category, noise)]


@contextlib.contextmanager
def stuck_thread(seconds: float = 15) -> Iterator[Any]:
    """A hook that gives the coordinator a thread that ignores it. The block must end while that is still running."""
    released = threading.Event()
    thread = threading.Thread(target=released.wait, args=[seconds], daemon=True)

    class Starter(tf.train.SessionRunHook):
        def after_create_session(self, session: Any, coord: Any) -> None:
            coord.register_thread(thread)
            thread.start()

    try:
        yield Starter()
        assert thread.is_alive(), "The loop waited for the thread."
    finally:
        released.set()


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


class EveryStep(tf.train.SessionRunHook):
    """Fetches `fetches` with every step into `results`, and then calls `action(run_context)`."""

    def __init__(self, fetches: Any = None, action: Callable[[Any], Any] | None = None) -> None:
        self._fetches = fetches
        self._action = action
        self.results: list[Any] = []

    def before_run(self, run_context: Any) -> Any:
        return None if self._fetches is None else tf.train.SessionRunArgs(self._fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.results.append(run_values.results)
        if self._action:
            self._action(run_context)


class FinalState(tf.train.SessionRunHook):
    """Holds every global variable in `values`, as the run ends."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def end(self, session: Any) -> None:
        self.values = state_of(session)


@contextlib.contextmanager
def warning_from(file: str, match: str) -> Iterator[None]:
    """The block must warn, and blame a line of this file. Python shows a warning once for each line that it blames."""
    with pytest.warns(UserWarning, match=match) as caught:
        yield
    assert {each.filename for each in caught if re.search(match, str(each.message))} == {file}


@contextlib.contextmanager
def no_warning(match: str) -> Iterator[None]:
    with caught_warnings() as messages:
        yield
    assert not [text for text in messages if re.search(match, text)]


@contextlib.contextmanager
def tensorflow_log() -> Iterator[list[str]]:
    """Collect what TensorFlow's logger is told, from the INFO level up."""
    lines: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(record.getMessage())

    collector, logger, level = Collector(), logging.getLogger("tensorflow"), tf.logging.get_verbosity()
    logger.addHandler(collector)
    tf.logging.set_verbosity(tf.logging.INFO)
    try:
        yield lines
    finally:
        logger.removeHandler(collector)
        tf.logging.set_verbosity(level)
