"""Which copy of a package is checked: the order of the import path, and the path and version of what it finds."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import site
import sys
import sysconfig
import urllib.parse
import urllib.request
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Iterable, Iterator, Sequence
from unittest import mock

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata

_NEVER_THE_SUBJECT = {"trainspec", "trainspec_fixtures", "numpy", "pytest", "_pytest", "packaging"}


def _installed_folders() -> list[str]:
    return [*getattr(site, "getsitepackages", list)(), site.USER_SITE or "", sysconfig.get_path("purelib")]


def _is_installed(path: str) -> bool:
    return path in _installed_folders() or os.path.basename(path) in ("site-packages", "dist-packages")


def search_before_installed(folder: Path) -> None:
    """Let a working tree win over its installed release, though not over PYTHONPATH or the standard library."""
    entry = str(folder)
    installed = list(filter(_is_installed, sys.path))
    at = sys.path.index(installed[0]) if installed else len(sys.path)

    def hides_a_package(names: Iterable[str]) -> bool:
        specs = (importlib.machinery.PathFinder.find_spec(name, installed) for name in names)
        return any(spec and spec.origin and spec.submodule_search_locations for spec in specs)

    # An adapter called "torch.py" must not hide PyTorch. But nothing puts a working tree behind its release.
    is_working_tree = hides_a_package(file.parent.name for file in folder.glob("*/__init__.py"))
    if not is_working_tree and hides_a_package(file.stem for file in folder.glob("*.py")):
        at = len(sys.path)
    if entry not in sys.path[:at]:
        sys.path.insert(at, entry)


def search_current_folder() -> None:
    """As `python -m trainspec` does, and with the same way out."""
    if not os.environ.get("PYTHONSAFEPATH"):
        search_before_installed(Path.cwd())


@contextlib.contextmanager
def importable(module: ModuleType | None) -> Iterator[None]:
    """Let a new process import a module by its name, though it was loaded from its file, as pytest may load a test."""
    path = list(sys.path)
    if module and getattr(module, "__file__", None):
        path.append(
            os.path.normpath(os.path.join(str(module.__file__), *[os.pardir] * len(module.__name__.split("."))))
        )
    with mock.patch.object(sys, "path", path):
        yield


def path_of(name: str) -> str | None:
    """The folder or file of a top-level module, whether or not it has been imported."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if name not in sys.modules and name.isidentifier():
        spec = importlib.util.find_spec(name)
    found = spec and next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return os.path.abspath(found) if found else None


def version_of(name: str) -> str | None:
    """Of the copy that is imported. A working tree does not get the version of a release that is installed too."""
    # The last word, because NiftyNet gives a whole sentence.
    own = str(getattr(sys.modules.get(name), "__version__", "")).rpartition(" ")[2]
    if own:
        return own
    path = path_of(name)
    if path:
        return _distributed_version(Path(path))
    with contextlib.suppress(metadata.PackageNotFoundError):  # It may be the name of a distribution.
        return str(metadata.version(name))
    return None


@functools.lru_cache(maxsize=None)
def _distributed_version(path: Path) -> str | None:
    for found in metadata.distributions():
        source = json.loads(found.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable"):
            tree = Path(urllib.request.url2pathname(urllib.parse.urlparse(source["url"]).path))
            # Not every file in that tree: its tests and examples are no part of it.
            holds = path.is_dir() and tree in path.parents and not _is_installed(str(path.parent))
        elif Path(str(found.locate_file(""))).absolute() == path.parent:
            lines = (found.read_text("RECORD") or found.read_text("top_level.txt") or "").splitlines()
            holds = any(line.partition(",")[0].partition("/")[0] in (path.name, path.stem) for line in lines)
        else:
            holds = False
        if holds:
            return str(found.version)
    return None


def packages_behind(values: Iterable[object]) -> list[str]:
    """The top-level packages that these modules, classes and functions come from, but for Python's and our own."""
    # Asking anything else for an attribute could run its code.
    code = [value for value in values if issubclass(type(value), (ModuleType, type, FunctionType))]
    homes = (value.__name__ if isinstance(value, ModuleType) else value.__module__ for value in code)
    names = dict.fromkeys(home.partition(".")[0] for home in homes if isinstance(home, str))
    library = Path(os.__file__).parent
    found = []
    for name in names:
        path = None if name in _NEVER_THE_SUBJECT or name.startswith("_") else path_of(name)
        if path and (library not in Path(path).parents or _is_installed(os.path.dirname(path))):
            found.append(name)
    return found


def imported_paths(names: Sequence[str]) -> dict[str, str]:
    paths = {name: path_of(name) for name in names if name in sys.modules}
    return {name: path for name, path in paths.items() if path}
