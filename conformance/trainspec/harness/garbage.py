"""Keeps the garbage collector from slowing a large import down."""

from __future__ import annotations

import contextlib
import gc
from typing import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Nearly all objects that a framework's import makes stay alive, so looking for garbage among them is wasted."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This moves them to the oldest generation. Otherwise the next two collections would each walk them all.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
