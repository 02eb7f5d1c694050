"""Reads a user's file within stated limits, and holds it to a JSON Schema."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import re
from pathlib import Path
from typing import Callable, Iterator

from trainspec.spec.errors import UsageError, needed, suggestion

_MOST_LEVELS, _MOST_DIGITS = 32, 10_000
_TOO_DEEP = f"it is nested more than {_MOST_LEVELS} deep"
_TOO_LONG = f"it has a number of more than {_MOST_DIGITS:,} digits"
# One byte can open a table or a list that takes hundreds, so a file's size alone does not bound its memory.
_MOST_TOML_MARKS, _MOST_JSON_MARKS = 100_000, 2_000_000
# A dotted key takes quadratic time and memory to parse, and on older Pythons an integer takes quadratic time.
_KEY_PART = r"""\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
_LONG_KEY = re.compile(f"(?:{_KEY_PART}){{{_MOST_LEVELS}}}")
_LONG_NUMBER = re.compile(rf"\b\d\w{{{_MOST_DIGITS}}}")


class PastLimit(Exception):
    """Its text says which, as in "it holds more than 10 entries"."""


@contextlib.contextmanager
def reading(path: Path, what: str, megabytes: int) -> Iterator[bytes]:
    """The file's bytes, for a block that parses them. Whatever passes a limit becomes a `UsageError`."""
    try:
        with path.open("rb") as file:
            data = file.read(megabytes * 10**6 + 1)
        if len(data) > megabytes * 10**6:
            raise PastLimit(f"it is larger than {megabytes} MB")
        yield data
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except (RecursionError, PastLimit) as error:
        cause = error if isinstance(error, PastLimit) else _TOO_DEEP
        raise UsageError(f"The {what} {path} is past a limit: {cause}.") from None


def toml_text(data: bytes) -> str:
    """Text that is cheap to parse as TOML. The file may have a byte order mark, and any line ends."""
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    if _LONG_KEY.search(text):
        raise PastLimit(_TOO_DEEP)
    if _LONG_NUMBER.search(text):
        raise PastLimit(_TOO_LONG)
    if sum(map(text.count, ".[{")) > _MOST_TOML_MARKS:
        raise PastLimit(f"it has more than {_MOST_TOML_MARKS:,} dots and opening brackets")
    return text


def parse_json(data: bytes) -> object:
    if sum(map(data.count, b",:[{")) > _MOST_JSON_MARKS:
        raise PastLimit(f"it has more than {_MOST_JSON_MARKS:,} commas, colons and opening brackets")
    return json.loads(data, parse_int=_short_int)


def validate(document: object, schema: Path) -> None:
    """Raise a `ValueError` that names the first place where the document departs from the schema."""
    _check_depth(document)
    library = needed("fastjsonschema")
    try:
        _validator(schema)(document)
    except library.JsonSchemaValueException as error:
        where, rules = "/".join(error.path[1:]), error.definition
        if error.rule == "required":
            missing = next(key for key in rules["required"] if key not in error.value)
            problem = f"{where}/{missing} is missing".lstrip("/")
        elif error.rule == "additionalProperties":
            key = next(key for key in error.value if key not in rules["properties"])
            problem = f"{where}/{key:.60} is unknown. {suggestion(key, rules['properties'])}".lstrip("/")
        elif "enum" in rules:
            problem = f"{where} is {error.value!r:.60}. {suggestion(str(error.value)[:60], rules['enum'])}"
        else:
            wanted = f"must be {rules['title']}" if "title" in rules else error.message[len(error.name) + 1 :]
            problem = f"{where:.200} is {error.value!r:.60}, but {wanted}"
        raise ValueError(problem) from None


def one_line(error: Exception) -> str:
    """For an error that quotes the file, which may hold anything."""
    return " ".join(str(error)[:500].split())


def _short_int(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise PastLimit(_TOO_LONG)
    return int(digits)


def _check_depth(value: object, level: int = 1) -> None:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        if level > _MOST_LEVELS:
            raise PastLimit(_TOO_DEEP)
        for item in value:
            _check_depth(item, level + 1)


@functools.lru_cache(maxsize=None)
def _validator(schema: Path) -> Callable[[object], object]:
    return needed("fastjsonschema").compile(json.loads(schema.read_bytes()))
