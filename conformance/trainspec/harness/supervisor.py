"""A parent process that demands a verdict.

Code under test can end the process that runs it, with any status. So the program goes on in a fork, and keeps a note in
shared memory of what it would mean if it ended now. The parent runs none of that code, and gives the exit status.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import mmap
import os
import signal
import sys
import threading
from typing import Collection, Iterator, NamedTuple, NoReturn

from trainspec.harness import orphans
from trainspec.spec.errors import CRASH

_NOTE_BYTES = 2**20
_SWEEP_SECS = 0.5


class Ending(NamedTuple):
    """A status of None lets the process's own stand. `reason` goes to standard error, `verdict` to standard output."""

    status: int | None
    reason: str = ""
    verdict: str = ""


_NO_VERDICT = Ending(CRASH, "It crashed, or the code that it ran ended the process, before there was a verdict")
# By process id, so that a fork of the supervised process cannot speak for it.
_notes: dict[int, mmap.mmap] = {}


def supervise(end_strays: bool) -> None:
    """Return in a supervised fork. Off Linux, or with threads that a fork would lose, return unsupervised.

    With `end_strays`, a descendant is killed as soon as no process above it has adopted it.
    """
    _replace_note(_NO_VERDICT)
    if sys.platform != "linux" or threading.active_count() > 1 or is_supervised():
        return
    note = mmap.mmap(-1, _NOTE_BYTES)
    _write(note, _NO_VERDICT)
    # A shell can leave children to the program that it becomes, as for `> >(tee log)`.
    inherited = orphans.children()
    if end_strays:
        orphans.adopt_orphans()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    watched = {signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    child = os.fork()
    if child:
        _exit_for(note, *_wait(child, watched, inherited))
    orphans.end_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _notes[os.getpid()] = note
    # This runs after the exit handlers that code under test registers.
    atexit.register(_let_own_status_stand)


@contextlib.contextmanager
def if_the_process_ends(ending: Ending) -> Iterator[None]:
    before = _replace_note(ending)
    try:
        yield
    finally:
        _replace_note(before)


def is_supervised() -> bool:
    return os.getpid() in _notes


def conclude(status: int) -> None:
    """Give the verdict."""
    _replace_note(Ending(status))


def _let_own_status_stand() -> None:
    """A script that called the command may exit as it likes, once there has been a verdict."""
    before = _replace_note(Ending(None))
    if before.reason:
        _replace_note(before)


def _replace_note(ending: Ending) -> Ending:
    note = _notes.get(os.getpid())
    if note is None:
        return ending
    before = _read(note)
    _write(note, ending)
    return before


def _write(note: mmap.mmap, ending: Ending) -> None:
    note.seek(0)
    note.write(f"{json.dumps(ending)}\n".encode())


def _read(note: mmap.mmap) -> Ending:
    note.seek(0)
    return Ending(*json.loads(note.readline()))


def _wait(child: int, watched: Collection[int], inherited: set[int]) -> tuple[int, set[int]]:
    """The child's exit code, negative for a signal, and the signals that came from outside."""
    received = set()
    while True:
        sent = signal.sigtimedwait(watched, _SWEEP_SECS)
        # After Ctrl-Z or a debugger has held this process past its timeout, Python returns a signal that never came.
        if sent and sent.si_signo in watched and sent.si_signo != signal.SIGCHLD:
            received.add(sent.si_signo)
            # Ctrl-C comes from the kernel, and has reached the child too.
            if sent.si_signo != signal.SIGINT or sent.si_code <= 0:
                os.kill(child, sent.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        orphans.end_children(spared={child, *inherited})
        if ended:
            return (-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)), received


def _exit_for(note: mmap.mmap, code: int, received: set[int]) -> NoReturn:
    ending = _read(note)
    if -code in received:
        signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    how = f"signal {-code}" if code < 0 else f"status {code}"
    for descriptor, line in [(2, ending.reason and f"trainspec: {ending.reason} ({how})."), (1, ending.verdict)]:
        with contextlib.suppress(OSError):
            os.write(descriptor, f"{line}\n".encode(errors="backslashreplace") if line else b"")
    own = 128 - code if code < 0 else code
    # Exit handlers and buffers are the child's, which has seen to them.
    os._exit(own if ending.status is None else ending.status)
