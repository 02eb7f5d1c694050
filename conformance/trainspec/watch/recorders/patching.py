"""Steps into a library's functions."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable, Mapping, Sequence

import wrapt

from trainspec.watch.events import Event, Patched

# A library's function. What it takes and returns differs between releases, and is handed through.
Original = Callable[..., Any]


class Patcher:
    def __init__(self, log: Callable[[Event], None]) -> None:
        self._log = log

    def patch(self, holder: object, name: str, replacement: Original, *aliases: object) -> None:
        """`replacement` is called in place of `holder.name`, with the original before its arguments.

        `aliases` are other holders of the same function. A name that this release of the library lacks is left out.
        """
        original = getattr(holder, name, None)
        self._log(Patched(f"{getattr(holder, '__name__', holder)}.{name}", exists=original is not None))
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            return replacement(original, *args, **kwargs)

        wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it as it is.
        for each in (holder, *aliases):
            if each is holder or getattr(each, name, None) is original:
                setattr(each, name, wrapper)

    def patch_on_import(self, module: str, path: str, replacement: Original) -> None:
        """The same for a function or a "Class.method", once the script has imported its module."""
        holder, _, name = path.rpartition(".")

        def patch(found: ModuleType) -> None:
            self.patch(getattr(found, holder, None) if holder else found, name, replacement)

        when_imported(module, patch)


def when_imported(module: str, action: Callable[[ModuleType], object]) -> None:
    wrapt.register_post_import_hook(action, module)


def argument(
    args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str, default: object = None
) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)
