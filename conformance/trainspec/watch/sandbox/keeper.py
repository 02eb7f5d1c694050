"""Starts the script in its sandbox, and ends all that it has started when it ends, or when the command stops or dies.

Its input is one line of JSON: the layout, the command, its folder, an environment for each rank, and files to
show. A second line says that the command lives, and will remove the sandbox itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Mapping, Sequence

from trainspec.harness import orphans
from trainspec.watch.sandbox import overlay, write_ban
from trainspec.watch.sandbox.paths import COPY, KERNEL_FOLDERS, OVERLAY, Layout

NOT_STARTED = "The sandbox could not be set up"
# These remove a process's shared memory and semaphores once it has gone.
_CLEANERS = (b"multiprocessing.resource_tracker", b"multiprocessing.semaphore_tracker", b"torch_shm_manager")
_POLL_SECS, _CLEANING_SECS = 0.02, 5.0


def main() -> int:
    fields, command, folder, environments, files = json.loads(sys.stdin.readline())
    layout = Layout(*fields)
    orphans.adopt_orphans()
    # This process stays outside, from where the sandbox can be removed.
    child = os.fork()
    if not child:
        os._exit(_run_inside(layout, command, folder, environments, files))
    status = os.waitpid(child, 0)[1]
    if sys.platform == "linux":
        _end_descendants()
    if _is_told_to_stop(0) and not sys.stdin.readline():
        layout.remove()
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)


def try_overlay() -> str | None:
    """Why this system has no overlay for the layout on the input, or None."""
    try:
        overlay.try_out(Layout(*json.loads(sys.stdin.readline())))
    except OSError as error:
        return error.strerror or str(error)
    return None


def _is_told_to_stop(wait_secs: float) -> bool:
    return bool(select.select([sys.stdin], [], [], wait_secs)[0])


def _run_inside(
    layout: Layout,
    command: Sequence[str],
    folder: str,
    environments: Sequence[Mapping[str, str]],
    files: Mapping[str, str],
) -> int:
    try:
        if layout.method == OVERLAY:
            overlay.enter(layout)
        elif layout.method == COPY:
            command = write_ban.apply(command, [layout.scratch, *KERNEL_FOLDERS, *layout.writable])
        for path, text in files.items():
            with contextlib.suppress(OSError):
                Path(path).write_text(text)
        # Programs expect the user's cache folder to be there. If it is not, it is made in the sandbox alone.
        with contextlib.suppress(KeyError, OSError):
            os.makedirs(environments[0]["XDG_CACHE_HOME"])
        ranks = [
            subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
            for environment in environments
        ]
    except OSError as error:
        print(f"{NOT_STARTED}: {error}", file=sys.stderr, flush=True)
        return 1
    while not _is_told_to_stop(_POLL_SECS):
        codes = [rank.poll() for rank in ranks]
        if any(codes) or None not in codes:
            break
    code = next((rank.returncode for rank in ranks if rank.returncode), 0)
    if sys.platform != "linux":
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.pid, signal.SIGKILL)
    return code if code >= 0 else 128 - code


def _end_descendants() -> None:
    """The cleaners go last, and get time to do their work."""
    deadline = time.monotonic() + _CLEANING_SECS
    while orphans.children() and time.monotonic() < deadline:
        others = {pid for pid in orphans.children() if not _is_cleaner(pid)}
        for pid in others:
            with contextlib.suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        if not others:
            time.sleep(_POLL_SECS)
    orphans.end_children(spared=())


def _is_cleaner(pid: int) -> bool:
    command = Path(f"/proc/{pid}/cmdline").read_bytes()
    return any(name in command for name in _CLEANERS)
