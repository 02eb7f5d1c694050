"""The files that a command is told to write: checks before it does any work, and the writing."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import IO, Callable, Iterator

from trainspec.spec.errors import OutputError, UsageError

RESULTS = "results"
PAGE = "an HTML page of trainspec's"
JUNIT = "JUnit XML"
RECORDING = "a recording"
FINDINGS = "the outcome of an audit, a comparison or a resume"


# How every page of ours begins, in every release.
_PAGE_START = (
    rb'<!doctype html>\s*<html lang="en"><head><meta charset="utf-8">\s*<meta name="viewport"[^>]*>\s*'
    rb"<title>[^<]*</title>\s*<style>\s*:root \{ color-scheme: light dark; --rule: #8884; --faint: #8881; \}"
)


def _starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(2**16)))

    return matches


def _is_recording(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive, archive.open("header.npy") as header:
            return bool(re.search(rb'"format": "trainspec-[\w-]*recording"', header.read(1000)))
    except (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, EOFError):
        return False


_HOLDS: dict[str, Callable[[Path], bool]] = {
    RESULTS: _starts_with(rb'\s*\{\s*"format":\s*"trainspec-results"'),
    FINDINGS: _starts_with(rb'\s*\{\s*"format":\s*"trainspec-findings"'),
    PAGE: _starts_with(_PAGE_START),
    JUNIT: _starts_with(rb"\s*(<\?xml[^>]*>\s*)?<testsuites?\b"),
    RECORDING: _is_recording,
}


def check_writable(path: Path, kind: str) -> None:
    """An output replaces only a file of its own kind, so that a slip on the command line cannot destroy an input."""
    with _naming(path):
        if path.is_dir():
            raise UsageError(f"Cannot write {path}: it is a folder.")
        if _is_a_stream(path):
            return
        folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
        if not folder.is_dir():
            raise UsageError(f"Cannot write {path}: {folder} is not a folder.")
        if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.R_OK | os.W_OK)):
            raise UsageError(f"Cannot write {path}: permission denied.")
        if path.exists() and path.stat().st_size and not _HOLDS[kind](path):
            raise UsageError(f"Will not overwrite {path}, which does not hold {kind}. Remove it, or give another name.")


def write_output(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write all of a file, or raise `OutputError` and leave the earlier one as it was."""
    with _naming(path):
        if _is_a_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        destination = Path(os.path.realpath(path))  # A link stays a link.
        destination.parent.mkdir(parents=True, exist_ok=True)
        partial = destination.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if destination.exists():
                shutil.copymode(destination, partial)
            partial.replace(destination)
        finally:
            with contextlib.suppress(FileNotFoundError):
                partial.unlink()


def _is_a_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/null, which holds nothing to keep and must not be replaced."""
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}.") from error
