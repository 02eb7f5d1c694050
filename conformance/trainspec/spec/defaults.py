"""What frameworks document as their defaults.

Users leave most settings out, so a built-in adapter passes none that has its default value. The values are written
down, and not read from the framework, or one that has gone wrong would agree with itself.
"""

from __future__ import annotations

from typing import Mapping, Optional, TypeVar

from trainspec.spec.scenario import Scenario

Value = TypeVar("Value")
# By optimizer, the fields of `Optimizer` that it takes, and "weight_decay". None marks one that must always be given.
OptimizerDefaults = Mapping[str, Mapping[str, Optional[float]]]

_ADAM = {"rate": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_KERAS_ADAM = {**_ADAM, "epsilon": 1e-7}
_OPTAX_ADAM = {**_ADAM, "rate": None}

PYTORCH: OptimizerDefaults = {
    "sgd": {"rate": 1e-3},
    "momentum": {"rate": 1e-3, "momentum": None},
    "nesterov": {"rate": 1e-3, "momentum": None},
    "adam": _ADAM,
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "amsgrad": _ADAM,
    "adamax": {**_ADAM, "rate": 2e-3},
    "nadam": {**_ADAM, "rate": 2e-3},
    # Its accumulator starts at 0, which takes an epsilon, and a scenario's Adagrad has none.
    "adagrad": {"rate": 0.01, "initial_accumulator": None},
    "adadelta": {"rate": 1.0, "rho": 0.9, "epsilon": 1e-6},
    "rmsprop": {"rate": 0.01, "rho": 0.99, "epsilon": 1e-8},
}
TRANSFORMERS: OptimizerDefaults = {"adamw": {**_ADAM, "rate": 5e-5, "weight_decay": 0.0}}
KERAS: OptimizerDefaults = {
    "sgd": {"rate": 0.01},
    "momentum": {"rate": 0.01, "momentum": None},
    "nesterov": {"rate": 0.01, "momentum": None},
    "adam": _KERAS_ADAM,
    "adamw": {**_KERAS_ADAM, "weight_decay": 0.004},
    "amsgrad": _KERAS_ADAM,
    "adamax": _KERAS_ADAM,
    "nadam": _KERAS_ADAM,
    "lamb": _KERAS_ADAM,
    "lion": {"rate": 1e-3, "beta1": 0.9, "beta2": 0.99},
    "adagrad": {"rate": 1e-3, "initial_accumulator": 0.1},
    "adadelta": {"rate": 1e-3, "rho": 0.95, "epsilon": 1e-7},
    "rmsprop": {"rate": 1e-3, "rho": 0.9, "epsilon": 1e-7},
    "ftrl": {"rate": 1e-3, "initial_accumulator": 0.1},
}
OPTAX: OptimizerDefaults = {
    "sgd": {"rate": None},
    "momentum": {"rate": None, "momentum": None},
    "nesterov": {"rate": None, "momentum": None},
    "adam": _OPTAX_ADAM,
    "adamw": {**_OPTAX_ADAM, "weight_decay": 1e-4},
    "amsgrad": _OPTAX_ADAM,
    "adamax": _OPTAX_ADAM,
    "nadam": _OPTAX_ADAM,
    "lamb": {**_OPTAX_ADAM, "epsilon": 1e-6},
    # Its epsilon of 1e-16 is less than what a second one adds under the root, and a scenario has no such setting.
    "adabelief": {**_OPTAX_ADAM, "epsilon": None},
    "lion": {"rate": None, "beta1": 0.9, "beta2": 0.99},
    "adagrad": {"rate": None, "initial_accumulator": 0.1},
    "adadelta": {"rate": None, "rho": 0.9, "epsilon": 1e-6},
    "rmsprop": {"rate": None, "rho": 0.9, "epsilon": 1e-8},
}


def unless_default(arguments: Mapping[str, Value], **defaults: object) -> dict[str, Value]:
    """The arguments, without those that have their value in `defaults`."""
    return {name: value for name, value in arguments.items() if name not in defaults or value != defaults[name]}


def optimizer_arguments(scenario: Scenario, defaults: OptimizerDefaults, **keywords: str) -> dict[str, float]:
    """The optimizer's settings that a user would have to pass. `keywords` gives the framework's names for fields."""
    own = defaults[scenario.optimizer.name]
    values = {**scenario.optimizer._asdict(), "weight_decay": scenario.weight_decay}
    return {keywords.get(field, field): values[field] for field in own if values[field] != own[field]}


def with_default_optimizer(scenario: Scenario, defaults: OptimizerDefaults) -> Scenario:
    """The scenario, with each setting of its optimizer that has a default set to that."""
    own = {field: value for field, value in defaults[scenario.optimizer.name].items() if value is not None}
    weight_decay = own.pop("weight_decay", 0.0)
    return scenario.but(optimizer=scenario.optimizer._replace(**own), weight_decay=weight_decay)  # type: ignore[arg-type]
