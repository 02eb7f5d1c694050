"""Sees a process end without its exit handlers, and sees the errors that end only a thread or a child process."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from types import TracebackType
from typing import Callable

from trainspec.watch.inside import events
from trainspec.watch.inside.patching import when_imported, wrap
from trainspec.watch.inside.places import describe, first_of_user
from trainspec.watch.inside.witness import witness

# The last error that the script has caught and printed, by the number of updates before it.
_printed: dict[int, str] = {}


def install() -> None:
    atexit.register(witness.finish, stopped=False)
    witness.at_own_end = _check_ending
    wrap(traceback, "print_exception")(_print_exception)
    wrap(os, "_exit")(_exit)
    wrap(sys, "excepthook")(_uncaught)
    wrap(threading, "excepthook")(_uncaught_in_thread)
    when_imported("concurrent.futures", _watch_futures)
    when_imported("multiprocessing.process", _watch_processes)


def _check_ending() -> None:
    if witness.updates in _printed:
        witness.tell(events.Crashed("A process", _printed[witness.updates]))
    # The threads of a framework's own pool run callbacks, and never end.
    others = (one for one in threading.enumerate() if not isinstance(one, threading._DummyThread))
    if any(one.ident in witness.training_threads and one is not threading.current_thread() for one in others):
        witness.tell(events.Unchecked("A thread that trained", "was still running when the script ended."))


def _print_exception(print_exception: Callable[..., None], *args: object, **kwargs: object) -> None:
    error = next((one for one in args if isinstance(one, Exception)), None)
    if error and first_of_user(
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ):
        _printed.clear()
        _printed[witness.updates] = describe(error)
    print_exception(*args, **kwargs)


def _exit(exit_now: Callable[[int], None], status: int) -> None:
    if status and witness.has_begun:
        witness.tell(events.Crashed("A process that trained", f"exit status {status}"))
    witness.finish(stopped=False)
    exit_now(status)


def _uncaught(
    hook: Callable[..., None], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    witness.tell(events.Crashed("A process", describe(error)))
    hook(kind, error, trace)


def _uncaught_in_thread(hook: Callable[..., None], args: threading.ExceptHookArgs) -> None:
    if args.exc_value and not isinstance(args.exc_value, SystemExit):
        witness.tell(events.Crashed("A thread", describe(args.exc_value)))
    hook(args)


def _watch_futures() -> None:
    """A pool keeps a task's error to itself until someone asks for the result."""

    @wrap(sys.modules["concurrent.futures"].Future, "set_exception")
    def _(set_exception: Callable[..., None], future: object, exception: BaseException) -> None:
        if threading.get_ident() in witness.training_threads:
            witness.tell(events.Crashed("A thread", describe(exception)))
        set_exception(future, exception)


def _watch_processes() -> None:
    """multiprocessing prints a child's error, and calls no hook."""

    @wrap(sys.modules["multiprocessing.process"].BaseProcess, "run")
    def _(run: Callable[..., None], process: object) -> None:
        try:
            run(process)
        except Exception as error:
            witness.tell(events.Crashed("A process", describe(error)))
            raise
