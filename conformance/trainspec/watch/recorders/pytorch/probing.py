"""Puts the probes' questions to the trained modules, once the run is over."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Sequence

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from trainspec.watch import events
from trainspec.watch.recorders import probes
from trainspec.watch.recorders.patching import Original
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.pytorch.models import ModelCall, Models, is_readable
from trainspec.watch.recorders.pytorch.operations import Operations
from trainspec.watch.recorders.pytorch.tensors import INPUTS, as_array, tensors_in, with_tensors
from trainspec.watch.recorders.watcher import Watcher

_MOST_COLUMNS = 256


def probe_all(watcher: Watcher, models: Models, operations: Operations) -> None:
    if any(_is_sharded(module) for module in list(models.layers)):
        watcher.emit(events.Sharded())
        watcher.emit(events.Remark("A sharded model is not checked for `mixing`, `causality` or `replicas`."))
        return  # It cannot answer without the other ranks.
    for name, call in models.last_trained.items():
        probes.probe(watcher, name, call.where, "examples", partial(_dependence_on_examples, watcher, name, call))
    for name, (call, layout) in operations.next_tokens.items():
        question = partial(probes.dependence_on_later_tokens, partial(_ask, call), call.arrays(), layout)
        probes.probe(watcher, name, call.where, "tokens", question)


def _dependence_on_examples(watcher: Watcher, name: str, call: ModelCall) -> tuple[float, bool]:
    """On the way, it looks for a dropout that is on."""
    inputs = call.arrays()
    for on, training in (("dropout", False), ("mode", True)):
        with _Dropouts() as dropouts:
            _ask(call, inputs, training)
        if dropouts.where:
            watcher.emit(events.Probed(name, dropouts.where, on, 1.0))
            break
    is_other_axis = call.batch_size and inputs[0].shape[:1] != (call.batch_size,)
    if is_other_axis or any(map(_needs_other_examples, call.module.modules())):
        return 0.0, False
    return probes.dependence_on_examples(partial(_ask, call), inputs, bool(call.batch_size))


class _Dropouts(TorchFunctionMode):
    """Finds the line of a dropout that is on."""

    where = ""

    def __torch_function__(
        self, function: Original, _: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "").startswith("dropout") and kwargs.get("training") and kwargs.get("p"):
            self.where = self.where or user_line()
        return function(*args, **kwargs)


def _is_sharded(module: torch.nn.Module) -> bool:
    by_tensor = any(hasattr(tensor, "to_local") for tensor in module.parameters(recurse=False))
    return by_tensor or "FSDP" in type(module).__name__ or "FullySharded" in type(module).__name__


def _needs_other_examples(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.running_mean is None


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
