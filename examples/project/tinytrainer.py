"""A small trainer for MLPs in NumPy. It stands for yours, and knows nothing of trainspec."""

from __future__ import annotations

import dataclasses
import math
import pickle
from pathlib import Path
from typing import Dict, Sequence

import numpy as np

Arrays = Dict[str, np.ndarray]


@dataclasses.dataclass
class Model:
    """Dense layers, each a name and whether tanh follows it. The weights are NAME/kernel and NAME/bias."""

    layers: Sequence[tuple[str, bool]]
    weights: Arrays
    loss: str = "softmax"

    def loss_and_gradients(self, inputs: np.ndarray, labels: np.ndarray) -> tuple[float, Arrays]:
        outputs = [inputs]
        for name, tanh in self.layers:
            output = outputs[-1] @ self.weights[f"{name}/kernel"] + self.weights[f"{name}/bias"]
            outputs.append(np.tanh(output) if tanh else output)
        logits = outputs[-1]
        if self.loss == "sigmoid":
            losses = np.logaddexp(0, logits) - labels * logits
            slope = 1 / (1 + np.exp(-logits)) - labels
        else:
            log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            one_hot = np.eye(logits.shape[1])[labels]
            losses = -(one_hot * log_probabilities).sum(axis=1)
            slope = np.exp(log_probabilities) - one_hot
        slope = slope / len(inputs)
        gradients = {}
        for index, (name, tanh) in reversed(list(enumerate(self.layers))):
            if tanh:
                slope = slope * (1 - outputs[index + 1] ** 2)
            gradients[f"{name}/kernel"] = outputs[index].T @ slope
            gradients[f"{name}/bias"] = slope.sum(axis=0)
            slope = slope @ self.weights[f"{name}/kernel"].T
        return float(losses.mean()), gradients


@dataclasses.dataclass
class Optimizer:
    """SGD, momentum, Adagrad, RMSProp, Adam or AdamW."""

    name: str = "sgd"
    momentum: float = 0.9
    beta1: float = 0.9
    beta2: float = 0.999
    rho: float = 0.9
    epsilon: float = 1e-8
    initial_accumulator: float = 0.1
    weight_decay: float = 0.0
    step_count: int = 0
    first_moments: Arrays = dataclasses.field(default_factory=dict)
    second_moments: Arrays = dataclasses.field(default_factory=dict)

    def step(self, weights: Arrays, gradients: Arrays, learning_rate: float) -> None:
        self.step_count += 1
        for name, gradient in gradients.items():
            direction = self._direction(name, gradient)
            weights[name] = weights[name] - learning_rate * (direction + self.weight_decay * weights[name])

    def _direction(self, name: str, gradient: np.ndarray) -> np.ndarray:
        first, second = self.first_moments, self.second_moments
        if self.name == "sgd":
            return gradient
        if self.name == "momentum":
            first[name] = self.momentum * first.get(name, 0) + gradient
            return first[name]
        if self.name == "adagrad":
            second[name] = second.get(name, self.initial_accumulator) + gradient**2
            return gradient / np.sqrt(second[name])
        if self.name == "rmsprop":
            second[name] = self.rho * second.get(name, 0) + (1 - self.rho) * gradient**2
            return gradient / (np.sqrt(second[name]) + self.epsilon)
        first[name] = self.beta1 * first.get(name, 0) + (1 - self.beta1) * gradient
        second[name] = self.beta2 * second.get(name, 0) + (1 - self.beta2) * gradient**2
        mean = first[name] / (1 - self.beta1**self.step_count)
        mean_square = second[name] / (1 - self.beta2**self.step_count)
        return mean / (np.sqrt(mean_square) + self.epsilon)

    def state_dict(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("step_count", "first_moments", "second_moments")}


@dataclasses.dataclass
class Settings:
    learning_rate: float = 0.1
    warmup_steps: int = 0
    # After the warm-up, a cosine takes the learning rate down to this fraction of itself in so many steps.
    decay_steps: int | None = None
    final_fraction: float = 0.0
    max_norm: float | None = None
    batch_size: int = 32
    accumulation_steps: int = 1
    shuffle: bool = True
    seed: int = 0
    epochs: int | None = 1
    max_steps: int | None = None
    save_every_steps: int | None = None
    save_every_epochs: int | None = None
    log_every_steps: int | None = None
    validate_every_epochs: int = 1
    validation_batch_size: int = 32
    patience: int | None = None
    min_delta: float = 0.0
    higher_is_better: bool = False


@dataclasses.dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    batches_done: int = 0
    best_metric: float | None = None
    validations_since_best: int = 0


class Trainer:
    """Call `fit`. Override the methods that begin with `on_` to watch it."""

    def __init__(self, model: Model, optimizer: Optimizer, settings: Settings, checkpoint: Path) -> None:
        self.model, self.optimizer, self.settings, self.checkpoint = model, optimizer, settings, checkpoint
        self.progress = Progress()

    def fit(self, data: Arrays, held_out: Arrays | None = None) -> None:
        """Train on the columns "inputs" and "labels". It resumes from the checkpoint, if there is one."""
        if self.checkpoint.exists():
            self.load()
        settings, progress = self.settings, self.progress
        self.on_start()
        while progress.epoch != settings.epochs and progress.validations_since_best != settings.patience:
            batches = self.batches(data)
            while progress.batches_done < len(batches):
                if progress.step == settings.max_steps:
                    return
                self.update(batches[progress.batches_done :][: settings.accumulation_steps])
                if settings.save_every_steps and progress.step % settings.save_every_steps == 0:
                    self.save()
            progress.epoch, progress.batches_done = progress.epoch + 1, 0
            self.on_epoch_end()
            if held_out and progress.epoch % settings.validate_every_epochs == 0:
                self.validate(held_out)
            if settings.save_every_epochs and progress.epoch % settings.save_every_epochs == 0:
                self.save()

    def batches(self, data: Arrays) -> list[Arrays]:
        order = np.arange(len(data["inputs"]))
        if self.settings.shuffle:
            np.random.default_rng([self.settings.seed, self.progress.epoch]).shuffle(order)
        return _split(data, order, self.settings.batch_size)

    def update(self, micro_batches: list[Arrays]) -> None:
        examples = sum(len(batch["inputs"]) for batch in micro_batches)
        loss, gradients = 0.0, {name: np.zeros_like(weight) for name, weight in self.model.weights.items()}
        for batch in micro_batches:
            self.on_batch(batch, training=True)
            batch_loss, batch_gradients = self.model.loss_and_gradients(batch["inputs"], batch["labels"])
            share = len(batch["inputs"]) / examples
            loss += share * batch_loss
            for name, gradient in batch_gradients.items():
                gradients[name] += share * gradient
        if self.settings.max_norm:
            norm = math.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
            scale = self.settings.max_norm / max(norm, self.settings.max_norm)
            gradients = {name: scale * gradient for name, gradient in gradients.items()}
        self.optimizer.step(self.model.weights, gradients, self.learning_rate())
        self.progress.step += 1
        self.progress.batches_done += len(micro_batches)
        self.on_update(loss)
        if self.settings.log_every_steps and self.progress.step % self.settings.log_every_steps == 0:
            self.on_log(self.progress.step, loss)

    def learning_rate(self) -> float:
        settings, step = self.settings, self.progress.step
        if step < settings.warmup_steps:
            return settings.learning_rate * step / settings.warmup_steps
        if settings.decay_steps is None:
            return settings.learning_rate
        cosine = (1 + math.cos(math.pi * min((step - settings.warmup_steps) / settings.decay_steps, 1))) / 2
        return settings.learning_rate * (settings.final_fraction + (1 - settings.final_fraction) * cosine)

    def validate(self, held_out: Arrays) -> None:
        total, examples = 0.0, len(held_out["inputs"])
        for batch in _split(held_out, np.arange(examples), self.settings.validation_batch_size):
            self.on_batch(batch, training=False)
            total += len(batch["inputs"]) * self.model.loss_and_gradients(batch["inputs"], batch["labels"])[0]
        metric = self.on_validation(total / examples)
        metric = -metric if self.settings.higher_is_better else metric
        progress = self.progress
        if progress.best_metric is None or metric < progress.best_metric - self.settings.min_delta:
            progress.best_metric, progress.validations_since_best = metric, 0
        else:
            progress.validations_since_best += 1

    def save(self) -> None:
        self.checkpoint.write_bytes(pickle.dumps((self.model.weights, self.optimizer.state_dict(), self.progress)))

    def load(self) -> None:
        self.model.weights, optimizer_state, self.progress = pickle.loads(self.checkpoint.read_bytes())
        vars(self.optimizer).update(optimizer_state)

    def on_start(self) -> None: ...

    def on_batch(self, batch: Arrays, training: bool) -> None: ...

    def on_update(self, loss: float) -> None: ...

    def on_log(self, step: int, loss: float) -> None: ...

    def on_epoch_end(self) -> None: ...

    def on_validation(self, loss: float) -> float:
        """Returns the metric that early stopping goes by."""
        return loss


def _split(data: Arrays, order: np.ndarray, size: int) -> list[Arrays]:
    parts = (order[start : start + size] for start in range(0, len(order), size))
    return [{key: column[part] for key, column in data.items()} for part in parts]
