"""What can go wrong apart from a requirement, and the exit status of each."""

from __future__ import annotations

import difflib
import importlib
from types import ModuleType
from typing import Collection, Iterable

BAD_INPUT = 2
# pytest's status for an internal error too.
CRASH = 3


class UsageError(Exception):
    """The input is bad, such as a target that will not load. A command prints the message, and exits with status 2."""


class OutputError(UsageError, OSError):
    """A file could not be written."""


class AdapterError(Exception):
    """An adapter broke the adapter interface, so its numbers cannot be judged."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them."""
    choices = sorted(choices)
    near = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(choices)}."


def check_name(what: str, name: str, known: Collection[str]) -> None:
    """An unknown name is an error, never a default."""
    if name not in list(known):
        raise ValueError(f"The {what} {name!r} is unknown. {suggestion(str(name), known)}")


def needed(module: str) -> ModuleType:
    """Import what only some commands need, and an install may lack."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs {error.name or module}, which cannot be imported: {error}.") from error
