"""Sees a process end without its exit handlers, and sees the errors that end only a thread or a child process."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback

from trainspec.watch.events import Crashed, Unchecked
from trainspec.watch.recorders.patching import Call, Original
from trainspec.watch.recorders.places import describe, place_of_error
from trainspec.watch.recorders.watcher import Watcher


def install(watcher: Watcher) -> None:
    # The last error that the script has caught and printed, by the number of updates before it.
    printed: dict[int, str] = {}

    def crashed(subject: str, error: BaseException | None) -> None:
        if error and not isinstance(error, SystemExit):
            watcher.emit(Crashed(subject, describe(error)))

    def check_ending() -> None:
        if watcher.updates in printed:
            watcher.emit(Crashed("A process", printed[watcher.updates]))
        # The threads of a framework's own pool run callbacks, and never end.
        others = (one for one in threading.enumerate() if not isinstance(one, threading._DummyThread))
        if any(one.ident in watcher.training_threads and one is not threading.current_thread() for one in others):
            watcher.emit(Unchecked("A thread that trained", "was still running when the script ended."))

    def print_exception(call: Call) -> None:
        errors = [one for one in call.args if isinstance(one, Exception) and place_of_error(one)]
        if errors:
            printed[watcher.updates] = describe(errors[0])

    def exit_now(call: Call) -> None:
        if call.get(0, "status") and watcher.has_trained:
            watcher.emit(Crashed("A process that trained", f"exit status {call.get(0, 'status')}"))
        watcher.finish(stopped=False)

    def task_failed(call: Call) -> None:
        """A pool keeps a task's error to itself until someone asks for the result."""
        if threading.get_ident() in watcher.training_threads:
            crashed("A thread", call.get(1, "exception"))

    def run_child(run: Original, process: object) -> None:
        """multiprocessing prints a child's error, and calls no hook."""
        try:
            run(process)
        except Exception as error:
            crashed("A process", error)
            raise

    atexit.register(watcher.finish, stopped=False)
    watcher.at_own_end.append(check_ending)
    watcher.before(traceback, "print_exception", print_exception)
    watcher.before(os, "_exit", exit_now)
    watcher.before(sys, "excepthook", lambda call: crashed("A process", call.get(1)))
    watcher.before(threading, "excepthook", lambda call: crashed("A thread", call.get(0).exc_value))
    watcher.before("concurrent.futures", "Future.set_exception", task_failed)
    watcher.patch("multiprocessing.process", "BaseProcess.run", run_child)
