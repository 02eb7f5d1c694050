"""Runs a function in a new process, without paying for the framework's import each time."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import signal
import sys
import traceback
from typing import Any, Callable, Iterator

import pytest

LIFETIME_SECS = 100


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # The server only imports. It has run nothing, so its children inherit no thread, session or target state.
    context = multiprocessing.get_context("forkserver")
    frameworks = [name for name in ("tensorflow.compat.v1", "torch") if name.partition(".")[0] in sys.modules]
    context.set_forkserver_preload([__name__, "hypothesis", *frameworks])
    return context


def _main(connection: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    # A child whose parent was killed still ends.
    faulthandler.dump_traceback_later(LIFETIME_SECS, exit=True, file=sys.__stderr__ or 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        connection.send(("returned", function(*args)))
    except pytest.skip.Exception as skipped:
        connection.send(("skipped", str(skipped)))
    except KeyboardInterrupt:
        connection.send(("interrupted", None))
    except AssertionError:
        connection.send(("failed", traceback.format_exc()))
    except Exception:
        connection.send(("raised", traceback.format_exc()))


class Child:
    """A running function. `process` is its `multiprocessing.Process`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        context = _context()
        self._connection, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_main, args=(theirs, function, args))
        self.process.start()
        theirs.close()

    def wait(self) -> tuple[str, Any]:
        """("returned", the value), ("interrupted", None) or ("died", the exit code). What it raised is raised."""
        try:
            how, value = self._connection.recv()
        except EOFError:
            self.process.join()
            return "died", self.process.exitcode
        self.process.join(5)  # Time to exit tidily, and to write its coverage if that is being measured.
        if how == "skipped":
            pytest.skip(value)
        if how in ("failed", "raised"):
            raise (AssertionError if how == "failed" else RuntimeError)(f"In a new process:\n{value}")
        return how, value

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self._connection.close()


@contextlib.contextmanager
def started(function: Callable[..., Any], *args: Any) -> Iterator[Child]:
    """Start a module-level function on arguments that can be pickled. The process ends with the block."""
    child = Child(function, args)
    try:
        yield child
    finally:
        child.end()


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with started(function, *args) as child:
        how, value = child.wait()
    if how != "returned":
        raise RuntimeError(f"The new process {how} (exit code {value}).")
    return value
