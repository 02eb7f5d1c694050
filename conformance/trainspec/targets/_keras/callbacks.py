"""Keras' own callbacks for a scenario, and the one that reports."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import keras
import numpy as np

from trainspec import (
    Batch,
    Data,
    EpochEnded,
    Logged,
    OnReplica,
    Recorder,
    Scenario,
    Step,
    Stopping,
    Unsupported,
    Validated,
    Validation,
)
from trainspec.spec.defaults import unless_default
from trainspec.targets._keras.model import BACKEND, copies_of, device_of
from trainspec.targets._keras.optimizers import curve_for

BEST = "best.keras"


class Reporter(keras.callbacks.Callback):
    """It must come first, since it hands the scripted metric to the others."""

    def __init__(self, scenario: Scenario, sees_each_batch: bool = True) -> None:
        super().__init__()
        self.recorder, self._scenario = Recorder(scenario), scenario
        self._sees_each_batch, self._in_a_batch = sees_each_batch, False
        self._accumulate, self._batches = scenario.data.accumulate if scenario.data else 1, 0

    def listen(self, replica: int, batch: Batch) -> None:
        # A replica's share of the last held-out batch may be empty, and would then pass for one of training.
        if not (batch.rows or batch.training):
            return
        # Keras also runs a model on made-up data, to build it.
        if self._in_a_batch and replica:
            self.recorder.add(OnReplica(replica, batch))
        elif self._in_a_batch:
            self.recorder.batch(**vars(batch))

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self.recorder.cut_if_due()
        self._in_a_batch = True
        self._before = self._trained() if self._accumulate > 1 else []
        if self._scenario.data is None:
            self.model.reset_metrics()  # The logged loss is otherwise the mean over the epoch so far.

    def _trained(self) -> list[np.ndarray]:
        """Those that only an update moves. Keras applies a constraint after every micro-batch."""
        free = (weight for weight in self.model.trainable_weights if weight.constraint is None)
        return [np.array(keras.ops.convert_to_numpy(weight)) for weight in free]

    def on_test_batch_begin(self, batch: int, logs: object = None) -> None:
        self._in_a_batch = True

    def on_test_batch_end(self, batch: int, logs: object = None) -> None:
        if BACKEND == "jax":
            import jax

            jax.effects_barrier()
        self._in_a_batch = False

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        # An optimizer's first variable counts micro-batches. Its `iterations` does so in some releases only.
        counter = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer).variables[0]
        if not self._batches:
            self._batches = int(keras.ops.convert_to_numpy(counter))
            if self._scenario.data and self._scenario.loss_scale:  # It leaves out those that overflowed.
                self._batches = epoch * self._scenario.epoch_length
            self.recorder.finished = self._batches // self._accumulate

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        self.on_test_batch_end(batch)
        self._batches += 1
        # No callback hears of an update. One is due as an accumulation cycle ends, or was made if a weight moved.
        is_update = not self._batches % self._accumulate or not all(map(np.array_equal, self._before, self._trained()))
        if not (self._sees_each_batch and is_update):
            return
        weights = self.model.named()  # On JAX, only asking for `model` brings them out of the compiled step.
        device = device_of(weights)
        first, *others = copies_of(weights)
        self.recorder.step(float(logs["loss"]), first, device)
        for index, variables in enumerate(others, 1):
            self.recorder.add(OnReplica(index, Step(self.recorder.finished, 0.0, variables, device)))
        if self._scenario.log_every:
            self.recorder.add(Logged(self.recorder.finished, float(logs["loss"])))
        self.model.stop_training |= self.recorder.finished == self._scenario.request_stop

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        for index in range(self._scenario.replicas):
            self.recorder.add(OnReplica(index, EpochEnded()))
            if "val_loss" in logs:
                self.recorder.add(OnReplica(index, Validated(float(logs["val_loss"]))))
                logs[_monitor(self._scenario)] = self.recorder.score()


def _monitor(scenario: Scenario) -> str:
    return f"val_{(scenario.validation or Validation()).metric}"


def callbacks_for(scenario: Scenario, workdir: Path, swaps_averages: bool) -> list[keras.callbacks.Callback]:
    own, found, curve = keras.callbacks, [], scenario.curve
    monitoring = {"monitor": _monitor(scenario)}
    if scenario.validation and scenario.validation.mode:
        monitoring["mode"] = scenario.validation.mode
    if curve and curve.kind == "plateau":
        found.append(own.ReduceLROnPlateau(factor=curve.factor, patience=curve.patience, min_delta=0, **monitoring))
    elif curve and curve.unit == "epoch":
        schedule = curve_for(curve, scenario.optimizer.rate)
        found.append(own.LearningRateScheduler(lambda epoch, _: float(schedule(epoch))))
    if scenario.keep_best:
        found.append(own.ModelCheckpoint(str(workdir / BEST), save_best_only=True, **monitoring))
    if scenario.stopping or scenario.restore_best:
        # Only EarlyStopping restores the best weights. With a patience of all the epochs, it does nothing else.
        stopping = scenario.stopping or Stopping((scenario.data or Data()).epochs or 0)
        options = {**stopping._asdict(), "restore_best_weights": scenario.restore_best}
        found.append(
            own.EarlyStopping(**unless_default(options, min_delta=0, restore_best_weights=False), **monitoring)
        )
    if swaps_averages and scenario.average:
        # Before those that keep the best weights, as its documentation says.
        found.insert(0, own.SwapEMAWeights(swap_on_epoch=True))
    if scenario.saving:
        if scenario.saving.n > 1:
            raise Unsupported("interval of several epochs")
        # A backup must hold the trained weights, so it comes before any swap.
        found.insert(0 if swaps_averages else len(found), own.BackupAndRestore(str(workdir / "backup")))
    return found
