"""Finds the line of the user's own code that something was called from."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType
from typing import Iterable, Iterator

_OURS = os.path.normpath(os.path.join(__file__, *[os.pardir] * 3))
_LIBRARIES = (sysconfig.get_paths()["stdlib"], _OURS + os.sep, "<")
# Where a line of generated code came from.
ORIGINS: dict[tuple[str, int], tuple[str, int]] = {}


@functools.lru_cache(maxsize=None)
def is_users(filename: str) -> bool:
    installed = "site-packages" in filename or "dist-packages" in filename or filename.startswith(_LIBRARIES)
    trainlib = getattr(sys.modules.get("trainlib"), "__path__", ())  # It may be run from a checkout.
    is_trainlibs = any(filename.startswith(folder + os.sep) for folder in trainlib)
    return not installed and not is_trainlibs and "__autograph_generated" not in filename


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """Keep the result in no variable: it would make a cycle with the caller's frame, and keep its tensors alive."""
    return (frame for frame, _ in traceback.walk_stack(innermost or sys._getframe(1)))


def caller(*skipped: str) -> FrameType:
    """The nearest frame that is neither a recorder's nor in a path with one of these parts."""
    parts = (os.path.dirname(__file__), *skipped)
    return next(frame for frame in frames() if not any(part in frame.f_code.co_filename for part in parts))


def first_of_user(places: Iterable[tuple[str, int]]) -> str:
    """As FILE:LINE."""
    origins = (ORIGINS.get(place, place) for place in places)
    return next((f"{filename}:{line}" for filename, line in origins if is_users(filename)), "")


def user_line() -> str:
    # By hand, since this runs several times a step, and a frame's line number is slow to compute.
    frame: FrameType | None = sys._getframe(1)
    while frame:
        filename = frame.f_code.co_filename
        line = first_of_user([(filename, frame.f_lineno)]) if ORIGINS or is_users(filename) else ""
        if line:
            return line
        frame = frame.f_back
    if not any(frame.f_globals.get("__name__") == "torch.nn.parallel.parallel_apply" for frame in frames()):
        return ""
    return first_of_user((frame.f_code.co_filename, frame.f_lineno) for frame in main_frames())


def user_source() -> Iterator[tuple[str, str]]:
    """Each line of the user's modules and notebook cells that have been loaded, with its FILE:LINE."""
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    files += _cells()
    for name in dict.fromkeys(one for one in files if isinstance(one, str) and is_users(one)):
        yield from ((f"{name}:{number}", line) for number, line in enumerate(linecache.getlines(name), 1))


def running_source() -> Iterator[str]:
    """Each line of the user's files that the main thread is in, and of a notebook's cells so far."""
    for name in filter(is_users, {*(frame.f_code.co_filename for frame in main_frames()), *_cells()}):
        yield from linecache.getlines(name)


def _cells() -> list[str]:
    return [name for name in list(linecache.cache) if ".ipynb (cell " in name]


def main_frames() -> Iterator[FrameType]:
    """A graph calls back on another thread than the script's, and so does a replica of `DataParallel`."""
    return frames(sys._current_frames()[threading.main_thread().ident or 0])


def place_of_error(error: BaseException) -> str:
    """The user's line that it came through last."""
    return first_of_user((one.filename, one.lineno or 0) for one in reversed(traceback.extract_tb(error.__traceback__)))


def describe(error: BaseException) -> str:
    where = place_of_error(error)
    cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200].rstrip(".: ")
    return f"{cause}, at {where}" if where else cause


def is_in_declared_validation() -> bool:
    """Whether a trainer is in the method that it validates with."""
    return any(frame.f_code.co_name in ("validation_step", "test_step", "prediction_step") for frame in frames())
