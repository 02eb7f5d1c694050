"""Joins the parts, and once the run is over, emits what is known only then and probes the models."""

from __future__ import annotations

import contextlib
from functools import partial

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from trainspec.watch import events
from trainspec.watch.recorders import probes, rng
from trainspec.watch.recorders.patching import Original
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.pytorch.loaders import Loaders
from trainspec.watch.recorders.pytorch.models import ModelCall, Models, Weight, is_readable
from trainspec.watch.recorders.pytorch.operations import Args, Kwargs, Operations
from trainspec.watch.recorders.pytorch.tensors import INPUTS, as_array, digest, tensors_in, with_tensors
from trainspec.watch.recorders.pytorch.updates import Updates
from trainspec.watch.recorders.watcher import Watcher

_MOST_COLUMNS = 256


def install(watcher: Watcher) -> None:
    models = Models(watcher)
    operations = Operations(watcher, models)
    updates = Updates(watcher, models, operations)
    Loaders(watcher, models)
    watcher.patch(torch, "compile", partial(_compile, watcher))
    rng.watch(watcher, torch.random, "manual_seed", "set_rng_state", torch)
    watcher.closing.append(lambda: _emit_final_state(watcher, models, updates, operations))
    watcher.closing.append(lambda: _probe(watcher, models, operations))


def _compile(watcher: Watcher, original: Original, *args: object, **kwargs: object) -> object:
    watcher.emit_once(events.Remark("torch.compile was switched off, so the numbers are those of the eager code."))
    if hasattr(getattr(torch, "compiler", None), "set_stance"):
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)
    return original(*args, **{**kwargs, "disable": True})


def _emit_final_state(watcher: Watcher, models: Models, updates: Updates, operations: Operations) -> None:
    places = {}
    for optimizer, where in updates.optimizers.items():
        for weight in updates.weights_of(optimizer):
            weight.optimizer = weight.optimizer or updates.name_of(optimizer)
            places[id(weight.tensor)] = where
    for key, weight in models.weights.items():
        layer = weight.layer
        if weight.tensor.requires_grad and (layer or weight.optimizer):
            moved = weight.first is not None and weight.first != digest(weight.tensor)
            where = (layer.where if layer else "") or places.get(key, "")
            facts = bool(layer and models.is_loaded(layer)), bool(layer and layer.hidden), _output(weight, operations)
            watcher.emit(events.Parameter(weight.name, where, weight.optimizer, weight.has_gradient, moved, *facts))
    for name, (module, first, where) in models.statistics.items():
        watcher.emit(events.Statistic(name, where, digest(getattr(module, name.rpartition(".")[2])) != first))
    for scheduler, (where, start) in updates.schedulers.items():
        if not isinstance(scheduler, torch.optim.swa_utils.SWALR):  # It waits for the last epochs.
            steps, half_period = max(scheduler.last_epoch - start, 0), int(getattr(scheduler, "T_max", 0))
            optimizer = updates.name_of(scheduler.optimizer)
            watcher.emit(events.Scheduler(type(scheduler).__name__, where, optimizer, steps, half_period))


def _output(weight: Weight, operations: Operations) -> str:
    bit = operations.bits.get(id(weight.tensor), 0)
    if not bit & operations.in_use:
        return "" if weight.has_gradient or weight.layer else "unused"
    if bit & operations.in_losses:
        return "loss"
    is_dropped = weight.layer and weight.layer.is_called_by_user and not bit & operations.in_outputs
    return "dropped" if is_dropped else "elsewhere"


def _probe(watcher: Watcher, models: Models, operations: Operations) -> None:
    if any(_is_sharded(module) for module in list(models.layers)):
        watcher.emit(events.Sharded())
        watcher.emit(events.Remark("A sharded model is not checked for `mixing`, `causality` or `replicas`."))
        return  # It cannot answer without the other ranks.
    for name, call in models.last_trained.items():
        probes.probe(watcher, name, call.where, "examples", partial(_dependence_on_examples, watcher, call))
    for name, (call, layout) in operations.next_tokens.items():
        question = partial(probes.dependence_on_later_tokens, partial(_ask, call), call.arrays(), layout)
        probes.probe(watcher, name, call.where, "tokens", question)


def _dependence_on_examples(watcher: Watcher, call: ModelCall) -> tuple[float, bool]:
    """On the way, it looks for a dropout that is on."""
    inputs = call.arrays()
    for on, training in (("dropout", False), ("mode", True)):
        with _Dropouts() as dropouts:
            _ask(call, inputs, training)
        if dropouts.where:
            watcher.emit(events.Probed(call.name, dropouts.where, on, 1.0))
            break
    is_other_axis = call.batch_size and inputs[0].shape[:1] != (call.batch_size,)
    norms = (one for one in call.module.modules() if isinstance(one, torch.nn.modules.batchnorm._BatchNorm))
    if is_other_axis or any(norm.running_mean is None for norm in norms):  # Such a norm needs the other examples.
        return 0.0, False
    return probes.dependence_on_examples(partial(_ask, call), inputs, bool(call.batch_size))


class _Dropouts(TorchFunctionMode):
    """Finds the line of a dropout that is on."""

    where = ""

    def __torch_function__(self, function: Original, _: object, args: Args = (), kwargs: Kwargs = None) -> object:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "").startswith("dropout") and kwargs.get("training") and kwargs.get("p"):
            self.where = self.where or user_line()
        return function(*args, **kwargs)


def _is_sharded(module: torch.nn.Module) -> bool:
    by_tensor = any(hasattr(tensor, "to_local") for tensor in module.parameters(recurse=False))
    return by_tensor or "FSDP" in type(module).__name__ or "FullySharded" in type(module).__name__


def _ask(call: ModelCall, arrays: probes.Arrays, training: bool = False) -> probes.Arrays:
    given = iter(arrays)

    def replaced(old: torch.Tensor | np.ndarray) -> torch.Tensor | np.ndarray:
        if not is_readable(old):
            return old
        if isinstance(old, np.ndarray):
            return np.array(next(given))
        new = torch.from_numpy(np.array(next(given)))
        new = (torch.view_as_complex(new) if old.is_complex() else new).to(old.device, old.dtype)
        return new if old.layout == torch.strided else new.to_sparse(layout=old.layout)

    args, kwargs = with_tensors(call.arguments, replaced, kinds=INPUTS)
    call.module.train(training)
    torch.manual_seed(0)  # A model that samples in inference mode is to sample the same each time.
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for device, dtype in call.autocast.items():
            stack.enter_context(torch.autocast(device, dtype))
        output = call.module(*args, **kwargs)
    outputs = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
    return [np.array(as_array(tensor[..., :_MOST_COLUMNS] if tensor.ndim > 2 else tensor)) for tensor in outputs]
