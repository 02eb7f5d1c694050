"""Sees a process end without its exit handlers, and sees the errors that end only a thread or a child process."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback

from trainspec.watch.events import Crashed, Unchecked
from trainspec.watch.recorders.patching import Original
from trainspec.watch.recorders.places import describe, first_of_user
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    # The last error that the script has caught and printed, by the number of updates before it.
    printed: dict[int, str] = {}

    def check_ending() -> None:
        if watcher.updates in printed:
            watcher.emit(Crashed("A process", printed[watcher.updates]))
        # The threads of a framework's own pool run callbacks, and never end.
        others = (one for one in threading.enumerate() if not isinstance(one, threading._DummyThread))
        if any(one.ident in watcher.training_threads and one is not threading.current_thread() for one in others):
            watcher.emit(Unchecked("A thread that trained", "was still running when the script ended."))

    def print_exception(original: Original, *args: object, **kwargs: object) -> None:
        for error in [one for one in args if isinstance(one, Exception)][:1]:
            if first_of_user(
                (frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
            ):
                printed.clear()
                printed[watcher.updates] = describe(error)
        original(*args, **kwargs)

    def exit_now(original: Original, status: int) -> None:
        if status and watcher.has_trained:
            watcher.emit(Crashed("A process that trained", f"exit status {status}"))
        watcher.finish(stopped=False)
        original(status)

    def uncaught(hook: Original, kind: type[BaseException], error: BaseException, trace: object) -> None:
        watcher.emit(Crashed("A process", describe(error)))
        hook(kind, error, trace)

    def uncaught_in_thread(hook: Original, args: threading.ExceptHookArgs) -> None:
        if args.exc_value and not isinstance(args.exc_value, SystemExit):
            watcher.emit(Crashed("A thread", describe(args.exc_value)))
        hook(args)

    def task_failed(set_exception: Original, future: object, exception: BaseException) -> None:
        """A pool keeps a task's error to itself until someone asks for the result."""
        if threading.get_ident() in watcher.training_threads:
            watcher.emit(Crashed("A thread", describe(exception)))
        set_exception(future, exception)

    def run_child(run: Original, process: object) -> None:
        """multiprocessing prints a child's error, and calls no hook."""
        try:
            run(process)
        except Exception as error:
            watcher.emit(Crashed("A process", describe(error)))
            raise

    atexit.register(watcher.finish, stopped=False)
    watcher.at_own_end.append(check_ending)
    watcher.patch(traceback, "print_exception", print_exception)
    watcher.patch(os, "_exit", exit_now)
    watcher.patch(sys, "excepthook", uncaught)
    watcher.patch(threading, "excepthook", uncaught_in_thread)
    watcher.patch_on_import("concurrent.futures", "Future.set_exception", task_failed)
    watcher.patch_on_import("multiprocessing.process", "BaseProcess.run", run_child)
