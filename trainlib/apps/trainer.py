"""`ModelTrainer`: epochs of training on a list of towers, on the driver."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.apps.driver import Application, ApplicationDriver
from trainlib.apps.iterations import is_due
from trainlib.apps.towers import Team, Tower, check_towers, order_update_ops
from trainlib.core.arguments import Path, as_dtype, check_count, check_counts, check_non_negative, is_number
from trainlib.core.decay import create_learning_rate_decay_fn
from trainlib.core.endings import StallWatch
from trainlib.core.messages import CONSOLE, INFER, TF_SUMMARIES, TRAIN, VALID, IterationMessage, new_message
from trainlib.core.outline import Handler, logger
from trainlib.core.scores import EXAMPLES, MeanScores
from trainlib.graph.keras_checks import refuse_keras_optimizer

_DEFAULT_FLOOR = 1e-5


class _Batches:
    """A data set in batches. Batch n depends on n and the seed alone, so a resume needs no other state."""

    def __init__(self, name: str, data: Any, keys: Iterable[str], size: int, seed: int | None) -> None:
        if not isinstance(data, Mapping):
            raise TypeError(f"{name} must be a dict of arrays, not {type(data).__name__}.")
        missing = [key for key in keys if key not in data]
        if missing:
            raise ValueError(f"{name} lacks {missing}, which the towers take as inputs.")
        self._arrays = {key: np.asarray(data[key]) for key in keys}
        lengths = {key: len(array) if array.ndim else 0 for key, array in self._arrays.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise ValueError(f"The arrays of {name} must have one length, above 0, but have {lengths}.")
        self._examples = max(lengths.values())
        self._size = size
        self._seed = seed
        self._order_of = functools.lru_cache(maxsize=1)(self._order)
        self.per_epoch = -(-self._examples // size)
        self.sizes = {min(size, self._examples), self._examples % size or size}

    def _order(self, epoch: int) -> Any:
        if self._seed is None:
            return np.arange(self._examples)
        return np.random.RandomState([self._seed, epoch]).permutation(self._examples)

    def __getitem__(self, number: int) -> dict[str, Any]:
        epoch, position = divmod(number, self.per_epoch)
        indices = self._order_of(epoch)[position * self._size :][: self._size]
        return {key: array[indices] for key, array in self._arrays.items()}


class _Program(NamedTuple):
    team: Team
    fetches: dict[str, Any]
    gradient_summaries: tf.Tensor | None


class ModelTrainer:
    """Trains towers on shuffled epochs, validates on the way, and tests at the end.

    Each batch is split between the towers. Their gradients are clipped, then averaged by the size of their shares.
    Data sets are dicts of arrays. Intervals count steps, and 0 means never.

    Args:
        towers: `Tower`s of one graph.
        train_data: The training set. To resume a run, keep it, `batch_size` and `seed` the same.
        validation_data: Evaluated in full every `validation_every_n` steps; by default after each epoch.
        test_data: Evaluated when training ends.
        model_dir: For checkpoints and summaries. A run that is there is resumed.
        batch_size: Examples in a step, over all towers. An epoch's last batch may be smaller.
        epochs: How often to go through the training set.
        optimizer: Maps the learning rate to an optimizer.
        learning_rate: Cut to a tenth every `decay_every_epochs` (0 for never), down to `min_learning_rate`.
        min_learning_rate: By default 1e-5, and no floor for a `learning_rate` that is lower still.
        clip_value: The limit on each entry of a tower's gradient. None turns clipping off.
        seed: For the order of the examples.
        metrics_every_n: How often to report training's mean metrics and its examples per second.
        gradient_summaries_every_n: How often to write gradient histograms and norms.
        trace_every_n: How often to write a full trace.
        save_every_n: How often to save, besides at the end; by default after each epoch.
        handlers: The driver's, as are `scaffold` and `config`.
    """

    def __init__(
        self,
        towers: Sequence[Tower],
        train_data: Mapping[str, Any],
        validation_data: Mapping[str, Any] | None = None,
        test_data: Mapping[str, Any] | None = None,
        *,
        model_dir: Path = None,
        batch_size: int = 32,
        epochs: int = 1,
        optimizer: Callable[[tf.Tensor], Any] = tf.train.AdamOptimizer,
        learning_rate: float = 1e-3,
        decay_every_epochs: int = 10,
        min_learning_rate: float | None = None,
        clip_value: float | None = 5.0,
        seed: int = 0,
        validation_every_n: int | None = None,
        metrics_every_n: int = 100,
        gradient_summaries_every_n: int = 0,
        trace_every_n: int = 0,
        save_every_n: int | None = None,
        handlers: Iterable[Handler] = (),
        scaffold: tf.train.Scaffold | None = None,
        config: tf.ConfigProto | None = None,
    ) -> None:
        towers = list(towers)
        check_towers(towers)
        refuse_keras_optimizer(optimizer)
        if not callable(optimizer):
            raise TypeError(f"optimizer must be a class or a function that takes the learning rate, not {optimizer!r}.")
        check_count("batch_size", batch_size, minimum=1)
        check_counts(epochs=epochs, decay_every_epochs=decay_every_epochs, seed=seed, metrics_every_n=metrics_every_n)
        check_counts(gradient_summaries_every_n=gradient_summaries_every_n, trace_every_n=trace_every_n)
        check_non_negative("learning_rate", learning_rate)
        if clip_value is not None and not (is_number(clip_value) and clip_value > 0):
            raise ValueError(f"clip_value must be a positive number, or None for no clipping, not {clip_value!r}.")
        inputs = list(towers[0].inputs)
        batches = {TRAIN: _Batches("train_data", train_data, inputs, batch_size, seed)}
        if validation_data is not None:
            batches[VALID] = _Batches("validation_data", validation_data, inputs, batch_size, None)
        if test_data is not None:
            batches[INFER] = _Batches("test_data", test_data, inputs, batch_size, None)
        per_epoch = batches[TRAIN].per_epoch
        self._graph = towers[0].graph
        with self._graph.as_default():
            if min_learning_rate is None:
                # In the graph, because the learning rate may be a tensor.
                applies = as_dtype(learning_rate, tf.float64) >= _DEFAULT_FLOOR
                min_learning_rate = tf.cast(applies, tf.float64) * _DEFAULT_FLOOR
            decay: Any = create_learning_rate_decay_fn(
                "exponential_decay",
                per_epoch * max(decay_every_epochs, 1),
                0.1 if decay_every_epochs else 1.0,
                min_learning_rate=min_learning_rate,
                staircase=True,
            )
            decayed = decay(learning_rate, tf.train.get_or_create_global_step())
            programs = _build_programs(towers, batches, optimizer(decayed), decayed, clip_value)
        self._epochs = _Epochs(batches, programs, metrics_every_n, gradient_summaries_every_n, trace_every_n)
        self._driver = ApplicationDriver(
            self._epochs,
            model_dir,
            final_iter=epochs * per_epoch,
            validation_every_n=per_epoch if validation_every_n is None else validation_every_n,
            validation_max_iter=batches[VALID].per_epoch if VALID in batches else 0,
            save_every_n=per_epoch if save_every_n is None else save_every_n,
            handlers=[self._epochs, *handlers],
            scaffold=scaffold,
            config=config,
        )

    def train(self) -> dict[str, dict[str, float]]:
        """Train, and return the latest metrics under "training", "validation" and "test", where there are any."""
        with self._graph.as_default():
            self._driver.train()
        return self._epochs.latest


def _build_programs(
    towers: list[Tower],
    batches: Mapping[str, _Batches],
    optimizer: tf.train.Optimizer,
    decayed: tf.Tensor,
    clip_value: float | None,
) -> dict[tuple[str, int], _Program]:
    """What to run for each phase and batch size. A batch smaller than the team leaves towers out."""
    order_update_ops(towers)
    programs = {}
    by_team_size: dict[tuple[bool, int], _Program] = {}
    for phase, data in batches.items():
        for size in sorted(data.sizes, reverse=True):
            key = (phase == TRAIN, min(size, len(towers)))
            if key not in by_team_size:
                team = Team(towers[: key[1]])
                metrics = team.scores(is_training=phase == TRAIN)
                fetches, summaries = {CONSOLE: metrics, EXAMPLES: team.examples}, None
                if phase == TRAIN:
                    # The train op's value is the loss from before the update.
                    metrics["loss"], summaries = team.train_op(metrics, optimizer, clip_value)
                    fetches["learning_rate"] = decayed
                    with tf.control_dependencies([metrics["loss"]]):
                        fetches["global_step"] = tf.train.get_global_step().read_value()
                by_team_size[key] = _Program(team, fetches, summaries)
            programs[phase, size] = by_team_size[key]
    return programs


@dataclasses.dataclass
class _Epochs(Application, Handler):
    """Feeds the towers, and reports their metrics."""

    _batches: Mapping[str, _Batches]
    _programs: Mapping[tuple[str, int], _Program]
    _metrics_every_n: int
    _gradient_summaries_every_n: int
    _trace_every_n: int

    def begin(self, driver: ApplicationDriver) -> None:
        self._driver = driver
        self._evaluated = 0
        self.latest: dict[str, dict[str, float]] = {}
        self._training_metrics, self._examples, self._seconds = MeanScores(), 0, 0.0
        self._stall = StallWatch(driver.session.run(tf.train.get_global_step()))

    def set_iteration_update(self, message: IterationMessage) -> None:
        self._evaluated = 0 if message.is_training else self._evaluated + 1
        batch = self._batches[message.phase][message.current_iter - 1 if message.is_training else self._evaluated - 1]
        program = self._programs[message.phase, len(next(iter(batch.values())))]
        message.ops_to_run.update(program.fetches)
        message.data_feed_dict.update(program.team.feeds(batch))
        if message.is_training and is_due(message.current_iter, self._gradient_summaries_every_n):
            message.ops_to_run[TF_SUMMARIES] = program.gradient_summaries
        if message.is_training and is_due(message.current_iter, self._trace_every_n):
            message.run_options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
            message.run_metadata = tf.RunMetadata()

    def after_iteration(self, message: IterationMessage) -> None:
        if not message.is_training:
            return
        log = self._driver.event_log(TRAIN)
        if log and message.run_metadata is not None:
            log.add_trace(message.run_metadata, message.current_iter)
        self._stall.see(message.output_for("global_step"))
        self._training_metrics.add(message)
        self._examples += int(message.output_for(EXAMPLES))
        self._seconds += message.iter_duration
        self._learning_rate = float(message.output_for("learning_rate"))
        if is_due(message.current_iter, self._metrics_every_n):
            self._report_training()

    def after_validation(self, message: IterationMessage, scores: Mapping[str, float]) -> None:
        self._report(VALID, scores)

    def end(self, driver: ApplicationDriver) -> None:
        self._stall.end(driver.session.run(tf.train.get_global_step()))
        if self._examples:
            self._report_training()
        if INFER in self._batches:
            self._evaluated, metrics = 0, MeanScores()
            for _ in range(self._batches[INFER].per_epoch):
                message = new_message(driver.iteration, INFER)
                driver.run_vars(driver.session, message)
                metrics.add(message)
            self._report("test", metrics.means())

    def _report_training(self) -> None:
        extras = {"learning_rate": self._learning_rate, "examples_per_second": self._examples / self._seconds}
        self._report(TRAIN, {**self._training_metrics.means(), **extras})
        self._training_metrics, self._examples, self._seconds = MeanScores(), 0, 0.0

    def _report(self, name: str, metrics: Mapping[str, float]) -> None:
        self.latest[name] = dict(metrics)
        shown = ", ".join(f"{key}={value:.4g}" for key, value in metrics.items())
        logger.info("%s at step %d: %s", name, self._driver.iteration, shown)
        self._driver.write_scalars(name, metrics, self._driver.iteration)
