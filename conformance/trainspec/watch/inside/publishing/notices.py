"""Notes what has been held back, for the command to tell the user."""

from __future__ import annotations

from trainspec.watch.inside.publishing.programs import log_held_back
from trainspec.watch.inside.witness import witness


def hold_back(what: str) -> None:
    log_held_back(witness.orders.held_back, what)


def refuse(what: str) -> PermissionError:
    """For an upload that cannot be answered as if it had been made."""
    hold_back(what)
    return PermissionError(f"trainspec has held back {what}")
