"""The one way to run a function in another process."""

from __future__ import annotations

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import traceback
import unittest
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Callable, Sequence, TypeVar

import pytest

from trainspec.harness import frameworks, origins
from trainspec.harness.supervisor import end_with_parent

if TYPE_CHECKING:
    from multiprocessing.context import ForkContext, ForkServerContext, SpawnContext

LIFETIME_SECS = 100
_Result = TypeVar("_Result")
_connections: list[Connection] = []


class _ChildTraceback(Exception):
    pass


class Child:
    """A running function. As a context manager, it ends with the block. `process` is its `multiprocessing.Process`.

    It starts clean, from a server that has only imported the frameworks and `preload`, so the function must be at the
    top level of a module and its arguments must pickle. With `fork` it starts on Linux as a copy of this process,
    which must not have run a framework yet, and has no time limit.
    """

    def __init__(
        self, function: Callable[..., object], *args: object, fork: bool = False, preload: Sequence[str] = ()
    ) -> None:
        context = _context(fork)
        preload = [*(name for ours, _ in frameworks.loaded() for name in ours.PRELOAD), *preload]
        if context.get_start_method() == "forkserver":
            context.set_forkserver_preload([f"{__package__}.child_path", __name__, "hypothesis", *preload])
            _start_fork_server()
        paths = origins.imported_paths([name.partition(".")[0] for name in preload])
        self.connection: Any  # As keys, they must match all that `multiprocessing.connection.wait` can return.
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(theirs, function, args, fork, paths))
        self.process.start()
        theirs.close()

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def wait(self, joins: bool = True) -> tuple[str, Any]:
        """("returned", the value), ("interrupted", None) or ("died", the exit code). What it raised is raised.

        Without `joins`, it may also give a pair that the function has sent `to_parent`.
        """
        try:
            how, value = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "died", self.process.exitcode
        if joins:
            self.process.join(5)  # Time to exit tidily, and to write its coverage if that is being measured.
        if how == "skipped":
            raise unittest.SkipTest(value)
        if how in ("failed", "raised"):
            summary, _, where = value.partition("\0")
            raise (AssertionError if how == "failed" else RuntimeError)(summary) from _ChildTraceback(where)
        return how, value

    def result(self) -> Any:
        how, value = self.wait()
        if how != "returned":
            raise RuntimeError(f"The new process {how} (exit code {value}).")
        return value

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def in_new_process(
    function: Callable[..., _Result], *args: object, fork: bool = False, preload: Sequence[str] = ()
) -> _Result:
    with Child(function, *args, fork=fork, preload=preload) as child:
        return child.result()


def to_parent() -> Connection:
    """In a child, the other end of `Child.connection`."""
    return _connections[-1]


def _context(fork: bool) -> ForkContext | ForkServerContext | SpawnContext:
    if fork and sys.platform == "linux":
        return multiprocessing.get_context("fork")
    if fork or sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    return multiprocessing.get_context("forkserver")


def _start_fork_server() -> None:
    from multiprocessing import forkserver

    os.environ["TRAINSPEC_SYS_PATH"] = json.dumps([os.path.abspath(entry) for entry in sys.path])
    try:
        forkserver.ensure_running()
    finally:
        del os.environ["TRAINSPEC_SYS_PATH"]


def _main(
    connection: Connection, function: Callable[..., object], args: Sequence[object], forked: bool, paths: dict[str, str]
) -> None:
    _connections.append(connection)
    # A child whose parent was killed still ends.
    if forked:
        end_with_parent()
    else:
        faulthandler.dump_traceback_later(LIFETIME_SECS, exit=True, file=sys.__stderr__ or 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for name, path in origins.imported_paths(list(paths)).items():
            if os.path.realpath(path) != os.path.realpath(paths[name]):
                raise RuntimeError(f"A new process has {name} from {path}, and its parent from {paths[name]}.")
        connection.send(("returned", function(*args)))
    except (pytest.skip.Exception, unittest.SkipTest) as skipped:
        connection.send(("skipped", str(skipped)))
    except KeyboardInterrupt:
        connection.send(("interrupted", None))
    except AssertionError as error:
        connection.send(("failed", f"{error}\0{traceback.format_exc()}"))
    except Exception as error:
        summary = f"{type(error).__name__}: {getattr(error, 'message', error)}"
        connection.send(("raised", f"{summary}\0{traceback.format_exc()}"))
