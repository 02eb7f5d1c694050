"""The suite as pytest nodes, wherever it is installed and whatever the project's settings for finding tests are.

Their ids read trainspec/behaviour/test_resume.py::RESUME-001[adam]. A folder's fixtures are in its fixtures.py. They
are not in a conftest.py, which pytest would apply to the user's tests too, as it lies outside their project.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Callable, Iterable, Iterator

import pytest

from trainspec.spec.requirement import SUITE

ROOT_ID = "trainspec"
_PACKAGE = "trainspec.suite"


def import_from_suite(path: Path) -> ModuleType:
    if _PACKAGE not in sys.modules:
        pytest.register_assert_rewrite(_PACKAGE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A project's `filterwarnings = error` is for its own code.
        return importlib.import_module(".".join([_PACKAGE, *path.relative_to(SUITE).with_suffix("").parts]))


class SuiteNode(pytest.Module):
    """A file or a folder of the suite."""

    _source: Path
    _files: Callable[[], Iterable[Path]]

    @classmethod
    def of(cls, parent: pytest.Collector, source: Path, files: Callable[[], Iterable[Path]]) -> SuiteNode:
        """`files` gives the files to collect. It is called when the node's turn comes."""
        # A path inside the project, where no file need be: pytest makes a node's id from it.
        node = cls.from_parent(parent, path=parent.config.rootpath / ROOT_ID / source.relative_to(SUITE))
        node._source, node._files = source, files
        return node

    def _getobj(self) -> ModuleType:
        path = self._source / "fixtures.py" if self._source.is_dir() else self._source
        module = import_from_suite(path) if path.exists() else ModuleType(self.name)
        by_id = ModuleType(module.__name__)
        for name, value in vars(module).items():
            setattr(by_id, value.requirement_id if name.startswith("test_") else name, value)
        return by_id

    def funcnamefilter(self, name: str) -> bool:
        return "-" in name  # Only an id has one.

    def classnamefilter(self, name: str) -> bool:
        return False

    def collect(self) -> Iterator[pytest.Item | pytest.Collector]:
        files = list(self._files())
        if not files:
            return
        yield from super().collect()
        below = [file.relative_to(self._source).parts for file in files if file != self._source]
        for child in sorted({self._source / parts[0] for parts in below}):
            own = [file for file in files if child in (file, *file.parents)]
            yield SuiteNode.of(self, child, own.copy)


def is_in_the_suites_own_nodes(node: pytest.Item) -> bool:
    return node.getparent(SuiteNode) is not None
