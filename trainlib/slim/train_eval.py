"""The evaluation loops of `tf.contrib.training`, which tf-slim calls `train_eval`. They are at the top level too."""

from __future__ import annotations

import time
import warnings
from typing import Any, Callable, Iterable, Iterator

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Feeds, Fetches, Path, as_path, check_count, graph_mode_only
from trainlib.core.logdir.events import EventLog
from trainlib.core.logdir.stored import check_is_prefix, readable_prefix

__all__ = [
    "StopAfterNEvalsHook",
    "SummaryAtEndHook",
    "checkpoints_iterator",
    "evaluate_once",
    "evaluate_repeatedly",
    "get_or_create_eval_step",
    "wait_for_new_checkpoint",
]

StopAfterNEvalsHook = _tf.StopAfterNEvalsHook
get_or_create_eval_step = _tf.get_or_create_eval_step
wait_for_new_checkpoint = _tf.wait_for_new_checkpoint


def checkpoints_iterator(
    checkpoint_dir: Path,
    min_interval_secs: float = 0,
    timeout: float | None = None,
    timeout_fn: Callable[[], Any] | None = None,
) -> Iterator[str]:
    """Yield the newest checkpoint whenever there is a new one, at least `min_interval_secs` after the one before.

    When none has come for `timeout` seconds, it ends, unless `timeout_fn` returns False. TensorFlow 2.22's own asks
    that function after each checkpoint too, and so can pass over a run's last one.
    """
    latest = None
    while True:
        found = wait_for_new_checkpoint(as_path(checkpoint_dir), latest, timeout=timeout)
        if found:
            latest, next_at = found, time.monotonic() + min_interval_secs
            yield found
            time.sleep(max(0, next_at - time.monotonic()))
        elif timeout_fn is None or timeout_fn():
            return


class SummaryAtEndHook(tf.train.SessionRunHook):
    """Writes summaries once, at the global step, when an evaluation ends.

    Args:
        log_dir: Where to write them.
        summary_writer: Or what to write them with.
        summary_op: All of the graph's by default.
        feed_dict: For the summaries.
    """

    def __init__(
        self,
        log_dir: Path = None,
        summary_writer: tf.summary.FileWriter | None = None,
        summary_op: Fetches = None,
        feed_dict: Any = None,
    ) -> None:
        if log_dir is None and summary_writer is None:
            raise ValueError("SummaryAtEndHook needs a log_dir or a summary_writer.")
        self._log_dir, self._writer = as_path(log_dir), summary_writer
        self._given, self._feeds = summary_op, feed_dict

    def begin(self) -> None:
        self._summaries = tf.summary.merge_all() if self._given is None else self._given
        self._step = tf.train.get_or_create_global_step()

    def end(self, session: tf.Session) -> None:
        writer = self._writer or (self._log_dir and EventLog(self._log_dir))
        if writer:
            if self._summaries is not None:
                writer.add_summary(session.run(self._summaries, self._feeds), int(session.run(self._step)))
            writer.flush()


@graph_mode_only
def evaluate_once(
    checkpoint_path: Path,
    master: str = "",
    scaffold: tf.train.Scaffold | None = None,
    eval_ops: Fetches = None,
    feed_dict: Feeds | None = None,
    final_ops: Fetches = None,
    final_ops_feed_dict: Feeds | None = None,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
    config: tf.ConfigProto | None = None,
) -> Any:
    """Restore a checkpoint, run `eval_ops` until a hook stops them or the input ends, and return `final_ops`' values.

    Args:
        checkpoint_path: Its prefix, as `tf.train.latest_checkpoint` gives it. With None, the scaffold initialises.
        master: The TensorFlow server to run on.
        scaffold: For a saver that restores other variables, such as moving averages.
        eval_ops: What to run for each batch, such as metrics' updates. None runs nothing.
        feed_dict: For `eval_ops`.
        final_ops: What to fetch at the end.
        final_ops_feed_dict: For `final_ops`.
        hooks: Such as `StopAfterNEvalsHook` and `SummaryAtEndHook`.
        config: The session's `ConfigProto`.
    """
    path = as_path(checkpoint_path)
    if path:
        check_is_prefix(path)
    elif not getattr(scaffold, "init_fn", None):
        warnings.warn("There is no checkpoint_path, so the model is evaluated with its initial weights.", stacklevel=3)
    eval_ops = None if eval_ops is None else tf.nest.flatten(eval_ops)  # TensorFlow takes no nesting here.
    with readable_prefix(path) as readable, _tf.graph_left_open():
        given = scaffold, eval_ops, feed_dict, final_ops, final_ops_feed_dict, hooks, config
        return _tf.evaluate_once(readable or None, master, *given)


@graph_mode_only
def evaluate_repeatedly(
    checkpoint_dir: Path,
    master: str = "",
    scaffold: tf.train.Scaffold | None = None,
    eval_ops: Fetches = None,
    feed_dict: Feeds | None = None,
    final_ops: Fetches = None,
    final_ops_feed_dict: Feeds | None = None,
    eval_interval_secs: float = 60,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
    config: tf.ConfigProto | None = None,
    max_number_of_evaluations: int | None = None,
    timeout: float | None = None,
    timeout_fn: Callable[[], Any] | None = None,
) -> Any:
    """Call `evaluate_once` for each of `checkpoints_iterator`'s checkpoints. Return the last result, or None.

    `eval_interval_secs` is the iterator's `min_interval_secs`. A checkpoint that training removes before it is
    restored is passed over, and does not count towards `max_number_of_evaluations`.
    """
    if max_number_of_evaluations is not None:
        check_count("max_number_of_evaluations", max_number_of_evaluations)
    given = master, scaffold, eval_ops, feed_dict, final_ops, final_ops_feed_dict, list(hooks or ()), config
    result, count, directory = None, 0, as_path(checkpoint_dir)
    for path in checkpoints_iterator(directory, eval_interval_secs, timeout, timeout_fn):
        try:
            result, count = evaluate_once(path, *given), count + 1
        except (tf.errors.NotFoundError, ValueError):
            if tf.io.gfile.exists(f"{path}.index") or tf.train.latest_checkpoint(directory) == path:
                raise
            warnings.warn(f"The checkpoint {path} was removed before it could be evaluated.", stacklevel=3)
            continue
        if max_number_of_evaluations is not None and count >= max_number_of_evaluations:
            break
    if not count:
        warnings.warn(f"Nothing was evaluated: no checkpoint came in {directory}.", stacklevel=3)
    return result
