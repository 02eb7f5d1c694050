"""The global random generators: their states, and when the script seeds or restores them."""

from __future__ import annotations

import functools
import random
import sys
import zlib

from trainspec.watch.events import RngRestored, RngStates, Seeded
from trainspec.watch.recorders.patching import Original
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    for module, setter in ((sys.modules["numpy.random"], "set_state"), (random, "setstate")):
        watcher.patch(module, setter, functools.partial(restore, watcher))
        watcher.patch(module, "seed", functools.partial(seed, watcher))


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


def seed(watcher: Watcher, original: Original, *args: object, **kwargs: object) -> object:
    given = [*args, *kwargs.values()]
    if given and isinstance(given[0], int) and watcher.updates and not watcher.is_over:
        watcher.emit(Seeded(user_line(), str(given[0])))
    return original(*args, **kwargs)


def restore(watcher: Watcher, set_state: Original, *args: object, **kwargs: object) -> object:
    result = set_state(*args, **kwargs)
    if not watcher.updates and not watcher.auditing:
        watcher.emit(RngRestored(states()))
    return result
