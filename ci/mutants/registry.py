"""How a fault is planted in trainlib. Planting lasts for the life of the process."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from typing import Any, Callable, NamedTuple

CLASSIC_SLIP = "classic slip"
SEEN_IN_ORIGINALS = "seen in the originals"


class Mutant(NamedTuple):
    """A fault, where it comes from, and the requirement that must catch it."""

    name: str
    description: str
    source: str
    caught_by: str
    plant: Callable[[], None]


_MUTANTS: dict[str, Mutant] = {}


def mutant(caught_by: str, source: str) -> Callable[[Callable[[], None]], Callable[[], None]]:
    """Register a function that plants a fault. Its docstring describes the fault.

    A `source` such as "owner/repository#1" is a public report that the fault is a model of.
    """

    def register(plant: Callable[[], None]) -> Callable[[], None]:
        _MUTANTS[plant.__name__] = Mutant(plant.__name__, (plant.__doc__ or "").strip(), source, caught_by, plant)
        return plant

    return register


def planted_mutants() -> dict[str, Mutant]:
    package = importlib.import_module("mutants.planted")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _MUTANTS


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorate `wrong(original, *args, **kwargs)` to put it in place of a class's method or a module's function.

    A function is replaced in every trainlib module that has imported it.
    """
    original = getattr(owner, name)

    def install(wrong: Callable[..., Any]) -> None:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrong(original, *args, **kwargs)

        vars(replacement)["__wrapped__"] = original
        setattr(owner, name, replacement)
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == "trainlib" and vars(module).get(name) is original:
                setattr(module, name, replacement)

    return install
