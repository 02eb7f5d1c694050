"""The losses and the training of the fixture GANs. Gradients are central differences, good to about 1e-9."""

from __future__ import annotations

from typing import Any, Callable, Dict, Iterable, Mapping

import numpy as np

from trainspec.oracle import gan_losses as formulas
from trainspec.oracle.training import Update, descend
from trainspec.spec.errors import check_name
from trainspec.spec.scenario import Optimizer
from trainspec_fixtures.gans import KINDS, REGULARIZATION, Batch, initial_weights, prefixes

Weights = Dict[str, np.ndarray]
GENERATOR, DISCRIMINATOR = ROLES = ("Generator", "Discriminator")
RATES = {GENERATOR: 0.05, DISCRIMINATOR: 0.03}
_PERTURBATION = 1e-6
_OPTIONS = """
    family regularized pooled reduction gradient_penalty_weight gradient_penalty_epsilon gradient_penalty_target
    gradient_penalty_one_sided mutual_information_penalty_weight aux_cond_generator_weight
    aux_cond_discriminator_weight cycle_consistency_loss_weight reconstruction_loss_weight classification_loss_weight
""".split()  # noqa: SIM905


def generate(weights: Weights, prefix: str, *inputs: np.ndarray) -> np.ndarray:
    return np.tanh(np.hstack(inputs) @ weights[f"{prefix}Generator/w"] + weights[f"{prefix}Generator/b"])


def discriminate(
    weights: Weights, prefix: str, data: np.ndarray, noise: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The logits, the other outputs, and each logit's slope with respect to the data."""
    gain = np.ones((len(data), 1)) if noise is None else 1 + noise[:, :1] / 2
    w = weights[f"{prefix}Discriminator/w"]
    outputs = gain * (data @ w) + weights[f"{prefix}Discriminator/b"]
    return outputs[:, :1], outputs[:, 1:], gain[:, 0] * np.sqrt(np.sum(w[:, 0] ** 2))


def losses(kind: str, weights: Weights, data: Batch, **options: Any) -> dict[str, float]:
    """Each network's loss, by its scope.

    `options` are those of the kind's loss function, and: `family`, the adversarial loss; `regularized`; and
    `pooled`, the batch that a pool returns.
    """
    check_name("kind of GAN", kind, KINDS)
    for option in options:
        check_name("option", option, _OPTIONS)
    if kind == "cyclegan":
        result = _cyclegan(weights, data, **options)
    else:
        result = dict(zip(ROLES, (_stargan if kind == "stargan" else _gan)(kind, weights, "", data, **options)))
    strength = REGULARIZATION if options.get("regularized") else 0
    return {scope: loss + strength * np.sum(weights[f"{scope}/w"] ** 2) for scope, loss in result.items()}


def _gradient_penalty(slopes: np.ndarray, options: Mapping[str, Any], default_weight: float) -> float:
    names = [name for name in ("epsilon", "target", "one_sided") if f"gradient_penalty_{name}" in options]
    settings = {name: options[f"gradient_penalty_{name}"] for name in names}
    penalty = formulas.wasserstein_gradient_penalty(
        slopes, reduction=options.get("reduction", formulas.MEAN), **settings
    )
    return (options.get("gradient_penalty_weight", default_weight) or 0) * penalty


def _gan(
    kind: str, weights: Weights, prefix: str, data: Batch, family: str = "wasserstein", **options: Any
) -> tuple[float, float]:
    def judged(data: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs = (data.noise, data.code) if kind == "infogan" else (data.noise,)
        return discriminate(weights, prefix, generate(weights, prefix, *inputs), data.noise)

    how = {"reduction": options.get("reduction", formulas.MEAN)}
    pooled = options.get("pooled", data)
    real, real_extra, _ = discriminate(weights, prefix, data.real, data.noise)
    (fresh, fresh_extra, _), (old, old_extra, slopes) = judged(data), judged(pooled)
    generator = getattr(formulas, f"{family}_generator_loss")(fresh, **how)
    discriminator = getattr(formulas, f"{family}_discriminator_loss")(real, old, **how) + _gradient_penalty(
        slopes, options, 0
    )
    if kind == "infogan":
        weight = options.get("mutual_information_penalty_weight", 0)
        generator += weight * formulas.mutual_information_penalty([data.code], [fresh_extra], **how)
        discriminator += weight * formulas.mutual_information_penalty([pooled.code], [old_extra], **how)
    if kind == "acgan":
        on_generated = formulas.acgan_generator_loss(fresh_extra, data.labels, **how)
        on_both = formulas.acgan_discriminator_loss(real_extra, old_extra, data.labels, **how)
        generator += options.get("aux_cond_generator_weight", 0) * on_generated
        discriminator += options.get("aux_cond_discriminator_weight", 0) * on_both
    return generator, discriminator


def _cyclegan(weights: Weights, data: Batch, family: str = "least_squares", **options: Any) -> dict[str, float]:
    (there, back), x, y = prefixes("cyclegan"), data.noise, data.real
    x_again = generate(weights, back, generate(weights, there, x))
    y_again = generate(weights, there, generate(weights, back, y))
    cycle = options.get("cycle_consistency_loss_weight", 10) * formulas.cycle_consistency_loss(x, x_again, y, y_again)
    result = {}
    for prefix, half in [(there, data), (back, data._replace(noise=y, real=x))]:
        generator, discriminator = _gan("gan", weights, prefix, half, family, **options)
        result.update({prefix + GENERATOR: generator + cycle, prefix + DISCRIMINATOR: discriminator})
    return result


def _stargan(
    kind: str, weights: Weights, prefix: str, data: Batch, family: str = "wasserstein", **options: Any
) -> tuple[float, float]:
    generated = generate(weights, prefix, data.real, data.targets)
    round_trip = np.abs(data.real - generate(weights, prefix, generated, data.labels)).mean()
    real, real_domains, slopes = discriminate(weights, prefix, data.real)
    fake, fake_domains, _ = discriminate(weights, prefix, generated)
    weight = options.get("classification_loss_weight", 1)
    return (
        getattr(formulas, f"{family}_generator_loss")(fake)
        + options.get("reconstruction_loss_weight", 10) * round_trip
        + weight * formulas.class_loss(fake_domains, data.targets).mean(),
        getattr(formulas, f"{family}_discriminator_loss")(real, fake)
        + _gradient_penalty(slopes, options, 10)
        + weight * formulas.class_loss(real_domains, data.labels).mean(),
    )


def sequential(generator_steps: int, discriminator_steps: int) -> list[tuple[str, ...]]:
    """An iteration: for each of its steps, the roles that are trained."""
    return [(role,) for role, count in zip(ROLES, (generator_steps, discriminator_steps)) for _ in range(count)]


def joint(generator_steps: int, discriminator_steps: int) -> list[tuple[str, ...]]:
    together = min(generator_steps, discriminator_steps)
    return [ROLES] * together + sequential(generator_steps - together, discriminator_steps - together)


def gradient(loss: Callable[[Weights], float], weights: Weights, name: str) -> np.ndarray:
    result = np.zeros_like(weights[name])
    for entry in np.ndindex(result.shape):
        perturbation = np.zeros_like(result)
        perturbation[entry] = _PERTURBATION
        above, below = (loss({**weights, name: weights[name] + sign * perturbation}) for sign in (1, -1))
        result[entry] = (above - below) / (2 * _PERTURBATION)
    return result


def trained(
    kind: str, steps: list[tuple[str, ...]], batches: Iterable[Batch], start: Weights | None = None, **options: Any
) -> Weights:
    """The weights after `steps` of SGD. Each takes the next batch, and trains its roles from the same weights."""

    def update_at(weights: Weights, step: tuple[tuple[str, ...], Batch]) -> Update:
        (roles, data), changes = step, {}
        for role in roles:
            check_name("role", role, ROLES)
        for name in weights:
            scope = name.rpartition("/")[0]
            role = scope.rpartition("/")[2]

            def loss(weights: Weights, scope: str = scope) -> float:
                return losses(kind, weights, data, **options)[scope]

            if role in roles:
                changes[name] = RATES[role] * gradient(loss, weights, name)
        return Update(changes, Optimizer("sgd"), rate=1)

    start = start or initial_weights(kind)
    return dict([start, *(step.variables for step in descend(start, zip(steps, batches), update_at))][-1])
