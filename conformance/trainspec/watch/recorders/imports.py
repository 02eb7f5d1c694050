"""Acts when the script has imported a module.

A library such as wrapt cannot do this here. Each Python process of the script loads this, in whichever environment it
runs, and whatever it imports first hides the script's own module of that name.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Callable, Sequence

from trainspec.harness.garbage import uncollected


class ImportHooks:
    """Lets the other finders find a module, and acts when it has been run."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = {}

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
            return
        self._waiting.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with uncollected():
                    run(module)
                for action in self._waiting.pop(module.__name__, []):
                    action(sys.modules[module.__name__])

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
