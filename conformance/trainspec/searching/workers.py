"""A process that holds the target, so that a hang or a crash costs one scenario."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import gc
import multiprocessing.connection
import os
import signal
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Callable, Sequence, TypeVar, cast

from trainspec.harness import failures
from trainspec.harness.environment import own_the_process
from trainspec.harness.failures import Failure
from trainspec.harness.processes import Child, to_parent
from trainspec.harness.supervisor import adopt_orphans
from trainspec.harness.target import Target
from trainspec.searching.examiner import Examiner
from trainspec.spec.errors import UsageError

_Result = TypeVar("_Result")
# Importing a framework takes its time, however short a scenario's limit is.
_SECONDS_TO_LOAD, _SECONDS_TO_END = 300, 3
# Frameworks keep traces and graphs of past runs, so a worker is replaced after so many.
_MOST_CALLS = 1000
_starting = threading.Lock()


class Lost(Exception):
    """The worker ran out of time, or crashed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Worker:
    """It starts when it is first called, and again after it is lost. `folder` is its own."""

    def __init__(
        self, load: Callable[[], Target], preload: Sequence[str], options: argparse.Namespace, folder: Path
    ) -> None:
        self._arguments, self._preload, self._folder = (load, options, folder), preload, folder
        self._child: Child | None = None
        self._calls = 0
        self._is_closed = False

    def call(self, seconds: float, method: Callable[..., _Result], *args: object) -> _Result:
        """Call a method of its `Examiner`. Raises `Lost`, or `UsageError` if the target will not load."""
        self._calls += 1
        if self._calls % _MOST_CALLS == 0:
            self.end()
        if self._child is None:
            self._start()
        assert self._child
        with contextlib.suppress(ConnectionError):
            self._child.connection.send((seconds, method, args))
        return cast(_Result, self._receive())

    def _start(self) -> None:
        self._folder.mkdir(exist_ok=True)
        with _starting:
            if self._is_closed:
                raise UsageError("The search has ended.")
            self._child = Child(_serve, *self._arguments, preload=self._preload)
        try:
            self._receive()
        except Lost as lost:
            raise UsageError(f"The target hangs or crashes its process on import. {lost}") from None

    def _receive(self) -> object:
        assert self._child
        # A process that the target has forked may keep the pipe open after the worker's end.
        ready = multiprocessing.connection.wait([self._child.connection, self._child.process.sentinel])
        try:
            how, value = self._child.wait(joins=False) if self._child.connection in ready else ("died", None)
        except RuntimeError:
            self.end()
            raise
        if how == "refused":
            raise UsageError(value)
        if how == "answered":
            return value
        self.end()
        stacks = self._folder / "stacks"
        raise Lost(failures.of_lost_worker(stacks.read_text() if stacks.exists() else ""))

    def end(self) -> None:
        """Between calls. It gets a moment to clean up."""
        if self._child:
            self._child.connection.close()
            self._child.process.join(_SECONDS_TO_END)
            _kill_the_group_of(self._child)
            self._child.end()
            self._child = None

    def kill(self) -> None:
        """For good, and from any thread. A call that is under way raises `Lost`."""
        with _starting:
            self._is_closed, child = True, self._child
        if child:
            child.process.kill()
            _kill_the_group_of(child)


def _kill_the_group_of(child: Child) -> None:
    """With it go the processes that the target has started."""
    if hasattr(os, "killpg") and child.process.pid:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)


def _serve(load: Callable[[], Target], options: argparse.Namespace, folder: Path) -> None:
    # Ctrl-C is for the process that steers the search, which ends this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    adopt_orphans()
    # What a lost worker leaves is then removed with the search's folder.
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    own_the_process(options, folder)
    warnings.simplefilter("ignore")
    connection = to_parent()
    with (folder / "stacks").open("w") as stacks, (folder / "output").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        faulthandler.dump_traceback_later(_SECONDS_TO_LOAD, exit=True, file=stacks)
        try:
            examiner = Examiner(load(), options)
            gc.freeze()  # Or each full collection would walk all that the framework has imported.
            answer = None
            while True:
                faulthandler.cancel_dump_traceback_later()
                connection.send(("answered", answer))
                seconds, method, args = connection.recv()
                faulthandler.dump_traceback_later(seconds, exit=True, file=stacks)
                answer = method(examiner, *args)
        except UsageError as error:
            connection.send(("refused", str(error)))
        except EOFError:
            pass  # The search has ended.
