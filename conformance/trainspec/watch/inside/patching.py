"""Steps into a library's functions, once the script has imported it."""

from __future__ import annotations

import collections
import functools
import sys
from typing import Any, Callable

_waiting: dict[str, list[Callable[[], object]]] = collections.defaultdict(list)


class _Finder:
    """Lets the other finders find a module, and acts when it has been run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:

            @wrap(spec.loader, "exec_module")
            def _(exec_module: Any, module: Any) -> None:
                exec_module(module)
                for action in _waiting.pop(name, []):
                    action()

        return spec


_FINDER = _Finder()


def when_imported(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
        return
    _waiting[name].append(action)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def wrap(holder: Any, name: str, *aliases: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated function is called in place of `holder.name`, with the original before its arguments.

    `aliases` are other holders of the same function. A name that this version of the library lacks is left out.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(holder, name, None)
        if original is not None:

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs)

            wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it as it is.
            for each in (holder, *aliases):
                if each is holder or getattr(each, name, None) is original:
                    setattr(each, name, wrapper)
        return function

    return decorate


def argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)
