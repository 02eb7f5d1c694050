"""Checks on the files that a command is told to write, made before it does any work."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path
from typing import Callable

from trainspec.errors import UsageError

RESULTS = "results"
PAGE = "an HTML page"
RECORDING = "a recording"


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(200).lower()


def _is_recording(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "header.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


_HOLDS: dict[str, Callable[[Path], bool]] = {
    RESULTS: lambda path: b'"trainspec-results"' in _start_of(path),
    PAGE: lambda path: _start_of(path).lstrip().startswith((b"<!doctype html", b"<html")),
    RECORDING: _is_recording,
}


def check_writable(path: Path, kind: str) -> None:
    """An output replaces only a file of its own kind, so that a slip on the command line cannot destroy an input."""
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise UsageError(f"Cannot write {path}: {folder} is not a folder.")
    if not (os.access(path, os.R_OK | os.W_OK) if path.exists() else os.access(folder, os.W_OK)):
        raise UsageError(f"Cannot write {path}: permission denied.")
    if path.is_file() and path.stat().st_size and not _HOLDS[kind](path):
        raise UsageError(f"Will not overwrite {path}, which does not hold {kind}. Remove it, or give another name.")
