"""Finds the cases that pass each optional argument, so that its mutant runs only those.

This module is a pytest plugin, which notes the current case, and `:watched` is the target that goes with it. They
meet in files, because a case may call the target in another process.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any, Mapping

from trainspec.harness.cases import name_of

FOLDER_VARIABLE = "TRAINSPEC_SPY_FOLDER"


def _current_case_file() -> Path:
    return Path(os.environ[FOLDER_VARIABLE], f"current.{os.environ.get('PYTEST_XDIST_WORKER', '')}")


def pytest_runtest_setup(item: Any) -> None:
    _current_case_file().write_text(name_of(item))


def note(names: list[str], values: Mapping[str, Any]) -> None:
    from mutants.arguments import optional_arguments

    given = [name for name in names if optional_arguments()[name].is_given(values)]
    with Path(os.environ[FOLDER_VARIABLE], "calls").open("a") as calls:
        calls.write(json.dumps([_current_case_file().read_text(), given]) + "\n")


def cases_by_arguments(folder: Path) -> dict[frozenset[str], list[str]]:
    """For each argument and each two, by their mutants' names: the cases in which one call gives them."""
    cases = collections.defaultdict(set)
    for case, given in map(json.loads, set((folder / "calls").read_text().splitlines())):
        for together in itertools.combinations_with_replacement(given, 2):
            cases[frozenset(together)].add(case)
    # Those of PAIR observe every option that they give, so they come first.
    return {key: sorted(found, key=lambda case: (not case.startswith("PAIR-"), case)) for key, found in cases.items()}


@functools.lru_cache(maxsize=None)
def __getattr__(name: str) -> ModuleType:
    if name != "watched":
        raise AttributeError(name)
    from mutants.arguments import graph_and_eager_api, optional_arguments, prepend

    for function in {argument.function for argument in optional_arguments().values()}:
        names = [name for name, argument in optional_arguments().items() if argument.function is function]
        prepend(function, f"from {__name__} import note as _note; _note({names!r}, locals())")
    return graph_and_eager_api()
