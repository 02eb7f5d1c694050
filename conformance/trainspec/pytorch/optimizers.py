"""A scenario's optimizer and schedule, from torch.optim."""

from __future__ import annotations

import math
from typing import Callable

from torch import Tensor, optim
from torch.optim import lr_scheduler

from trainspec.pytorch.model import Model
from trainspec.spec.defaults import PYTORCH, optimizer_arguments, unless_default
from trainspec.spec.errors import check_name
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.scenario import Scenario, Schedule
from trainspec.spec.settings import Curve

FEATURES = frozenset(
    """
    batch_norm dropout embedding tied train_only weight_penalty float64 bfloat16
    adamw nesterov amsgrad adamax nadam adadelta no_decay group_rates
    schedule curve warmup linear polynomial cosine cosine_restarts piecewise
    """.split()  # noqa: SIM905
)
DIALECT = {
    "adam_correction": "power",
    "adam_epsilon": "after_correction",
    "batch_norm_variance": "unbiased",
    "clip_epsilon": 1e-6,
    "nadam_momentum_decay": 0.004,
    "restored_settings": "all",
    "rmsprop_epsilon": "outside",
    "rmsprop_initial_accumulator": 0.0,
    "sparse_updates": "all_rows",
}


_OPTIMIZERS: dict[str, tuple[type[optim.Optimizer], dict[str, object]]] = {
    "sgd": (optim.SGD, {}),
    "momentum": (optim.SGD, {}),
    "nesterov": (optim.SGD, {"nesterov": True}),
    "adam": (optim.Adam, {}),
    "adamw": (optim.AdamW, {}),
    "amsgrad": (optim.Adam, {"amsgrad": True}),
    "adamax": (optim.Adamax, {}),
    "nadam": (optim.NAdam, {}),
    "adagrad": (optim.Adagrad, {"eps": 0}),
    "adadelta": (optim.Adadelta, {}),
    "rmsprop": (optim.RMSprop, {}),
}


def class_and_arguments(scenario: Scenario) -> tuple[type[optim.Optimizer], dict[str, object]]:
    """Those of the scenario's optimizer. A setting that has PyTorch's default value is left out."""
    settings = scenario.optimizer
    check_name("optimizer", settings.name, _OPTIMIZERS)
    kind, fixed = _OPTIMIZERS[settings.name]
    keywords = {"rate": "lr", "epsilon": "eps", "initial_accumulator": "initial_accumulator_value"}
    keywords["rho"] = "alpha" if settings.name == "rmsprop" else "rho"
    arguments = {**fixed, **optimizer_arguments(scenario, PYTORCH, **keywords)}
    if "beta1" in arguments or "beta2" in arguments:
        arguments = {name: value for name, value in arguments.items() if name not in ("beta1", "beta2")}
        arguments["betas"] = settings.beta1, settings.beta2
    return kind, arguments


def optimizer_for(model: Model, role: str = "", **options: object) -> optim.Optimizer:
    """Build the scenario's optimizer for a `Model`. Each of its updates is recorded as a `Step`.

    In a GAN, `role` is "critic" or "generator". `options` go to the optimizer's class.

    >>> from trainspec_fixtures import tables
    >>> model = Model(Scenario(tables.mlp(), Optimizer("adamw", rate=1e-3)))
    >>> type(optimizer_for(model, foreach=True)).__name__
    'AdamW'
    """
    scenario = model.scenario
    kind, arguments = class_and_arguments(scenario)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, tensor in model.tensors().items():
        if name in scenario.problem.trainable and name.startswith(role):
            decay = 0.0 if name in scenario.no_decay else scenario.weight_decay
            groups.setdefault((scenario.optimizer.rate * scenario.group_rates.get(name, 1), decay), []).append(tensor)
    # A group names only what it changes, and inherits the rest.
    shared = {"lr": scenario.optimizer.rate, "weight_decay": scenario.weight_decay}
    listed = [
        {"params": tensors, **unless_default({"lr": lr, "weight_decay": decay}, **shared)}
        for (lr, decay), tensors in groups.items()
    ]
    return model.watches(kind(listed, **arguments, **options))


def scheduler_for(scenario: Scenario, optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler:
    """Build the scenario's learning rate scheduler, or a constant one if it has no schedule.

    Step it after each update, or each epoch if that is the curve's unit. A plateau's takes each metric instead.

    >>> from trainspec_fixtures import tables
    >>> scenario = Scenario(tables.mlp(), curve=Curve("cosine"))
    >>> type(scheduler_for(scenario, optimizer_for(Model(scenario)))).__name__
    'CosineAnnealingLR'
    """
    curve = scenario.curve
    if scenario.schedule:
        return _decay(scenario.schedule, optimizer)
    if curve is None:
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    if curve.kind == "plateau":
        mode = scenario.validation.mode if scenario.validation else "min"
        # Its patience is the number of bad metrics that it lets pass.
        return lr_scheduler.ReduceLROnPlateau(optimizer, mode, curve.factor, curve.patience - 1, threshold=0)
    if curve.end and curve.kind.startswith("cosine") and scenario.group_rates:
        raise Unsupported("cosine that ends at a learning rate of its own for each group")
    if not curve.warmup:
        return _curve(curve, optimizer)
    # It refuses to start from exactly 0.
    rising = lr_scheduler.LinearLR(optimizer, 1e-12, 1.0, curve.warmup)
    return lr_scheduler.SequentialLR(optimizer, [rising, _curve(curve, optimizer)], [curve.warmup])


def _curve(curve: Curve, optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler:
    least = unless_default({"eta_min": curve.end * optimizer.defaults["lr"]}, eta_min=0)
    if curve.kind == "polynomial" and curve.end:
        raise Unsupported("polynomial decay to another end than 0")
    makers: dict[str, Callable[[], lr_scheduler.LRScheduler]] = {
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, 1.0),
        "linear": lambda: lr_scheduler.LinearLR(optimizer, 1.0, curve.end, curve.length),
        "polynomial": lambda: lr_scheduler.PolynomialLR(optimizer, curve.length, curve.power),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, curve.length, **least),
        "cosine_restarts": lambda: lr_scheduler.CosineAnnealingWarmRestarts(
            optimizer, curve.length, **unless_default({"T_mult": curve.growth}, T_mult=1), **least
        ),
        "piecewise": lambda: lr_scheduler.MultiStepLR(optimizer, curve.boundaries, curve.factor),
    }
    check_name("curve", curve.kind, makers)
    return makers[curve.kind]()


def _decay(schedule: Schedule, optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler:
    check_name("schedule", schedule.kind, ["inverse_time_decay", "natural_exp_decay", "exponential_decay"])
    period, decay = schedule.decay_steps, schedule.decay_rate
    if schedule.kind == "inverse_time_decay":  # PyTorch has no scheduler of this shape.
        stride = period if schedule.staircase else 1
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + decay * (step - step % stride) / period))
    factor = math.exp(-decay) if schedule.kind == "natural_exp_decay" else decay
    if schedule.staircase:
        return lr_scheduler.StepLR(optimizer, period, factor)
    return lr_scheduler.ExponentialLR(optimizer, factor ** (1 / period))
