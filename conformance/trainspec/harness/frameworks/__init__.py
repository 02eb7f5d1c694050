"""What the harness must know of a framework, in a module of the framework's name. None of them imports it.

Each has GPU_ENVIRONMENT, which the framework reads as it starts; PRELOAD, what a fork server can import and stay
safe to fork; and `sees_gpu(module)` and `make_exact(module)`, which turns TF32 off and deterministic kernels on. One
whose replicas are processes also has `joined(module, rank, count, folder)`, which holds a process in their group.
One that can change its number of threads has `single_threaded(module)`.
"""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Iterator


def known() -> dict[str, ModuleType]:
    return {found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)}


def loaded() -> list[tuple[ModuleType, ModuleType]]:
    """For each framework that this process has imported, our module and its own."""
    return [(ours, sys.modules[name]) for name, ours in known().items() if sys.modules.get(name)]


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """For a case beside a user's own tests. The workers' thread pools make tiny models several times slower."""
    with contextlib.ExitStack() as stack:
        for ours, theirs in loaded():
            if hasattr(ours, "single_threaded"):
                stack.enter_context(ours.single_threaded(theirs))
        yield
