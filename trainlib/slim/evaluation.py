"""`slim.evaluation`: the loops of `train_eval`, with a count of batches and summaries built in."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import Feeds, Fetches, Path, graph_mode_only
from trainlib.slim import train_eval
from trainlib.slim.learning import USE_DEFAULT, is_default
from trainlib.slim.train_eval import (
    StopAfterNEvalsHook,
    SummaryAtEndHook,
    checkpoints_iterator,
    evaluate_repeatedly,
    get_or_create_eval_step,
    wait_for_new_checkpoint,
)

__all__ = [
    "StopAfterNEvalsHook",
    "SummaryAtEndHook",
    "checkpoints_iterator",
    "evaluate_once",
    "evaluate_repeatedly",
    "evaluation_loop",
    "get_or_create_eval_step",
    "wait_for_new_checkpoint",
]


@graph_mode_only
def evaluate_once(
    master: str,
    checkpoint_path: Path,
    logdir: Path,
    num_evals: int | None = 1,
    initial_op: Fetches = None,
    initial_op_feed_dict: Feeds | None = None,
    eval_op: Fetches = None,
    eval_op_feed_dict: Feeds | None = None,
    final_op: Fetches = None,
    final_op_feed_dict: Feeds | None = None,
    summary_op: Fetches = USE_DEFAULT,
    summary_op_feed_dict: Feeds | None = None,
    variables_to_restore: Any = None,
    session_config: tf.ConfigProto | None = None,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
) -> Any:
    """Restore a checkpoint, run `eval_op` `num_evals` times, write summaries, and return `final_op`'s value.

    With `num_evals` None it runs until the input ends. `summary_op` is all summaries by default, and None writes none.
    `variables_to_restore` is as a `Saver` takes it. `initial_op` runs only if there is no checkpoint to restore.
    """
    hooks = _with_own_hooks(hooks, num_evals, logdir, summary_op, summary_op_feed_dict)
    scaffold = tf.train.Scaffold(initial_op, initial_op_feed_dict, saver=_saver_of(variables_to_restore))
    ops = eval_op, eval_op_feed_dict, final_op, final_op_feed_dict
    return train_eval.evaluate_once(checkpoint_path, master, scaffold, *ops, hooks, session_config)


@graph_mode_only
def evaluation_loop(
    master: str,
    checkpoint_dir: Path,
    logdir: Path,
    num_evals: int | None = 1,
    initial_op: Fetches = None,
    initial_op_feed_dict: Feeds | None = None,
    init_fn: Any = None,
    eval_op: Fetches = None,
    eval_op_feed_dict: Feeds | None = None,
    final_op: Fetches = None,
    final_op_feed_dict: Feeds | None = None,
    summary_op: Fetches = USE_DEFAULT,
    summary_op_feed_dict: Feeds | None = None,
    variables_to_restore: Any = None,
    eval_interval_secs: float = 60,
    max_number_of_evaluations: int | None = None,
    session_config: tf.ConfigProto | None = None,
    timeout: float | None = None,
    timeout_fn: Callable[[], Any] | None = None,
    hooks: Iterable[tf.train.SessionRunHook] | None = None,
) -> Any:
    """As `evaluate_once`, for each new checkpoint, with the waiting of `evaluate_repeatedly`.

    There is always a checkpoint to restore, so `initial_op` and `init_fn` never run. They did not in the original.
    """
    hooks = _with_own_hooks(hooks, num_evals, logdir, summary_op, summary_op_feed_dict)
    scaffold = tf.train.Scaffold(initial_op, initial_op_feed_dict, init_fn, saver=_saver_of(variables_to_restore))
    ops = eval_op, eval_op_feed_dict, final_op, final_op_feed_dict
    ends = max_number_of_evaluations, timeout, timeout_fn
    return evaluate_repeatedly(checkpoint_dir, master, scaffold, *ops, eval_interval_secs, hooks, session_config, *ends)


def _with_own_hooks(
    hooks: Any, num_evals: int | None, logdir: Path, summary_op: Fetches, feeds: Feeds | None
) -> list[tf.train.SessionRunHook]:
    summary_op = tf.summary.merge_all() if is_default(summary_op) else summary_op
    own = [StopAfterNEvalsHook(num_evals)]
    if summary_op is not None:
        own.append(SummaryAtEndHook(logdir, summary_op=summary_op, feed_dict=feeds))
    return [*own, *(hooks or ())]


def _saver_of(variables: Any) -> Any:
    return None if variables is None else tf.train.Saver(variables)
