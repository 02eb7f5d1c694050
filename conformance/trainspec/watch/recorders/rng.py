"""The global random generators: their states, and when the script seeds or restores them."""

from __future__ import annotations

import random
import sys
import zlib

from trainspec.watch.events import RngRestored, RngStates, Seeded
from trainspec.watch.recorders.patching import Call
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    watch(watcher, sys.modules["numpy.random"], "seed", "set_state")
    watch(watcher, random, "seed", "setstate")


def watch(watcher: Watcher, module: object, seeder: str, setter: str, *aliases: object) -> None:
    def seed(call: Call) -> None:
        given = [*call.args, *call.kwargs.values()]
        if given and isinstance(given[0], int) and watcher.updates and not watcher.is_over:
            watcher.emit(Seeded(user_line(), str(given[0])))

    def restore(_: Call) -> None:
        if not watcher.updates:
            watcher.emit(RngRestored(states()))

    if watcher.auditing:
        watcher.before(module, seeder, seed, *aliases)
    else:
        watcher.after(module, setter, restore, *aliases)


def states() -> RngStates:
    found = {"Python's random": zlib.crc32(repr(random.getstate()).encode())}
    if "numpy.random" in sys.modules:
        _, key, position, *_ = sys.modules["numpy.random"].get_state()
        found["NumPy's global generator"] = zlib.crc32(key.tobytes(), position)
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "get_rng_state"):
        found["PyTorch's generator"] = zlib.crc32(torch.get_rng_state().numpy().tobytes())
        if torch.cuda.is_initialized():
            found["PyTorch's CUDA generator"] = zlib.crc32(torch.cuda.get_rng_state().numpy().tobytes())
    return found
