"""A problem's loss, gradients and batch statistics."""

from __future__ import annotations

from typing import Callable, Collection, Mapping, cast

import numpy as np

from trainspec.spec.dialects import Dialect, complete
from trainspec.spec.errors import AdapterError
from trainspec_fixtures.problems import Arrays, BatchNorm, Dense, Dropout, Embedding, Problem

# Takes the loss's gradient at a layer's output, and returns it at the layer's input.
Backward = Callable[[np.ndarray], np.ndarray]


class Pass:
    """One forward and backward pass. `frozen` names the layers that are in inference mode."""

    def __init__(self, problem: Problem, variables: Arrays, dialect: Dialect, frozen: Collection[str]) -> None:
        self._problem = problem
        self._variables = variables
        self._dialect = complete(dialect)
        self._frozen = frozen
        self._backwards: list[Backward] = []
        self._outputs: list[np.ndarray] = []
        self.gradients: Arrays = {}
        self.statistics: Arrays = {}
        self.looked_up: Arrays = {}

    def logits(self, x: np.ndarray, kept: np.ndarray | None = None, norm_mask: np.ndarray | None = None) -> np.ndarray:
        for layer in self._problem.layers:
            if isinstance(layer, Dense):
                x, backward = self._dense(layer, x)
            elif isinstance(layer, BatchNorm):
                x, backward = self._batch_norm(layer, x, 1.0 if norm_mask is None else norm_mask[..., None])
            elif isinstance(layer, Dropout):
                x, backward = self._dropout(layer, x, kept)
            else:
                x, backward = self._embedding(layer, x)
            self._backwards.append(backward)
            self._outputs.append(x)
        return x

    def run(
        self, batch: Arrays, kept: np.ndarray | None = None, weight_penalty: float = 0, activity_penalty: float = 0
    ) -> float:
        """Return the loss, and fill in `gradients`, the new `statistics` and the `looked_up` rows."""
        loss, gradient = self._loss(self.logits(batch["inputs"], kept, batch.get("norm_mask")), batch)
        for backward in reversed(self._backwards[1:]):
            gradient = backward(gradient)
        activity = self._outputs[0]
        if activity_penalty:
            loss += activity_penalty * np.sum(activity**2) / len(activity)
            gradient = gradient + 2 * activity_penalty * activity / len(activity)
        self._backwards[0](gradient)
        for name in self.gradients:
            if weight_penalty and name.endswith("/kernel"):
                loss += weight_penalty * np.sum(self._variables[name] ** 2)
                self._add(name, 2 * weight_penalty * self._variables[name])
        return float(loss)

    def _add(self, name: str, gradient: np.ndarray) -> None:
        self.gradients[name] = self.gradients.get(name, 0) + gradient

    def _loss(self, logits: np.ndarray, batch: Arrays) -> tuple[float, np.ndarray]:
        labels = batch["labels"]
        if self._problem.loss == "sigmoid":
            sign = 2 * labels - 1
            # Logarithms of the probabilities of the right and the wrong label, which stay finite at saturation.
            right, wrong = -np.logaddexp(0, -sign * logits), -np.logaddexp(0, sign * logits)
            epsilon = cast(float, self._dialect["log_loss_epsilon"])
            padded = np.logaddexp(right, np.log(epsilon)) if epsilon else right
            return -padded.mean(), -sign * np.exp(right - padded + wrong) / labels.size
        shifted = logits - logits.max(-1, keepdims=True)
        log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        mask = batch.get("mask", np.ones(labels.shape))
        weights, one_hot = (mask / mask.sum())[..., None], np.eye(logits.shape[-1])[labels]
        return -(weights * one_hot * log_p).sum(), weights * (np.exp(log_p) - one_hot)

    def _dense(self, layer: Dense, x: np.ndarray) -> tuple[np.ndarray, Backward]:
        kernel = self._variables[f"{layer.name}/kernel"]
        y = x @ kernel + self._variables[f"{layer.name}/bias"]
        y = np.tanh(y) if layer.tanh else y

        def backward(gradient: np.ndarray) -> np.ndarray:
            gradient = gradient * (1 - y**2) if layer.tanh else gradient
            rows = gradient.reshape(-1, kernel.shape[1])
            self._add(f"{layer.name}/kernel", x.reshape(-1, kernel.shape[0]).T @ rows)
            self._add(f"{layer.name}/bias", rows.sum(0))
            return gradient @ kernel.T

        return y, backward

    def _dropout(self, layer: Dropout, x: np.ndarray, kept: np.ndarray | None) -> tuple[np.ndarray, Backward]:
        if layer.name in self._frozen:
            return x, lambda gradient: gradient
        if kept is None or np.shape(kept) != x.shape:
            raise AdapterError(f"A Batch's `kept` must have the shape of dropout's output, {x.shape}.")
        return x * kept / (1 - layer.rate), lambda gradient: gradient * kept / (1 - layer.rate)

    def _batch_norm(self, layer: BatchNorm, x: np.ndarray, mask: np.ndarray | float) -> tuple[np.ndarray, Backward]:
        names = [f"{layer.name}/{part}" for part in ("gamma", "beta", "moving_mean", "moving_variance")]
        gamma, beta, old_mean, old_variance = (self._variables[name] for name in names)
        frozen, axes, counted = layer.name in self._frozen, tuple(range(x.ndim - 1)), np.ones_like(x) * mask
        count = counted.sum(axes)
        mean, variance = old_mean, old_variance
        if not frozen:
            mean = (counted * x).sum(axes) / count
            variance = (counted * (x - mean) ** 2).sum(axes) / count
            correction = count / (count - 1) if self._dialect["batch_norm_variance"] == "unbiased" else 1
            self.statistics[names[2]] = layer.decay * old_mean + (1 - layer.decay) * mean
            self.statistics[names[3]] = layer.decay * old_variance + (1 - layer.decay) * variance * correction
        spread = np.sqrt(variance + layer.epsilon)
        normal = (x - mean) / spread

        def backward(gradient: np.ndarray) -> np.ndarray:
            on_gamma, on_beta = (gradient * normal).sum(axes), gradient.sum(axes)
            self.gradients[names[0]], self.gradients[names[1]] = on_gamma, on_beta
            return gamma / spread * (gradient - (0 if frozen else counted * (on_beta + normal * on_gamma) / count))

        return normal * gamma + beta, backward

    def _embedding(self, layer: Embedding, tokens: np.ndarray) -> tuple[np.ndarray, Backward]:
        name = f"{layer.name}/table"
        table = self._variables[name]
        self.looked_up[name] = np.isin(np.arange(len(table)), tokens)[:, None]

        def backward(gradient: np.ndarray) -> np.ndarray:
            self.gradients[name] = np.zeros_like(table)
            np.add.at(self.gradients[name], tokens, gradient)
            return np.zeros(tokens.shape)

        return table[tokens], backward


def accuracy(problem: Problem, variables: Mapping[str, np.ndarray], data: Arrays) -> float:
    """The share of `data` classified rightly, with batch norm on its moving statistics."""
    every_layer = [layer.name for layer in problem.layers]
    logits = Pass(problem, dict(variables), {}, every_layer).logits(data["inputs"])
    return float(np.mean((logits > 0 if problem.loss == "sigmoid" else logits.argmax(-1)) == data["labels"]))
