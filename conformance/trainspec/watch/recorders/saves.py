"""Sees the script save a checkpoint: the weights that it trains, to a file."""

from __future__ import annotations

import builtins
import functools
import io
import math
import os
from typing import Iterable

from trainspec.watch.events import Saved
from trainspec.watch.recorders import rng
from trainspec.watch.recorders.patching import Call, Original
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

    watcher.after(io, "open", saves.opened, builtins)
    # PyTorch then imports it from there.
    watcher.patch("torch.serialization", "save", functools.partial(saves.save, 1, "f"))
    watcher.before(
        "torch", "Tensor.__reduce_ex__", lambda call: saves.see(one for one in call.args[:1] if not one.is_nested)
    )
    for name in ("serialize", "serialize_file"):
        watcher.after("safetensors", name, lambda call: saves.see(call.get(0, "tensor_dict").values()))
    watcher.patch("safetensors", "serialize_file", functools.partial(saves.save, 1, "filename"))
    for name in ("savez", "savez_compressed"):
        watcher.after("numpy", name, lambda call: saves.see([*call.args, *call.kwargs.values()]))
        watcher.patch("numpy", name, functools.partial(saves.save, 0, "file"))
    for module, path in _MODEL_SAVERS:
        watcher.after(module, path, lambda _: saves.emit())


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

    def emit(self) -> None:
        self._watcher.saved(Saved(user_line(), rng.states()))

    def see(self, arrays: Iterable[object] = (), has_file: bool = False) -> None:
        if self._since != self._watcher.updates:
            self._forget()
        shapes = (one.get("shape") if isinstance(one, dict) else getattr(one, "shape", None) for one in arrays)
        self._shapes += [tuple(shape) for shape in shapes if shape is not None]
        self._has_file |= has_file
        if self._has_file and self._shapes and self._are_weights():
            self._forget()
            self.emit()

    def _are_weights(self) -> bool:
        """A loss or a batch of outputs may have a bias's shape. Sharded weights have other shapes when saved."""
        trained, shapes = self._watcher.weight_shapes, self._shapes
        sizes = {shape: functools.reduce(int.__mul__, shape, 1) for shape in (*trained, *shapes)}
        if any(len(shape) > 1 for shape in trained):
            return any(shape in trained for shape in shapes if len(shape) > 1)
        return sum(sizes[shape] for shape in shapes) >= max((sizes[shape] for shape in trained), default=math.inf)

    def save(self, position: int, keyword: str, save: Original, *args: object, **kwargs: object) -> object:
        """For a function that may be given a path. What was serialized before it does not go into that file."""
        if not isinstance(Call(args, kwargs).get(position, keyword), (str, os.PathLike)):
            return save(*args, **kwargs)
        earlier = self._since, self._shapes, self._has_file
        self._forget()
        try:
            result = save(*args, **kwargs)
            self.see(has_file=True)
        finally:
            self._since, self._shapes, self._has_file = earlier
        return result

    def opened(self, call: Call) -> None:
        mode = call.get(1, "mode", "r")
        if "b" in mode and set(mode) & set("wx+"):
            self.see(has_file=True)
