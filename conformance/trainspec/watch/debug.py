"""With TRAINSPEC_DEBUG=1, logs what was patched, each event, and each rule's outcome to standard error."""

from __future__ import annotations

import os
import reprlib
import sys

from trainspec.watch.events import Event

_short = reprlib.Repr()
_short.maxstring, _short.maxother, _short.maxlist, _short.maxdict = 200, 60, 3, 4
_short.repr_ndarray = lambda summary, level: f"<norm {summary[0]:.3g}>"  # type: ignore[attr-defined]


def is_on() -> bool:
    return os.environ.get("TRAINSPEC_DEBUG", "") not in ("", "0")


def log(text: str) -> None:
    if is_on():
        print("trainspec debug:", *text.split(), file=sys.stderr)


def log_event(source: str, event: Event) -> None:
    """Fields that are empty are left out."""
    if is_on():
        fields = (f"{name}={_short.repr(value)}" for name, value in event._asdict().items() if value or value == 0)
        log(f"{source}: {type(event).__name__}({', '.join(fields)})")
