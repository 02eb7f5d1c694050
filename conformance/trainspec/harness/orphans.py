"""Keeps track of processes whose parent has ended, on Linux.

The kernel hands such a process to its nearest ancestor that has asked for it, whatever its session, group or
environment. So no double fork gets away.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import Collection

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans(adopt: bool = True) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)


def children() -> set[int]:
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            # The parent's id is the second field after the program's name, which may hold anything.
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1:2] == [b"%d" % os.getpid()]:
                found.add(pid)
    return found


def end_children(spared: Collection[int]) -> None:
    """Kill this process's children, and then those that it adopts from them."""
    while any([_end(pid) for pid in children().difference(spared)]):  # noqa: C419
        pass


def _end(pid: int) -> bool:
    try:
        # Only a child can be waited for, and its id goes to no other process until then.
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    except (ChildProcessError, PermissionError):
        return False
    return True
