"""Each mutant as a target: `trainspec run --target trainspec.mutants.target:NAME`."""

from __future__ import annotations

import functools
from types import ModuleType

import trainlib
from trainspec.mutants.registry import planted_mutants


@functools.lru_cache(maxsize=None)
def __getattr__(name: str) -> ModuleType:
    if name.startswith("_") or name not in planted_mutants():
        raise AttributeError(name)
    planted_mutants()[name].plant()
    return trainlib


def __dir__() -> list[str]:
    return list(planted_mutants())
