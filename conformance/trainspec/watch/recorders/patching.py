"""Steps into a library's functions."""

from __future__ import annotations

import functools
import inspect
import os
import traceback
import types
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from trainspec.watch.events import Event, Patched, Unchecked
from trainspec.watch.recorders.imports import ImportHooks
from trainspec.watch.recorders.places import describe

# A library's function. What it takes and returns differs between releases, and is handed through.
Original = Callable[..., Any]


class Call(NamedTuple):
    """A call of a library's function. A method's object is its first argument."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any = None

    def get(self, position: int, name: str = "", default: object = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)


class _Guard:
    """A class, since a step enters it dozens of times and `contextmanager` is several times as slow."""

    def __init__(self, report: Callable[[Event], None]) -> None:
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, frames: types.TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        ours = [frame for frame in traceback.extract_tb(frames) if "trainspec" in frame.filename]
        place = f"{os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
        self._report(Unchecked("The watch", f"failed in trainspec's {place}: {describe(error)}."))
        return True


class Patcher:
    def __init__(self, emit: Callable[[Event], None], debug: bool) -> None:
        self.emit, self._debug = emit, debug
        self.when_imported = ImportHooks().when_imported
        self._emitted: set[Event] = set()
        self._guard = _Guard(self.emit_once)

    def emit_once(self, event: Event) -> None:
        if event not in self._emitted:
            self._emitted.add(event)
            self.emit(event)

    def guard(self) -> _Guard:
        """A bug in the watch must neither end the script nor go unreported."""
        return self._guard

    def patch(self, holder: object, path: str, replacement: Original, *aliases: object) -> None:
        """`replacement` is called in place of a function, with the original before its arguments.

        `holder` is an object, or the name of a module that the script may yet import. `path` is "function" or
        "Class.method", and is left out if this release lacks it. `aliases` are other holders of the same function.
        """
        if isinstance(holder, str):
            self.when_imported(holder, lambda module: self.patch(module, path, replacement))
            return
        title, (*owners, name) = f"{getattr(holder, '__name__', holder)}.{path}", path.split(".")
        holder = functools.reduce(lambda found, owner: getattr(found, owner, None), owners, holder)
        original = getattr(holder, name, None)
        if self._debug:
            self.emit(Patched(title, exists=original is not None))
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: object, **kwargs: object) -> object:
            return replacement(original, *args, **kwargs)

        wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it as it is.
        for each in (holder, *aliases):
            if each is holder or getattr(each, name, None) is original:
                setattr(each, name, wrapper)

    def patch_classmethod(self, holder: type, name: str, replacement: Original) -> None:
        """As `patch`. The class that it is called on is the first argument."""
        method = inspect.getattr_static(holder, name)
        # One that is written in C has no function inside, and takes the class itself.
        unbound = types.SimpleNamespace(__name__=holder.__name__, **{name: getattr(method, "__func__", method)})
        self.patch(unbound, name, replacement)
        setattr(holder, name, classmethod(getattr(unbound, name)))

    def before(self, holder: object, path: str, hook: Callable[[Call], object], *aliases: object) -> None:
        """As `patch`, for a guarded hook that only looks at each call."""

        def replacement(_original: Original, *args: object, **kwargs: object) -> object:
            with self.guard():
                hook(Call(args, kwargs))
            return _original(*args, **kwargs)

        self.patch(holder, path, replacement, *aliases)

    def after(self, holder: object, path: str, hook: Callable[[Call], object], *aliases: object) -> None:
        def replacement(_original: Original, *args: object, **kwargs: object) -> object:
            result = _original(*args, **kwargs)
            with self.guard():
                hook(Call(args, kwargs, result))
            return result

        self.patch(holder, path, replacement, *aliases)
