"""Tells when the script has saved a checkpoint: the weights that it trains, to a file."""

from __future__ import annotations

import builtins
import functools
import importlib
import io
import math
import os
from typing import IO, Callable, Iterable, Sequence

from trainspec.watch.inside import chance, events
from trainspec.watch.inside.patching import argument, when_imported, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.witness import witness

# These save nothing but models and variables.
_SAVERS = (
    ("keras.src.models.model", "Model.save"),
    ("keras.src.models.model", "Model.save_weights"),
    ("tensorflow.python.checkpoint.checkpoint", "Checkpoint._write"),
    ("tensorflow.python.ops.gen_io_ops", "SaveV2"),
    ("tensorflow.python.training.saver", "Saver.save"),
)
Shape = Sequence[int]


class _Saves:
    """Tensors are also serialized to be sent to another rank, copied or logged. That is no checkpoint.

    A checkpoint may be serialized to a buffer first, as Lightning's is, or into an open file, as by `pickle.dump`.
    """

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._since = witness.updates
        self._shapes: list[tuple[int, ...]] = []
        self._has_file = False

    def see(self, shapes: Iterable[Shape] = (), has_file: bool = False) -> None:
        if self._since != witness.updates:
            self._forget()
        self._shapes += map(tuple, shapes)
        self._has_file |= has_file
        if self._has_file and self._shapes and _are_weights(self._shapes):
            self._forget()
            _saved()

    def save(self, position: int, keyword: str, save: Callable[..., object], *args: object, **kwargs: object) -> object:
        """For a function that may be given a path. What was serialized before it does not go into that file."""
        if not isinstance(argument(args, kwargs, position, keyword), (str, os.PathLike)):
            return save(*args, **kwargs)
        earlier = self._since, self._shapes, self._has_file
        self._forget()
        try:
            result = save(*args, **kwargs)
            self.see(has_file=True)
        finally:
            self._since, self._shapes, self._has_file = earlier
        return result


def _are_weights(shapes: Sequence[tuple[int, ...]]) -> bool:
    """A loss or a batch of outputs may have a bias's shape. A sharded model's weights have other shapes when saved."""
    trained = witness.weight_shapes
    sizes = {shape: functools.reduce(int.__mul__, shape, 1) for shape in (*trained, *shapes)}
    if any(len(shape) > 1 for shape in trained):
        return any(shape in trained for shape in shapes if len(shape) > 1)
    return sum(sizes[shape] for shape in shapes) >= max((sizes[shape] for shape in trained), default=math.inf)


def _saved() -> None:
    witness.saved(events.Saved(user_line(), chance.states()))


_saves = _Saves()


def install() -> None:
    wrap(io, "open", builtins)(_open)
    when_imported("torch", _watch_torch)
    when_imported("safetensors", _watch_safetensors)
    when_imported("numpy", _watch_numpy)
    for module, name in _SAVERS:
        when_imported(module, functools.partial(_watch_saver, module, name))


def _open(open_: Callable[..., IO[bytes]], *args: object, **kwargs: object) -> IO[bytes]:
    file, mode = open_(*args, **kwargs), argument(args, kwargs, 1, "mode", "r")
    if "b" in mode and set(mode) & set("wx+"):
        _saves.see(has_file=True)
    return file


def _watch_torch() -> None:
    torch = importlib.import_module("torch")
    wrap(torch.serialization, "save", torch)(functools.partial(_saves.save, 1, "f"))
    wrap(torch.jit, "save")(_save_model)

    @wrap(torch.Tensor, "__reduce_ex__")
    def _(reduce: Callable[..., object], tensor: object, protocol: int) -> object:
        _saves.see([] if getattr(tensor, "is_nested", False) else [tensor.shape])  # type: ignore[attr-defined]
        return reduce(tensor, protocol)


def _watch_safetensors() -> None:
    def serialize(
        function: Callable[..., object], tensors: dict[str, object], *args: object, **kwargs: object
    ) -> object:
        result = function(tensors, *args, **kwargs)
        shapes = [one["shape"] if isinstance(one, dict) else one.shape for one in tensors.values()]  # type: ignore[attr-defined]
        _saves.see(shapes)
        return result

    safetensors = importlib.import_module("safetensors")
    for name in ("serialize", "serialize_file"):
        wrap(safetensors, name)(serialize)
    wrap(safetensors, "serialize_file")(functools.partial(_saves.save, 1, "filename"))


def _watch_numpy() -> None:
    def savez(function: Callable[..., None], *args: object, **kwargs: object) -> None:
        function(*args, **kwargs)
        _saves.see(array.shape for array in (*args, *kwargs.values()) if hasattr(array, "shape"))

    for name in ("savez", "savez_compressed"):
        wrap(importlib.import_module("numpy"), name)(savez)
        wrap(importlib.import_module("numpy"), name)(functools.partial(_saves.save, 0, "file"))


def _watch_saver(module: str, path: str) -> None:
    holder, _, name = path.rpartition(".")
    found = importlib.import_module(module)
    wrap(getattr(found, holder, None) if holder else found, name)(_save_model)


def _save_model(save: Callable[..., object], *args: object, **kwargs: object) -> object:
    result = save(*args, **kwargs)
    _saved()
    return result
