"""Joins the parts, and emits what is known only at the end."""

from __future__ import annotations

import functools
from typing import Iterator

import torch

from trainspec.watch import events
from trainspec.watch.recorders import rng
from trainspec.watch.recorders.patching import Original
from trainspec.watch.recorders.pytorch.loaders import Loaders
from trainspec.watch.recorders.pytorch.models import Models, Weight
from trainspec.watch.recorders.pytorch.operations import Operations
from trainspec.watch.recorders.pytorch.probing import probe_all
from trainspec.watch.recorders.pytorch.tensors import digest
from trainspec.watch.recorders.pytorch.updates import Updates
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    models = Models(watcher)
    updates = Updates(watcher, models)
    Loaders(watcher, models)
    watcher.patch(torch, "compile", functools.partial(_compile, watcher))
    rng.watch(watcher, torch.random, "manual_seed", "set_rng_state", torch)
    if not watcher.auditing:
        return
    operations = Operations(watcher, models)
    updates.before_backward.append(operations.see_loss)
    updates.after_update.append(lambda: operations.switch(False))
    watcher.closing.append(lambda: list(map(watcher.emit, _at_the_end(models, updates, operations))))
    watcher.closing.append(lambda: probe_all(watcher, models, operations))


def _compile(watcher: Watcher, original: Original, *args: object, **kwargs: object) -> object:
    watcher.emit_once(events.Remark("torch.compile was switched off, so the numbers are those of the eager code."))
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)
    return original(*args, **{**kwargs, "disable": True})


def _at_the_end(models: Models, updates: Updates, operations: Operations) -> Iterator[events.Event]:
    holders, places = dict(updates.holders), {}
    for optimizer, where in updates.optimizers.items():
        for weight in updates.weights_of(optimizer):
            holders.setdefault(id(weight.tensor), updates.name_of(optimizer))
            places[id(weight.tensor)] = where
    for key, weight in models.weights.items():
        layer = weight.layer
        if weight.tensor.requires_grad and (layer or key in holders):
            moved = weight.first is not None and weight.first != digest(weight.tensor)
            where = (layer.where if layer else "") or places.get(key, "")
            facts = bool(layer and models.is_loaded(layer)), bool(layer and layer.hidden), _output(weight, operations)
            yield events.Parameter(weight.name, where, holders.get(key, ""), weight.has_gradient, moved, *facts)
    for name, (module, first, where) in models.statistics.items():
        yield events.Statistic(name, where, digest(getattr(module, name.rpartition(".")[2])) != first)
    for scheduler, (where, start) in updates.schedulers.items():
        if not isinstance(scheduler, torch.optim.swa_utils.SWALR):  # It waits for the last epochs.
            name, steps = updates.name_of(scheduler.optimizer), max(scheduler.last_epoch - start, 0)
            yield events.Scheduler(type(scheduler).__name__, where, name, steps, int(getattr(scheduler, "T_max", 0)))


def _output(weight: Weight, operations: Operations) -> str:
    bit = operations.bits.get(id(weight.tensor), 0)
    if not bit & operations.in_use:
        return "" if weight.has_gradient or weight.layer else "unused"
    if bit & operations.in_losses:
        return "loss"
    is_dropped = weight.layer and weight.layer.is_called_by_user and not bit & operations.in_outputs
    return "dropped" if is_dropped else "elsewhere"
