"""The train loop of TensorFlow 2 mode: its arguments, and what follows the run."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any, Callable, Iterable, Mapping

import tensorflow as tf

from trainlib.core import _tf
from trainlib.core.arguments import Path, as_path, check_count, check_counts, eager_mode_only
from trainlib.core.handlers import BestCheckpoint, HistoryHandler, MetricHandler, check_metric_names
from trainlib.core.outline import Handler, as_handlers
from trainlib.core.progress import ProgressHandler
from trainlib.eager.calls import MetricsFn, Validation
from trainlib.eager.feed import Feed, length_of
from trainlib.eager.run import FitRun, Interval, Plan
from trainlib.eager.saving import warm_start
from trainlib.eager.step import TrainStep


@eager_mode_only
def fit(
    step: TrainStep,
    dataset: tf.data.Dataset,
    logdir: Path,
    steps: int | None = None,
    epochs: int | None = None,
    validation: tf.data.Dataset | Callable[[], Mapping[str, float]] | None = None,
    handlers: Iterable[Handler] = (),
    *,
    metrics_fn: MetricsFn | None = None,
    validate_every: int | str | None = None,
    save_every: int | str = "600 seconds",
    log_every: int = 100,
    keep_checkpoints: int = 5,
    restore_best: bool = False,
    progress: bool = True,
) -> dict[str, list[Any]]:
    """Train, resuming from `logdir` if it holds a run. Return the history of this call, as lists by name.

    Example:
        history = fit(step, dataset.shuffle(1000).batch(32), "run", epochs=10, validation=held_out.batch(32))
        print(history["val_loss"][-1])

    Args:
        step: From `create_train_step` or `create_gan_step`.
        dataset: A `tf.data.Dataset` of whole batches. Under a strategy, each is shared out.
        logdir: Where checkpoints and summaries go. None writes nothing.
        steps: The updates to end at, counted across resumes. The dataset is read as often as that takes.
        epochs: The epochs to end at. With neither limit there is one.
        validation: A dataset, or a function that returns a dict of metrics.
        handlers: `Handler`s, such as `EarlyStopping`.
        metrics_fn: From a batch of `validation` to more metrics by name, each per example, as the batch's mean,
            or as a Keras metric that it has updated.
        validate_every: A number of steps, or text such as "2 epochs" or "50 batches". The default is each epoch, and
            100 steps on an endless dataset.
        save_every: The same, or "600 seconds". A run also saves at its start and its end.
        log_every: The steps between entries in the history and in TensorBoard.
        keep_checkpoints: How many. 0 keeps all.
        restore_best: At the end, load the weights that the `BestCheckpoint` handler has kept.
        progress: Show a bar, if standard error is a terminal.
    """
    if not isinstance(step, TrainStep):
        raise TypeError(f"step must come from create_train_step or create_gan_step, not {step!r:.200}.")
    step.model.check_unchanged()
    feed, handlers = Feed(dataset, step), as_handlers(handlers)
    is_endless = feed.length == tf.data.INFINITE_CARDINALITY
    check_counts(steps=steps or 0, epochs=epochs or 0, keep_checkpoints=keep_checkpoints)
    check_count("log_every", log_every, minimum=1)
    default = 100 if is_endless else "1 epoch"
    validating = _interval("validate_every", default if validate_every is None else validate_every, "step|epoch|batch")
    saving = _interval("save_every", save_every, "step|epoch|batch|second")
    if is_endless and (epochs is not None or "epoch" in (validating.unit, saving.unit, step.decay_by)):
        raise ValueError("The dataset is endless, so it has no epochs. Count in steps, or leave out its repeat().")
    if is_endless and steps is None and not handlers:
        raise ValueError("The dataset is endless, and nothing would end the run. Give `steps`.")
    evaluate = _evaluator(step, validation, metrics_fn, handlers)
    best = next((handler for handler in handlers if isinstance(handler, BestCheckpoint)), None)
    if restore_best and best is None:
        raise ValueError("restore_best needs a BestCheckpoint among the handlers.")
    limits = {unit: limit for unit, limit in [("step", steps), ("epoch", epochs)] if limit is not None}
    plan = Plan(limits or {"epoch": 1}, validating if evaluate else Interval(0), saving, log_every, keep_checkpoints)
    if not step.replicas.is_chief:
        handlers = [handler for handler in handlers if not isinstance(handler, HistoryHandler)]
    elif progress and not any(isinstance(handler, ProgressHandler) for handler in handlers):
        handlers.append(ProgressHandler())
    with _tf.outside_any_strategy():
        run = FitRun(step, feed, as_path(logdir), plan, evaluate, handlers)
        # After the last save, so that the logdir keeps the weights that training goes on from.
        if run.run():
            for weight, average in step.averages():
                weight.assign(average.read_value())
            if restore_best and best:
                _restore_best(step, os.path.join(as_path(logdir), best.folder))
    return run.history


def _restore_best(step: TrainStep, folder: str) -> None:
    try:
        warm_start(step.model.given, folder)
    except FileNotFoundError:
        warnings.warn("No validation gave a finite metric, so the model keeps its last weights.", stacklevel=4)


def _interval(name: str, given: Any, units: str) -> Interval:
    found = re.fullmatch(rf"\s*(\d+)\s*(?:({units})e?s?)?\s*", str(given).lower())
    if not found or not int(found[1]):
        raise ValueError(f'{name} must be a number of steps, or text such as "2 epochs" in {units}, not {given!r}.')
    return Interval(int(found[1]), found[2] or "step")


def _evaluator(step: TrainStep, validation: Any, metrics_fn: MetricsFn | None, handlers: list[Handler]) -> Any:
    following = [handler for handler in handlers if isinstance(handler, MetricHandler)]
    if metrics_fn is not None and not (callable(metrics_fn) and isinstance(validation, tf.data.Dataset)):
        raise TypeError("metrics_fn must be a function from a batch to a dict, and needs a dataset as `validation`.")
    if validation is None and following:
        raise ValueError(f"{type(following[0]).__name__} needs scores: the metrics of a dataset as `validation`.")
    if validation is None or callable(validation):
        return validation
    if length_of("validation", validation) == tf.data.INFINITE_CARDINALITY:
        raise ValueError("validation is endless. Leave out its repeat(), or take() a part of it.")
    evaluate = Validation(step, validation, metrics_fn)
    check_metric_names(handlers, [*evaluate.names, *evaluate.metrics])
    return evaluate
