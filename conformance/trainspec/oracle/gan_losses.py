"""The GAN losses, under TF-GAN's names and options. r and g are outputs on real and on generated data."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from trainspec.oracle.optimizers import Numbers
from trainspec.spec.errors import check_name

MEAN, SUM = "weighted_sum_by_nonzero_weights", "weighted_sum"


def reduce(losses: np.ndarray, weights: Numbers = 1.0, reduction: str = MEAN) -> float:
    check_name("reduction", reduction, (MEAN, SUM))
    weights = np.ones_like(losses) * weights
    return np.sum(losses * weights) / (1 if reduction == SUM else np.count_nonzero(weights))


def _both(
    real: np.ndarray,
    generated: np.ndarray,
    real_weights: Numbers = 1.0,
    generated_weights: Numbers = 1.0,
    reduction: str = MEAN,
) -> float:
    return reduce(real, real_weights, reduction) + reduce(generated, generated_weights, reduction)


def log_loss(logits: Numbers, label: Numbers) -> np.ndarray:
    return np.logaddexp(0, logits) - label * logits


def class_loss(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return -np.sum(labels * (logits - np.log(np.exp(logits).sum(-1, keepdims=True))), -1)


def wasserstein_generator_loss(g: np.ndarray, **weighting: Any) -> float:
    return reduce(-g, **weighting)


wasserstein_hinge_generator_loss = wasserstein_generator_loss


def wasserstein_discriminator_loss(r: np.ndarray, g: np.ndarray, **weighting: Any) -> float:
    return _both(-r, g, **weighting)


def wasserstein_hinge_discriminator_loss(
    r: np.ndarray, g: np.ndarray, real_hinge: float = 1, generated_hinge: float = 1, **weighting: Any
) -> float:
    return _both(np.maximum(real_hinge - r, 0), np.maximum(generated_hinge + g, 0), **weighting)


def minimax_discriminator_loss(r: np.ndarray, g: np.ndarray, label_smoothing: float = 0.25, **weighting: Any) -> float:
    return _both(log_loss(r, 1 - label_smoothing / 2), log_loss(g, 0), **weighting)


modified_discriminator_loss = minimax_discriminator_loss


def minimax_generator_loss(g: np.ndarray, label_smoothing: float = 0, **weighting: Any) -> float:
    return -reduce(log_loss(1, 1 - label_smoothing / 2) + log_loss(g, 0), **weighting)


def modified_generator_loss(g: np.ndarray, label_smoothing: float = 0, **weighting: Any) -> float:
    return reduce(log_loss(g, 1 - label_smoothing / 2), **weighting)


def least_squares_generator_loss(g: np.ndarray, real_label: float = 1, **weighting: Any) -> float:
    return reduce((g - real_label) ** 2 / 2, **weighting)


def least_squares_discriminator_loss(
    r: np.ndarray, g: np.ndarray, real_label: float = 1, fake_label: float = 0, **weighting: Any
) -> float:
    return _both((r - real_label) ** 2 / 2, (g - fake_label) ** 2 / 2, **weighting)


def relativistic_discriminator_loss(r: np.ndarray, g: np.ndarray) -> float:
    return _both(log_loss(r - g.mean(), 1), log_loss(g - r.mean(), 0))


def relativistic_generator_loss(r: np.ndarray, g: np.ndarray) -> float:
    return _both(log_loss(r - g.mean(), 0), log_loss(g - r.mean(), 1))


def acgan_discriminator_loss(
    r: np.ndarray, g: np.ndarray, labels: np.ndarray, label_smoothing: float = 0, **weighting: Any
) -> float:
    smoothed = labels * (1 - label_smoothing) + label_smoothing / labels.shape[-1]
    return _both(class_loss(r, smoothed), class_loss(g, labels), **weighting)


def acgan_generator_loss(g: np.ndarray, labels: np.ndarray, **weighting: Any) -> float:
    return reduce(class_loss(g, labels), **weighting)


def wasserstein_gradient_penalty(
    slopes: np.ndarray, epsilon: float = 1e-10, target: float = 1, one_sided: bool = False, **weighting: Any
) -> float:
    excess = np.sqrt(slopes**2 + epsilon) / target - 1
    return reduce(np.where(one_sided & (excess < 0), 0, excess) ** 2, **weighting)


def mutual_information_penalty(codes: Sequence[np.ndarray], means: Sequence[np.ndarray], **weighting: Any) -> float:
    """For predicted distributions whose log probability is -(code - mean)² / 2."""
    return reduce(np.array([np.mean((code - mean) ** 2 / 2) for code, mean in zip(codes, means)]), **weighting)


def cycle_consistency_loss(x: np.ndarray, x_again: np.ndarray, y: np.ndarray, y_again: np.ndarray) -> float:
    return (np.abs(x - x_again).mean() + np.abs(y - y_again).mean()) / 2
