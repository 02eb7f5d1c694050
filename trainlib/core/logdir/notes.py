"""Our own small files in a logdir: JSON, with a format version. A list may go on below, one entry a line."""

from __future__ import annotations

import json
from typing import Any, Callable, TypeVar

from trainlib.core.logdir import files

_FORMAT_VERSIONS = {"states": 1, "scores": 2}
_MOST_MEGABYTES = 64
Content = TypeVar("Content")


def read(path: str, field: str, parse: Callable[[Any], Content]) -> Content:
    """`parse` of a field of the file, or of an empty list if there is no file."""
    if not files.gfile.exists(path):
        return parse([])
    try:
        _check_size(files.gfile.stat(path).length)
        text = files.read(path).decode().lstrip()
        stored, end = json.JSONDecoder().raw_decode(text)
        if stored["version"] > _FORMAT_VERSIONS[field]:
            raise ValueError(f"its format version, {stored['version']}, needs a newer trainlib")
        # A last line without its line break is an append that was cut short.
        appended = [json.loads(line) for line in text[end:].split("\n")[:-1] if line.strip()]
        return parse(stored[field] + appended if appended else stored[field])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Remove it to forget the {field}.") from error


def write(path: str, field: str, content: Any) -> None:
    with files.writing(path):
        files.write_atomically(path, as_text(_FORMAT_VERSIONS[field], {field: content}) + "\n")


def append(path: str, entry: object) -> None:
    """Add to the list that `write` has stored, at a cost that does not grow with it."""
    with files.writing(path), files.gfile.GFile(path, "a") as file:
        file.write(json.dumps(entry) + "\n")


def as_text(version: int, fields: dict[str, Any]) -> str:
    return json.dumps({"version": version, **fields}, default=_plain)


def fault_in(content: Any) -> str:
    """Why this could not be stored and read again, or "". Several such go into one file."""
    try:
        _check_size(len(json.dumps(content, default=_plain)), _MOST_MEGABYTES // 8)
    except (TypeError, ValueError, RecursionError) as error:
        return str(error)
    return ""


def _plain(value: Any) -> Any:
    """A loss comes as a NumPy number."""
    return value.tolist() if hasattr(value, "tolist") else json.JSONEncoder().default(value)


def _check_size(size: int, megabytes: int = _MOST_MEGABYTES) -> None:
    if size > megabytes * 10**6:
        raise ValueError(f"it is larger than {megabytes} MB")
