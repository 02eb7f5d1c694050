"""Errors that are the user's to mend."""

from __future__ import annotations

import difflib
from typing import Iterable


class UsageError(Exception):
    """Bad input. The command prints the message, and exits with status 2."""


class AdapterError(Exception):
    """An adapter broke the adapter interface, so its numbers cannot be judged."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them."""
    choices = sorted(choices)
    near = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(choices)}."
