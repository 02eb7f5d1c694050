"""Keras 3's `fit`, on whichever backend is set."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np

if int(keras.__version__.partition(".")[0]) < 3:
    raise ImportError(f"this target needs Keras 3, not {keras.__version__}")

from trainspec import Data, Ended, EpochEnded, Event, OnReplica, Recorder, Rivals, Scenario, Unsupported
from trainspec.spec.defaults import unless_default
from trainspec.targets._common import KERAS_DIALECT
from trainspec.targets._keras.callbacks import BEST, Reporter, callbacks_for
from trainspec.targets._keras.model import (
    BACKEND,
    Network,
    augmented,
    columns_of,
    device_of,
    loaded,
    loss_for,
    placed,
    values_of,
)
from trainspec.targets._keras.optimizers import optimizer_for
from trainspec_fixtures.problems import Arrays

needs = "Keras 3.12 or later, and the backend that KERAS_BACKEND names"
packages = ["keras"]

if BACKEND == "tensorflow":
    import tensorflow as tf

    from trainspec.harness.tf_data import untuned, untuned_by_default

# Of `fit`, as its documentation gives them.
_DEFAULTS = {"batch_size": 32, "epochs": 1, "shuffle": True, "steps_per_epoch": None, "validation_freq": 1}


def _compiling() -> dict[str, object]:
    """Where TensorFlow sees a GPU, Keras would choose XLA, from which the model cannot report its batches."""
    return {"jit_compile": False} if BACKEND == "tensorflow" and tf.config.list_physical_devices("GPU") else {}


def _as_keywords(table: Arrays) -> dict[str, object]:
    return dict(zip(("x", "y", "sample_weight"), columns_of(table)))


class Fit:
    features = {
        *("batch_norm", "masked_batch_norm", "dropout", "embedding", "tied", "train_only", "frozen_statistics"),
        *("ftrl", "adamw", "nesterov", "amsgrad", "adamax", "nadam", "adadelta", "lion", "lamb", "no_decay"),
        *("clip_global_norm", "clip_norm", "clip_value", "loss_scale", "bfloat16", "mixed_bfloat16"),
        *("schedule", "curve", "warmup", "linear", "polynomial", "cosine", "cosine_restarts", "piecewise", "plateau"),
        *("curve_by_epoch", "weight_penalty", "activity_penalty", "non_negative", "average", "rivals", "log_every"),
        *("data", "shuffle", "accumulate", "batches_per_epoch", "resume", "save_by_epoch", "resume_pending"),
        *("validate_by_epoch", "stopping", "keep_best", "restore_best", "request_stop", "second_fit"),
        *("default_mode", "validate_with_average", "best_files", "reordered", "cosine_holds"),
        # JAX has float64 only by a switch for the whole process, and MirroredStrategy is TensorFlow's.
        *{"tensorflow": ("float64", "replicas", "replica_draws"), "torch": ("float64",)}.get(BACKEND, ()),
    }
    dialect = {
        **KERAS_DIALECT,
        "restored_settings": "constant_rate",
        "window_weighting": "equal",
        "short_window": "carried",
        "schedule_counts": "micro_batches",
        "replica_weighting": "equal",
        "second_fit": "restarts",
        "logged_loss": "epoch_so_far",
        "validation_draws": "loader_seed" if BACKEND == "torch" else "none",
        "validated_weights": "trained",
    }
    steps_per_execution = 1
    swaps_averages = False

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        if (scenario.log_every or 1) > 1:
            raise Unsupported("interval for its logs")
        keras.utils.set_random_seed(scenario.data.seed if scenario.data else 0)
        with placed(scenario) as scope, untuned_by_default() if BACKEND == "tensorflow" else contextlib.nullcontext():
            if scenario.rivals:
                return _train_rivals(scenario)
            with scope:
                model = self.model(scenario)
                options = _compiling()
                options.update(unless_default({"steps_per_execution": self.steps_per_execution}, steps_per_execution=1))
                if scenario.validation and scenario.validation.metric == "accuracy":
                    options["metrics"] = ["accuracy"]  # Its callbacks ask the compiled metric for a direction.
                model.compile(self.optimizer(scenario, model), loss_for(scenario), **options)
            if scenario.data is None:
                return _train_on_given_batches(scenario, model, until_step or 0, workdir)
            return self._fit(scenario, model, workdir)

    def model(self, scenario: Scenario) -> Network:
        return Network(scenario)

    def optimizer(self, scenario: Scenario, model: Network) -> keras.Optimizer | str:
        optimizer = optimizer_for(scenario, model.named())
        return keras.optimizers.LossScaleOptimizer(optimizer, scenario.loss_scale) if scenario.loss_scale else optimizer

    def loading(self, scenario: Scenario) -> dict[str, object]:
        data = scenario.data or Data()
        batches = math.ceil(len(scenario.problem.table["row"]) / data.batch_size)
        # With `steps_per_epoch`, an epoch goes on where the last one ended. If the arrays run out, it ends and warns.
        if batches % scenario.epoch_length and batches < scenario.epoch_length * (data.epochs or 0):
            raise Unsupported("way to repeat arrays that run out in mid-epoch")
        return {**_as_keywords(scenario.problem.table), "batch_size": data.batch_size, "shuffle": data.shuffle}

    def _fit(self, scenario: Scenario, model: Network, workdir: Path) -> list[Event]:
        data = scenario.data or Data()
        reporter = Reporter(scenario, sees_each_batch=self.steps_per_execution == 1)
        model.listener = reporter.listen
        options: dict[str, object] = {"epochs": data.epochs, "steps_per_epoch": data.batches_per_epoch, "verbose": 0}
        callbacks = callbacks_for(scenario, workdir, self.swaps_averages)
        options.update(self.loading(scenario), callbacks=[reporter, *callbacks])
        if scenario.validation:
            options.update(validation_data=columns_of(scenario.problem.held_out))
            if scenario.validation.batch_size != options.get("batch_size"):
                options.update(validation_batch_size=scenario.validation.batch_size)
            options.update(validation_freq=scenario.validation.every.n)
        for _ in range(2 if scenario.second_fit else 1):
            model.fit(**unless_default(options, **_DEFAULTS))
            # A fit ends by putting the averages into the model.
            ended = Ended(values_of(model.named()), averages=values_of(model.named()) if scenario.average else None)
            reporter.recorder.events += [OnReplica(index, ended) for index in range(scenario.replicas)]
        if scenario.keep_best:
            ended.best = values_of(loaded(scenario, workdir / BEST, model.deferred).named())
            ended.best_files = Recorder.read_files(workdir / BEST)  # An archive that is not compressed.
        return reporter.recorder.events


def _train_on_given_batches(scenario: Scenario, model: Network, until_step: int, workdir: Path) -> list[Event]:
    """`fit` has no limit in steps, so one epoch holds the batches that are left."""
    saved, note = workdir / "model.keras", workdir / "settings.txt"
    settings = repr({**vars(scenario), "problem": scenario.problem.declared})
    if saved.exists() and note.read_text() == settings:
        model = loaded(scenario, saved, model.deferred)
    elif saved.exists():
        # `load_model` would bring back the old settings, so an edited script loads the weights into its own model.
        model.optimizer.build(model.trainable_variables)
        model.load_weights(saved)
    finished = int(keras.ops.convert_to_numpy(model.optimizer.iterations))
    batches = [scenario.problem.batch(number) for number in range(finished + 1, until_step + 1)]
    reporter = Reporter(scenario)
    if batches:
        table = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
        size = len(batches[0]["inputs"])
        model.fit(**_as_keywords(table), batch_size=size, shuffle=False, callbacks=[reporter], verbose=0)
        model.save(saved)
        note.write_text(settings)
    return reporter.recorder.events


def _train_rivals(scenario: Scenario) -> list[Event]:
    """By `trainable` and `train_on_batch`, which work on every backend."""
    data = scenario.data or Data()
    rivals = scenario.rivals or Rivals()
    generator, critic = Network(scenario, "generator"), Network(scenario, "critic")
    stacked = keras.Sequential([keras.Input(scenario.problem.table["inputs"].shape[1:]), generator, critic])
    for model in (critic, stacked):
        model.compile(optimizer_for(scenario, {}), loss_for(scenario), **_compiling())
    recorder, weights, ids = Recorder(scenario), {**generator.named(), **critic.named()}, scenario.problem.table["row"]
    for _ in range(data.epochs or 0):
        for batch in map(scenario.problem.rows, np.split(ids, range(data.batch_size, len(ids), data.batch_size))):
            recorder.batch(batch["row"])
            ones = np.ones((len(batch["row"]), 1), np.float32)
            critic.trainable = rivals.role_after(recorder.finished) == "critic"
            if critic.trainable:
                judged = np.vstack([batch["real"], keras.ops.convert_to_numpy(generator(batch["inputs"]))])
                critic.train_on_batch(judged, np.vstack([ones, 0 * ones]))
            else:
                stacked.train_on_batch(batch["inputs"], ones)
            recorder.step(0.0, values_of(weights), device_of(weights))
        recorder.add(EpochEnded())
    return [*recorder.events, Ended(values_of(weights))]


class StaticScale(Fit):
    requirements = ["PRECISION-00[134]"]

    def optimizer(self, scenario: Scenario, model: Network) -> keras.Optimizer | str:
        return optimizer_for(scenario, model.named(), loss_scale_factor=scenario.loss_scale)


class BothScales(StaticScale):
    requirements = ["PRECISION-001"]

    def optimizer(self, scenario: Scenario, model: Network) -> keras.Optimizer | str:
        inner = super().optimizer(scenario, model)
        return keras.optimizers.LossScaleOptimizer(inner) if scenario.loss_scale else inner


class AutomaticScale(Fit):
    """`compile` adds the loss scaling by itself, at its own initial scale."""

    requirements = ["PRECISION-00[1-5]", "LOG-003"]

    def model(self, scenario: Scenario) -> Network:
        model = super().model(scenario)
        if scenario.loss_scale:
            # It goes by the model's policy. The layers keep theirs, as float16's rounding would hide a wrong scale.
            model.dtype_policy, model.autocast = "mixed_float16", False
        return model

    def optimizer(self, scenario: Scenario, model: Network) -> keras.Optimizer | str:
        return optimizer_for(scenario, model.named())


class Deferred(Fit):
    """A model that Keras builds, whose layers are set up by their constructors and the global dtype policy."""

    requirements = [
        *("STEP-007", "ACCUM-001", "MODEL-00[12478]", "PRECISION-007", "RESUME-00[26]", "RESUME-021", "STOP-013"),
        "REPLICA-001",
    ]

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(scenario.dtype)
        try:
            return super().run(scenario, until_step, workdir)
        finally:
            keras.config.set_dtype_policy(before)

    def model(self, scenario: Scenario) -> Network:
        model = Network(scenario, deferred=True)
        if scenario.saving:
            model(columns_of(scenario.problem.table)[0])  # BackupAndRestore refuses a model that is not built.
        return model


class SeveralSteps(Fit):
    """Callbacks hear of the last step of each execution alone, so only the batches are judged."""

    steps_per_execution = 4
    requirements = ["DATA-00[123]", "VALID-009"]


class FromDataset(Fit):
    features = Fit.features | {"drop_last", "augment"}
    requirements = ["DATA-00[14568]", "DATA-01[16]"] if BACKEND == "tensorflow" else []

    def loading(self, scenario: Scenario) -> dict[str, object]:
        data = scenario.data or Data()
        dataset = untuned(tf.data.Dataset.from_tensor_slices(columns_of(scenario.problem.table)))
        dataset = augmented(dataset) if data.augment else dataset
        dataset = dataset.shuffle(len(dataset)) if data.shuffle else dataset
        return {"x": dataset.batch(data.batch_size, data.drop_last), "shuffle": False}


class SwapsAverages(Fit):
    """Its way to validate the moving average."""

    swaps_averages = True
    dialect = {**Fit.dialect, "validated_weights": "average"}
    requirements = ["VALID-012", "STOP-022", "RESUME-036"]


class Defaults(Fit):
    """An optimizer that is given by its name alone. It is then not the scenario's, so it is held against itself."""

    own_model = True
    requirements = ["RESUME-00[4678]", "DATA-015", "VALID-002", "REPLICA-002"]

    def optimizer(self, scenario: Scenario, model: Network) -> str:
        return "adam" if scenario.optimizer.name == "adam" else "rmsprop"


class KerasTrainer(Fit):
    # So that a deviation can hold for one backend.
    versions = {f"keras_on_{BACKEND}": keras.__version__}
    variants = {
        "static_scale": StaticScale(),
        "both_scales": BothScales(),
        "auto_scale": AutomaticScale(),
        "deferred": Deferred(),
        "steps_per_execution": SeveralSteps(),
        "tf_data": FromDataset(),
        "swap_ema": SwapsAverages(),
        "defaults": Defaults(),
    }
