"""Finds the targets that have a name, and the versions that matter to them, without importing any."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import platform
import sys
from pathlib import Path
from typing import Iterable, TypeVar

from trainspec.harness import frameworks, origins
from trainspec.harness.origins import metadata

ENTRY_POINTS = "trainspec.targets"
_BUILT_IN = sorted(Path(__file__).parents[1].glob("targets/[!_]*.py"))
_Value = TypeVar("_Value")


def _entry_points(group: str) -> dict[str, str]:
    points = (point for found in metadata.distributions() for point in found.entry_points)
    return {point.name: point.value for point in points if point.group == group}


def _file_of(entry_point: str) -> Path | None:
    with contextlib.suppress(Exception):
        spec = importlib.util.find_spec(entry_point.partition(":")[0].strip())
        if spec and spec.origin:
            return Path(spec.origin)
    return None


def absent_plugins() -> list[str]:
    """pytest plugins whose module is not there, as when PYTHONPATH puts an older release over an installed one."""
    return [name for name, value in _entry_points("pytest11").items() if _file_of(value) is None]


@functools.lru_cache(maxsize=None)
def named_targets() -> dict[str, str]:
    """The "module" or "module:attribute" of each built-in target, and of each that a package has registered."""
    registered = _entry_points(ENTRY_POINTS)
    return {**registered, **{path.stem: f"trainspec.targets.{path.stem}" for path in _BUILT_IN}}


def source_of(name: str) -> Path | None:
    """The file of a named target, if it can be found. If not, loading the target says why."""
    return _file_of(named_targets()[name]) if name in named_targets() else None


def declared_in(path: Path, name: str, default: _Value) -> _Value:
    """The literal that a module assigns to a name."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == name:
                return ast.literal_eval(node.value)
    return default


@functools.lru_cache(maxsize=None)
def known_packages() -> list[str]:
    declared: list[str] = []
    for path in _BUILT_IN:
        declared += declared_in(path, "packages", [])
    return list(dict.fromkeys(["numpy", *frameworks.known(), *declared]))


def versions(declared: Iterable[str], asked_for: Iterable[str]) -> dict[str, str]:
    """Of Python, of the packages that a target declares, and of those known or asked for that it has imported."""
    imported = [name for name in [*known_packages(), *asked_for] if sys.modules.get(name)]
    found = {name.replace("-", "_"): origins.version_of(name) for name in [*imported, *declared]}
    return {"python": platform.python_version(), **{name: version for name, version in found.items() if version}}


def own_version() -> str:
    """Either distribution may have brought this package."""
    for distribution in ("trainspec", "trainlib-conformance"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return str(metadata.version(distribution))
    return "(not installed)"
