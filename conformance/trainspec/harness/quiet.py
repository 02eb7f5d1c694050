"""Keeps TensorFlow's start-up lines out of a command's output."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Sequence


class _QuietImport:
    """Some lines are written while its libraries load, whatever the log level, so a post-import hook is too late."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "tensorflow" else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _LoaderWithoutStderr(name, spec.loader.path)
        return spec


class _LoaderWithoutStderr(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        kept = os.dup(2)
        try:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            super().exec_module(module)
        finally:
            os.dup2(kept, 2)
            os.close(kept)


def quieten_tensorflow() -> None:
    """For this process, unless the user has asked for its log by TF_CPP_MIN_LOG_LEVEL."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3" and _QuietImport not in sys.meta_path:
        sys.meta_path.insert(0, _QuietImport)
