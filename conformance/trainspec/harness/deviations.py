"""Known deviations: the cases that a target is expected to fail, and why."""

from __future__ import annotations

import difflib
import fnmatch
import importlib.util
import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from trainspec.harness.discovery import known_packages
from trainspec.harness.inputs import PastLimit, one_line, reading, toml_text, validate
from trainspec.harness.regex_limit import regex_limit
from trainspec.spec.errors import UsageError
from trainspec.spec.requirement import SUITE, catalogue

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
_MOST_MEGABYTES, _MOST_DEVIATIONS = 1, 20_000
_SCHEMA = Path(__file__).with_suffix(".schema.json")


class Deviation(NamedTuple):
    """One expectation: a file's entry gives one for each of its requirements and case patterns.

    With `features`, it is of no fixed case, and excuses any run that has them all from that invariant.
    """

    requirement: str
    cases: str
    versions: Mapping[str, str]
    kind: str
    match: str
    reason: str
    device: str | None = None
    models: Collection[str] = ()
    features: Collection[str] = ()

    def __str__(self) -> str:
        return self.requirement if self.cases == "*" else f"{self.requirement}[{self.cases}]"

    def holds_for(self, versions: Mapping[str, str], device: str = "cpu", model_type: str = "") -> bool:
        if self.models and model_type not in self.models:
            return False
        try:
            return self.device in (None, device) and all(
                name in versions and SpecifierSet(wanted).contains(versions[name], prereleases=True)
                for name, wanted in self.versions.items()
            )
        except InvalidVersion:
            return False

    def covers(self, requirement: str, case: str) -> bool:
        return requirement == self.requirement and (case == self.cases or fnmatch.fnmatchcase(case, self.cases))

    def expects(self, kind: str, message: str) -> bool:
        return kind == self.kind and re.search(self.match, message) is not None


def is_built_in(path: Path) -> bool:
    return path.resolve().parent == SUITE.parent / "targets"


def holds_deviations(path: Path) -> bool:
    """A file beside a module may as well be that module's settings. A misspelt table still counts."""
    if not path.is_file():
        return False
    with reading(path, "deviations file", _MOST_MEGABYTES) as raw:
        return bool(re.search(rb"(?im)(^|\[)[ \t]*deviations?\s*[]=]", raw.replace(b"\0", b"")))


def load_deviations(path: Path) -> list[Deviation]:
    # Not a pipe, as a run reads it more than once.
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"Cannot read the deviations file {path}: it is not a plain file.")
    with reading(path, "deviations file", _MOST_MEGABYTES) as raw:
        try:
            document = tomllib.loads(toml_text(raw))
            with regex_limit("checking its patterns"):
                return _parse(document, trusted=is_built_in(path))
        except UnicodeDecodeError as error:
            raise UsageError(f"The deviations file {path} is not UTF-8 text: {error}.") from error
        except ValueError as error:
            raise UsageError(f"The deviations file {path} is malformed: {one_line(error)}") from error


def _parse(document: dict[str, Any], trusted: bool) -> list[Deviation]:
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"its version is {version}, and this trainspec reads up to {FORMAT_VERSION}. Upgrade trainspec."
        )
    if version != FORMAT_VERSION:
        raise ValueError(f"it must begin with `version = {FORMAT_VERSION}`.")
    # Our own files are known to be well formed, so a GPU image need not have the library that checks them.
    if not trusted:
        validate(document, _SCHEMA)
    deviations: list[Deviation] = []
    for number, entry in enumerate(document.get("deviation", []), 1):
        try:
            deviations += itertools.islice(_expand(entry), _MOST_DEVIATIONS + 1)
        except ValueError as error:
            raise ValueError(f"in entry {number}, {error}") from error
        if len(deviations) > _MOST_DEVIATIONS:
            raise PastLimit(f"its entries give more than {_MOST_DEVIATIONS:,} pairs of a requirement and a case")
    return deviations


def _expand(entry: dict[str, Any]) -> Iterator[Deviation]:
    match, versions = entry.get("match", ""), {k.replace("-", "_"): v for k, v in entry.get("versions", {}).items()}
    try:
        re.compile(match)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"`match` is no regular expression: {error}.") from error
    for name, wanted in versions.items():
        try:
            SpecifierSet(wanted)
        except InvalidSpecifier as error:
            raise ValueError(f'`versions` must look like {{ tensorflow = ">=2.16" }}, not {versions!r}.') from error
        # Any package can be named, installed or not, so only a near miss shows a slip.
        near = difflib.get_close_matches(name, ["python", *known_packages()], n=1, cutoff=0.8)
        if near and near != [name] and not (name.isidentifier() and importlib.util.find_spec(name)):
            raise ValueError(f"there is no package {name!r}. Did you mean {near[0]!r}?")
    listed = entry["requirement"], entry.get("cases", "*"), entry.get("models", ()), entry.get("features", ())
    ids, patterns, models, features = ([each] if isinstance(each, str) else each for each in listed)
    for requirement in ids:
        if requirement not in catalogue():
            raise ValueError(f"there is no requirement {requirement!r}. `trainspec list` shows them all.")
    kind, reason = entry["kind"], entry["reason"].strip()
    return (
        Deviation(id, cases, versions, kind, match, reason, entry.get("device"), models, features)
        for id in ids
        for cases in patterns
    )
