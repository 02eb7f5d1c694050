"""Standard streams that cannot stop a command, so that it still writes its files and gives its true status."""

from __future__ import annotations

import contextlib
import io
import sys
from typing import TYPE_CHECKING, Iterator

from trainspec.spec.errors import OutputError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Descriptor(io.FileIO):
    """Drops what cannot be written, and keeps the error."""

    error: OSError | None = None

    def write(self, data: ReadableBuffer) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return memoryview(data).nbytes


@contextlib.contextmanager
def _replaced(name: str) -> Iterator[_Descriptor | None]:
    stream = getattr(sys, name)
    if stream is None or stream is not getattr(sys, f"__{name}__") or stream.isatty():
        yield None
        return
    stream.flush()
    descriptor = _Descriptor(stream.fileno(), "w", closefd=False)
    by_line = name == "stderr" or stream.line_buffering or stream.write_through
    replacement = io.TextIOWrapper(io.BufferedWriter(descriptor), stream.encoding, stream.errors, None, by_line)
    setattr(sys, name, replacement)
    try:
        yield descriptor
    finally:
        replacement.flush()
        setattr(sys, name, stream)


@contextlib.contextmanager
def unfailing_stderr() -> Iterator[None]:
    with _replaced("stderr"):
        yield


@contextlib.contextmanager
def unfailing_stdout() -> Iterator[None]:
    """Raise `OutputError` at the end if output was lost, unless its reader had seen enough, as `head` has."""
    with _replaced("stdout") as descriptor:
        yield
    if descriptor and descriptor.error and not isinstance(descriptor.error, BrokenPipeError):
        raise OutputError(f"Cannot write to standard output: {descriptor.error.strerror}.")
