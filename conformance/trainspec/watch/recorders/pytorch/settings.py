"""The hyperparameters and counters of PyTorch's optimizers, schedulers and loss scalers."""

from __future__ import annotations

import collections
import copy
import types
import warnings
from typing import Callable, Iterator

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainspec.watch import events
from trainspec.watch.events import Settings
from trainspec.watch.recorders.hyperparameters import flattened, forecast

# The learning rate is compared by its effect. The others are a group's members, or have one entry for each group.
_LEFT_OUT = ("params", "param_names", "lr", "optimizer", "base_lrs", "min_lrs", "max_lrs", "lr_lambdas")


def of_optimizer(optimizer: torch.optim.Optimizer, name_of: Callable[[torch.Tensor], str]) -> Iterator[Settings]:
    for group in optimizer.param_groups:
        values = flattened({key: value for key, value in group.items() if key not in _LEFT_OUT})
        if not values.get("weight_decay"):
            values.pop("decoupled_weight_decay", None)
        names = tuple(name_of(tensor) for tensor in group["params"] if tensor.requires_grad)
        yield Settings(events.OPTIMIZER, names, values)


def of_scheduler(scheduler: LRScheduler, name: str, with_forecast: bool) -> Settings:
    state = {key: value for key, value in vars(scheduler).items() if key[0] != "_" and key not in _LEFT_OUT}
    if isinstance(state.get("milestones"), collections.Counter):
        state["milestones"] = ", ".join(map(str, sorted(state["milestones"].elements())))
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        state["lr_lambda"] = function
    if isinstance(scheduler, ReduceLROnPlateau):
        del state["last_epoch"]  # It goes by the metric alone.
        return Settings(events.SCHEDULER, (name,), flattened(state))
    return Settings(events.SCHEDULER, (name,), flattened(state), _forecast(scheduler) if with_forecast else None)


def of_scaler(scaler: torch.amp.GradScaler) -> Settings:
    state = {key.lstrip("_"): value for key, value in scaler.state_dict().items()}
    return Settings(events.SCALER, ("the loss scaler",), flattened(state))


def _forecast(scheduler: LRScheduler) -> events.Forecast | None:
    """Of a copy. Many schedulers multiply the present learning rate, which the copy holds at 1."""
    if type(scheduler).get_lr is LRScheduler.get_lr:
        return None
    trial = object.__new__(type(scheduler))
    vars(trial).update({key: copy.copy(value) for key, value in vars(scheduler).items() if key != "optimizer"})
    trial.optimizer = types.SimpleNamespace(param_groups=[{**group} for group in scheduler.optimizer.param_groups])
    for group in trial.optimizer.param_groups:
        group["lr"] = 1.0

    def learning_rate(step: int) -> float:
        trial.last_epoch, trial._step_count = step, step + 2
        return sum(sorted(set(map(float, trial.get_lr()))))  # However the weights are grouped.

    counts = [value for value in vars(scheduler).values() if type(value) is int]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return forecast(learning_rate, scheduler.last_epoch, [*counts, *getattr(scheduler, "milestones", ())])
