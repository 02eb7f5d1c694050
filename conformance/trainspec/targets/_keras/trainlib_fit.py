"""Runs a scenario through `trainlib.fit`, with a Keras model and Keras' optimizers."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

import trainlib
from trainspec import (
    Batch,
    CutOff,
    Data,
    Ended,
    EpochEnded,
    Event,
    Logged,
    OnReplica,
    Recorder,
    Rivals,
    Saved,
    Scenario,
    Validated,
)
from trainspec.harness.tf_data import untuned
from trainspec.spec.defaults import unless_default
from trainspec.targets._keras.model import (
    Network,
    Weights,
    augmented,
    columns_of,
    copies_of,
    device_of,
    loss_for,
    placed,
    values_of,
)
from trainspec.targets._keras.optimizers import curve_for, optimizer_for
from trainspec_fixtures.problems import Arrays


class Reporter(trainlib.Handler):
    def __init__(self, scenario: Scenario, weights: Weights) -> None:
        self.recorders = [Recorder(scenario) for _ in range(scenario.replicas)]
        self.has_crashed, self._scenario, self._weights = False, scenario, weights

    def listen(self, replica: int, batch: Batch) -> None:
        try:
            self.recorders[replica].batch(**vars(batch))
        except CutOff:
            self.has_crashed = True  # TensorFlow will make an error of its own of it.
            raise

    def add(self, event: Event) -> None:
        for recorder in self.recorders:
            recorder.add(event)

    @property
    def events(self) -> list[Event]:
        # A replica whose share of a batch of one is empty runs that example too, at no weight.
        examples = len(self._scenario.problem.table["row"])
        for first, *others in zip(*([e for e in own.events if isinstance(e, Batch)] for own in self.recorders)):
            for other in others:
                if list(other.rows) == list(first.rows) and len(first.rows) == 1 and first.rows[0] < examples:
                    other.rows = []
        return [OnReplica(index, event) for index, own in enumerate(self.recorders) for event in own.events]

    def begin(self, driver: Any) -> None:
        self._history = driver.history
        for recorder in self.recorders:
            recorder.finished = recorder.finished or driver.iteration

    def after_iteration(self, message: trainlib.IterationMessage) -> None:
        if not message.is_training:
            return
        loss = 0.0 if self._scenario.rivals else message.output_for(trainlib.CONSOLE)["loss"]
        for recorder, variables in zip(self.recorders, copies_of(self._weights)):
            recorder.step(loss, variables, device_of(self._weights))
        if self._scenario.log_every and self._history["step"][-1:] == [message.current_iter]:
            self.recorders[0].add(Logged(*(self._history[name][-1] for name in ("step", "loss", "learning_rate"))))
        message.should_stop = self.recorders[0].finished == self._scenario.request_stop

    def after_epoch(self, message: trainlib.IterationMessage) -> None:
        self.add(EpochEnded())

    def after_validation(self, message: trainlib.IterationMessage, scores: Mapping[str, float]) -> None:
        self.add(Validated(scores["loss"]))

    def state_to_save(self) -> None:
        self.recorders[0].add(Saved())


def run(
    scenario: Scenario, until_step: int | None, logdir: Path | None, keras_clips: bool, traces_loss: bool
) -> list[Event]:
    keras.utils.set_random_seed(scenario.data.seed if scenario.data else 0)
    listens, scenario = scenario.data is not None, scenario.in_epochs(until_step)
    data = scenario.data or Data()
    with placed(scenario) as scope:
        with scope:
            networks = [Network(scenario, part) for part in (("generator", "critic") if scenario.rivals else ("",))]
            if scenario.rivals:
                step = _gan_step(scenario, *networks)
            else:
                step = _step(scenario, networks[0], keras_clips, traces_loss)
        weights = {name: weight for network in networks for name, weight in network.named().items()}
        reporter = Reporter(scenario, weights)
        networks[0].listener = reporter.listen if listens else None
        dataset = _dataset_of(scenario.problem.table)
        dataset = augmented(dataset) if data.augment else dataset
        dataset = (dataset.shuffle(len(dataset)) if data.shuffle else dataset).batch(data.batch_size, data.drop_last)
        dataset = dataset.take(data.batches_per_epoch) if data.batches_per_epoch else dataset
        options = unless_default(_options(scenario, reporter), log_every=None, restore_best=False)
        for _ in range(2 if scenario.second_fit else 1):
            try:
                trainlib.fit(step, dataset, logdir, until_step, data.epochs, **options)
            except tf.errors.OpError:
                if reporter.has_crashed:
                    raise CutOff(reporter.events) from None
                raise
            # A fit ends by putting the averages into the model.
            ended = Ended(values_of(weights), averages=values_of(weights) if scenario.average else None)
            reporter.add(ended)
        if scenario.keep_best and logdir:
            trainlib.warm_start(networks, logdir / "best")
            ended.best, ended.best_files = values_of(weights), Recorder.read_files(logdir / "best")
    return reporter.events


def _dataset_of(table: Arrays) -> tf.data.Dataset:
    columns = (
        columns_of(table) if "real" not in table else ({key: table[key] for key in ("row", "inputs")}, table["real"])
    )
    return untuned(tf.data.Dataset.from_tensor_slices(columns))


def _options(scenario: Scenario, reporter: Reporter) -> dict[str, Any]:
    handlers: list[trainlib.Handler] = [reporter]
    options: dict[str, object] = {"handlers": handlers}
    options.update(log_every=scenario.log_every, restore_best=scenario.restore_best)
    if scenario.saving:
        options["save_every"] = "{} {}".format(*scenario.saving).replace("update", "step")
    if scenario.validation:
        held_out, metric = _dataset_of(scenario.problem.held_out), scenario.validation.metric
        held_out = held_out.shuffle(len(held_out)) if scenario.validation.shuffle else held_out
        options["validation"] = held_out.batch(scenario.validation.batch_size)
        options["validate_every"] = "{} {}".format(*scenario.validation.every).replace("update", "step")
        scripted = lambda: np.float64(reporter.recorders[0].score())  # noqa: E731
        options["metrics_fn"] = lambda _: {metric: tf.numpy_function(scripted, [], tf.float64)}
        monitoring: dict[str, Any] = {"score": metric}
        if scenario.validation.mode:
            monitoring["mode"] = scenario.validation.mode
        if scenario.curve and scenario.curve.kind == "plateau":
            factor, patience = scenario.curve.factor, scenario.curve.patience
            handlers.append(trainlib.ReduceRateOnPlateau(factor=factor, patience=patience, **monitoring))
        if scenario.stopping:
            handlers.append(trainlib.EarlyStopping(**scenario.stopping._asdict(), **monitoring))
        if scenario.keep_best or scenario.restore_best:
            handlers.append(trainlib.BestCheckpoint(**monitoring))
    return options


def _step(scenario: Scenario, model: Network, keras_clips: bool, traces_loss: bool) -> Any:
    weights, loss = model.named(), loss_for(scenario)
    data = scenario.data or Data()

    def loss_fn(batch: tuple[tf.Tensor, ...]) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        mean = loss(batch[1], model(batch[0], training=True), *batch[2:])
        return (mean, tf.reduce_sum(batch[2])) if len(batch) > 2 else mean

    # The step does the rest.
    plain = scenario.but(data=data._replace(accumulate=1), schedule=None, curve=None)
    options: dict[str, Any] = {}
    if not keras_clips:
        plain = plain.but(clip_norm=None, clip_global_norm=None)
        options.update(clip_gradients=scenario.clip_global_norm)
        options.update(transform_grads_fn=scenario.clip_norm and trainlib.clip_gradient_norms_fn(scenario.clip_norm))
    groups = {}
    for factor in sorted({scenario.group_rates.get(name, 1.0) for name in scenario.trained}):
        optimizer = optimizer_for(
            plain.but(optimizer=plain.optimizer._replace(rate=factor * plain.optimizer.rate)), weights
        )
        if scenario.loss_scale:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, scenario.loss_scale)
        # In the model's own order, as from `trainable_variables`.
        names = [name for name in weights if name in scenario.trained]
        groups[optimizer] = [weights[name] for name in names if scenario.group_rates.get(name, 1.0) == factor]
    options.update(
        accumulate=data.accumulate,
        gradient_multipliers={weights[name].value.ref(): factor for name, factor in scenario.multipliers.items()},
        learning_rate_decay_fn=_decay_fn(scenario),
        decay_by="epoch" if scenario.curve and scenario.curve.unit == "epoch" else "step",
        skip_overflows=scenario.skip_overflows,
    )
    return trainlib.create_train_step(
        tf.function(loss_fn) if traces_loss else loss_fn,
        # Given one optimizer, the step finds the variables to train.
        groups if scenario.group_rates else optimizer,
        model,
        **unless_default(options, accumulate=1, gradient_multipliers={}, decay_by="step", skip_overflows=False),
    )


def _decay_fn(scenario: Scenario) -> Callable[[float, tf.Tensor], tf.Tensor] | None:
    curve = scenario.curve
    if scenario.schedule:
        kind, decay_steps, decay_rate, start, stop, floor, staircase = scenario.schedule
        return trainlib.create_learning_rate_decay_fn(
            kind, decay_steps, decay_rate, start, stop or 1e9, floor, staircase
        )
    if curve is None or curve.kind == "plateau":
        return None
    if curve.kind in ("piecewise", "interpolated"):
        factors = {step: curve.factor**n for n, step in enumerate(curve.boundaries, 1)}
        decay_fn = trainlib.piecewise_decay_fn(factors, interpolate=curve.kind == "interpolated")
    else:
        factor_at = curve_for(curve._replace(warmup=0), 1.0)
        decay_fn = lambda lr, step: lr * factor_at(step)  # noqa: E731
    return trainlib.with_warmup(decay_fn, curve.warmup) if curve.warmup else decay_fn


def _gan_step(scenario: Scenario, generator: Network, critic: Network) -> Any:
    rivals = scenario.rivals or Rivals()
    halves = {"label_smoothing": 0.0, "real_weights": 0.5, "generated_weights": 0.5}
    return trainlib.create_gan_step(
        generator,
        critic,
        optimizer_for(scenario, {}),
        optimizer_for(scenario, {}),
        trainlib.losses.modified_generator_loss,
        functools.partial(trainlib.losses.modified_discriminator_loss, **halves),
        trainlib.GANTrainSteps(rivals.generator_steps, rivals.critic_steps),
    )
