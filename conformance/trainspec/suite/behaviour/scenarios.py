"""Scenarios by the words that name them in a case's id."""

from __future__ import annotations

from typing import Iterable, Mapping

from trainspec.spec.features import MORE_OPTIMIZERS, OPTIMIZERS
from trainspec.spec.scenario import Optimizer, Scenario, Schedule
from trainspec_fixtures import problems

# Long enough to come back to the first batches, and for every schedule to pass its corners.
STEPS = 12
# Below the gradients' norms, so that clipping happens.
CLIP = 0.125

_MODELS = {
    "mlp": problems.mlp,
    "batch_norm": problems.normalized_mlp,
    "sparse": problems.distinct_sequence,
    "repeated_rows": problems.sequence,
}
_OPTIONS: dict[str, Mapping[str, object]] = {
    "clip_each": {"clip_norm": CLIP},
    "clip_global": {"clip_global_norm": CLIP},
    "decay": {"schedule": Schedule()},
    "float64": {"dtype": "float64"},
    "optimize_loss": {"optimize_loss": True},
    "ref": {"ref_variables": True},
}


def optimizer_of(name: str) -> Optimizer:
    """At a learning rate that moves the weights by a few percent in a step."""
    plain = name in ("sgd", "momentum", "nesterov", "adagrad", "ftrl")
    return Optimizer(name, 0.125 if plain else 0.5 if name == "adadelta" else 0.03125)


def scenario_of(case: str) -> Scenario:
    """ "adam-sparse-clip_each" is Adam on the sequence model, with each gradient clipped."""
    words = case.split("-")
    scenario = Scenario(next(_MODELS[word] for word in words if word in _MODELS)())
    first = scenario.problem.trainable[0]
    for word in words:
        if word in OPTIMIZERS + MORE_OPTIMIZERS:
            scenario = scenario.but(optimizer=optimizer_of(word))
        elif word == "multiplied":
            scenario = scenario.but(multipliers={first: 3.0, "output/kernel": 0.25})
        elif word == "subset":
            scenario = scenario.but(train_only=(first, "output/bias"))
        elif word not in _MODELS:
            scenario = scenario.but(**_OPTIONS[word])
    return scenario


def names(rows: Iterable[Iterable[str]]) -> list[str]:
    """Case ids from rows of words, in which "" is an option left off."""
    return ["-".join(filter(None, row)) for row in rows]
