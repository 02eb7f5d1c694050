"""Each mutant as a target: `PYTHONPATH=ci trainspec run --target mutants.target:NAME`."""

from __future__ import annotations

import functools
from types import ModuleType

from mutants.arguments import argument_pairs, graph_and_eager_api, ignore, optional_arguments
from mutants.registry import planted_mutants


@functools.lru_cache(maxsize=None)
def __getattr__(name: str) -> ModuleType:
    if name.startswith("ignore_") and name in optional_arguments():
        ignore(optional_arguments()[name])
    elif name.startswith("ignore_") and name in argument_pairs():
        ignore(argument_pairs()[name])
    elif not name.startswith("_") and name in planted_mutants():
        planted_mutants()[name].plant()
    else:
        raise AttributeError(name)
    return graph_and_eager_api()


def __dir__() -> list[str]:
    return list(planted_mutants())
