"""Stops a user's regular expression. `re` has no timeout, and 30 characters can take hours or all memory."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from pathlib import Path
from typing import Iterator

from trainspec.harness.inputs import PastLimit

_SECONDS, _MEGABYTES = 3, 100


@contextlib.contextmanager
def regex_limit(work: str) -> Iterator[None]:
    """Raise `PastLimit` if the block takes too much CPU time or memory. It holds in the main thread, on Linux."""
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        yield
        return
    import resource

    def stop(*_: object) -> None:
        raise PastLimit(f"{work} takes more than {_SECONDS} s")

    limits = resource.getrlimit(resource.RLIMIT_AS)
    most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _MEGABYTES * 10**6
    handler = signal.signal(signal.SIGVTALRM, stop)
    try:
        try:
            if limits[0] == resource.RLIM_INFINITY or most < limits[0]:
                resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
            # CPU time, so that a busy machine refuses no good file.
            signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler)
    except MemoryError:
        raise PastLimit(f"{work} takes more than {_MEGABYTES} MB of memory") from None
