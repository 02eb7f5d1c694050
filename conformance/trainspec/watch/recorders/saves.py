"""Sees the script save a checkpoint: the weights that it trains, to a file."""

from __future__ import annotations

import builtins
import functools
import io
import math
import os
from types import ModuleType
from typing import Any, Iterable, Mapping, Sequence

from trainspec.watch.events import Saved
from trainspec.watch.recorders import rng
from trainspec.watch.recorders.patching import Original, argument, when_imported
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.watcher import Watcher

# These save nothing but models and variables.
_MODEL_SAVERS = (
    ("keras.src.models.model", "Model.save"),
    ("keras.src.models.model", "Model.save_weights"),
    ("tensorflow.python.checkpoint.checkpoint", "Checkpoint._write"),
    ("tensorflow.python.ops.gen_io_ops", "SaveV2"),
    ("tensorflow.python.training.saver", "Saver.save"),
    ("torch", "jit.save"),
)


def install(watcher: Watcher) -> None:
    saves = _Saves(watcher)

    def patch_torch(torch: ModuleType) -> None:
        watcher.patch(torch.serialization, "save", functools.partial(saves.save, 1, "f"), torch)
        watcher.patch(torch.Tensor, "__reduce_ex__", saves.pickle_tensor)

    watcher.patch(io, "open", saves.open, builtins)
    when_imported("torch", patch_torch)
    for name in ("serialize", "serialize_file"):
        watcher.patch_on_import("safetensors", name, saves.serialize)
    watcher.patch_on_import("safetensors", "serialize_file", functools.partial(saves.save, 1, "filename"))
    for name in ("savez", "savez_compressed"):
        watcher.patch_on_import("numpy", name, saves.savez)
        watcher.patch_on_import("numpy", name, functools.partial(saves.save, 0, "file"))
    for module, path in _MODEL_SAVERS:
        watcher.patch_on_import(module, path, saves.save_model)


class _Saves:
    """Tensors are also serialized to be sent to another rank, copied or logged. That is no checkpoint.

    A checkpoint may be serialized to a buffer first, as Lightning's is, or into an open file, as by `pickle.dump`.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._forget()

    def _forget(self) -> None:
        self._since = self._watcher.updates
        self._shapes: list[tuple[int, ...]] = []
        self._has_file = False

    def _see(self, shapes: Iterable[Sequence[int]] = (), has_file: bool = False) -> None:
        if self._since != self._watcher.updates:
            self._forget()
        self._shapes += map(tuple, shapes)
        self._has_file |= has_file
        if self._has_file and self._shapes and self._are_weights():
            self._forget()
            self._watcher.saved(Saved(user_line(), rng.states()))

    def _are_weights(self) -> bool:
        """A loss or a batch of outputs may have a bias's shape. Sharded weights have other shapes when saved."""
        trained, shapes = self._watcher.weight_shapes, self._shapes
        sizes = {shape: functools.reduce(int.__mul__, shape, 1) for shape in (*trained, *shapes)}
        if any(len(shape) > 1 for shape in trained):
            return any(shape in trained for shape in shapes if len(shape) > 1)
        return sum(sizes[shape] for shape in shapes) >= max((sizes[shape] for shape in trained), default=math.inf)

    def save(self, position: int, keyword: str, save: Original, *args: object, **kwargs: object) -> object:
        """For a function that may be given a path. What was serialized before it does not go into that file."""
        if not isinstance(argument(args, kwargs, position, keyword), (str, os.PathLike)):
            return save(*args, **kwargs)
        earlier = self._since, self._shapes, self._has_file
        self._forget()
        try:
            result = save(*args, **kwargs)
            self._see(has_file=True)
        finally:
            self._since, self._shapes, self._has_file = earlier
        return result

    def save_model(self, save: Original, *args: object, **kwargs: object) -> object:
        result = save(*args, **kwargs)
        self._watcher.saved(Saved(user_line(), rng.states()))
        return result

    def open(self, original: Original, *args: object, **kwargs: object) -> object:
        file, mode = original(*args, **kwargs), argument(args, kwargs, 1, "mode", "r")
        if "b" in mode and set(mode) & set("wx+"):
            self._see(has_file=True)
        return file

    def pickle_tensor(self, reduce: Original, tensor: Any, protocol: int) -> object:
        self._see([] if tensor.is_nested else [tensor.shape])
        return reduce(tensor, protocol)

    def serialize(self, original: Original, tensors: Mapping[str, Any], *args: object, **kwargs: object) -> object:
        result = original(tensors, *args, **kwargs)
        self._see(one["shape"] if isinstance(one, dict) else one.shape for one in tensors.values())
        return result

    def savez(self, original: Original, *args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        self._see(array.shape for array in (*args, *kwargs.values()) if hasattr(array, "shape"))
