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


class Saves:
    """Tensors are also serialized to be sent to another rank, copied or logged. That is no checkpoint.

    A checkpoint may be serialized to a buffer first, as Lightning's is, or into an open file, as by `pickle.dump`.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._forget()
        watcher.after(io, "open", self._opened, builtins)
        self._patch_saver("torch.serialization", "save", 1, "f")  # PyTorch then imports it from there.
        watcher.before("torch", "Tensor.__reduce_ex__", self._pickled)
        for name in ("serialize", "serialize_file"):
            watcher.after("safetensors", name, self._serialized)
        self._patch_saver("safetensors", "serialize_file", 1, "filename")
        for name in ("savez", "savez_compressed"):
            watcher.after("numpy", name, self._archived)
            self._patch_saver("numpy", name, 0, "file")
        for module, path in _MODEL_SAVERS:
            watcher.after(module, path, lambda _: self._emit())

    def _forget(self) -> None:
        self._since = self._watcher.updates
        self._shapes: list[tuple[int, ...]] = []
        self._has_file = False

    def _emit(self) -> None:
        self._watcher.saved(Saved(user_line(), rng.states()))

    def _see(self, shapes: Iterable[Iterable[int]] = (), has_file: bool = False) -> None:
        if self._since != self._watcher.updates:
            self._forget()
        self._shapes += map(tuple, shapes)
        self._has_file |= has_file
        if self._has_file and self._shapes and self._are_weights():
            self._forget()
            self._emit()

    def _are_weights(self) -> bool:
        """A loss or a batch of outputs may have a bias's shape. Sharded weights have other shapes when saved."""
        trained, shapes = self._watcher.weight_shapes, self._shapes
        sizes = {shape: functools.reduce(int.__mul__, shape, 1) for shape in (*trained, *shapes)}
        if any(len(shape) > 1 for shape in trained):
            return any(shape in trained for shape in shapes if len(shape) > 1)
        return sum(sizes[shape] for shape in shapes) >= max((sizes[shape] for shape in trained), default=math.inf)

    def _patch_saver(self, module: str, name: str, position: int, keyword: str) -> None:
        """For a function that may be given a path. What was serialized before it does not go into that file."""

        def save(_original: Original, *args: object, **kwargs: object) -> object:
            if not isinstance(Call(args, kwargs).get(position, keyword), (str, os.PathLike)):
                return _original(*args, **kwargs)
            earlier = self._since, self._shapes, self._has_file
            self._forget()
            try:
                result = _original(*args, **kwargs)
                self._see(has_file=True)
            finally:
                self._since, self._shapes, self._has_file = earlier
            return result

        self._watcher.patch(module, name, save)

    def _opened(self, call: Call) -> None:
        mode = call.get(1, "mode", "r")
        if "b" in mode and set(mode) & set("wx+"):
            self._see(has_file=True)

    def _pickled(self, call: Call) -> None:
        self._see([] if call.get(0).is_nested else [call.get(0).shape])

    def _serialized(self, call: Call) -> None:
        self._see(one["shape"] if isinstance(one, dict) else one.shape for one in call.get(0, "tensor_dict").values())

    def _archived(self, call: Call) -> None:
        self._see(one.shape for one in [*call.args, *call.kwargs.values()] if hasattr(one, "shape"))
