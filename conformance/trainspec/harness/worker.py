"""The plugin's half in a process that runs cases: it loads the target, selects cases and limits their time."""

from __future__ import annotations

import contextlib
import faulthandler
import fnmatch
import functools
import gc
import os
import re
import sys
from pathlib import Path
from typing import Any, Callable, Collection, Generator, Iterator

import pytest

from trainspec.harness import devices, exchange
from trainspec.harness.discovery import versions
from trainspec.harness.loading import load_target
from trainspec.harness.options import deviations_of, device_of, target_of
from trainspec.harness.orphans import adopt_orphans
from trainspec.harness.supervisor import Ending, if_the_process_ends
from trainspec.harness.without_hypothesis import stand_in_if_missing
from trainspec.spec.dialects import complete
from trainspec.spec.errors import BAD_INPUT, UsageError, suggestion
from trainspec.spec.outcomes import ERRORED, FAILED
from trainspec.spec.requirement import CORE, SUITE, Requirement, case_name, catalogue


def case_of(item: Any) -> tuple[str, str] | None:
    """The requirement's id and the case's name, for a test that checks a requirement."""
    requirement = getattr(getattr(item, "function", None), "requirement_id", None)
    case = item.callspec.id if hasattr(item, "callspec") else ""
    # A variant comes last, as in "adam-mlp@fused", and the adapter's own way has no mark.
    return (requirement, re.sub("-?@$", "", case).replace("-@", "@")) if requirement else None


def _matches(pattern: str, id: str, case: str | None = None) -> bool:
    """Whether a --case selects the case or, without one, any of the requirement's."""
    id_pattern, bracket, rest = pattern.partition("[")
    return fnmatch.fnmatchcase(id, id_pattern) and (
        case is None or not bracket or case == rest[:-1] or fnmatch.fnmatchcase(case, rest[:-1])
    )


def _quick_nodes(items: list[Any], with_slow: bool) -> set[str]:
    first: dict[tuple[str, str], str] = {}
    for item, (id, case) in ((item, case) for item, case in zip(items, map(case_of, items)) if case):
        for pattern in (item.function.quick or ("*" if with_slow else "")).split():
            if "@" not in case and fnmatch.fnmatchcase(case, pattern):
                first.setdefault((id, pattern), item.nodeid)
    return set(first.values())


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_encodable, value))
    return value.encode("utf-8", "backslashreplace").decode("utf-8") if isinstance(value, str) else value


def _without_exit(run_case: Callable[[], None]) -> None:
    __tracebackhide__ = True
    try:
        run_case()
    except pytest.exit.Exception as error:
        raise RuntimeError(f"The target called pytest.exit: {error}") from error


def _undo_prepending() -> None:
    """To import the suite, pytest puts the folder that holds trainspec first. From a wheel that is site-packages."""
    holder = SUITE.parents[1]
    if Path(sys.path[0]).resolve() == holder and any(Path(entry).resolve() == holder for entry in sys.path[1:]):
        del sys.path[0]


class Worker:
    def __init__(self, config: Any, folder: Path, default_time_limit: float) -> None:
        self._options = config.option
        self._folder = folder
        self._name = getattr(config, "workerinput", {}).get("workerid", "")
        self._default_time_limit = default_time_limit
        # Without xdist nobody is left to report a time limit, so the stacks go to the terminal.
        self._stacks = exchange.stack_dump(folder, self._name).open("w") if self._name else open(os.dup(2), "w")  # noqa: SIM115
        config.add_cleanup(self._stacks.close)
        self._target: Any = None
        self._wanted_paths: set[Path] = set()
        # What the target starts stays below this process while it lives, and then falls to the supervisor, to be ended.
        adopt_orphans()

    @contextlib.contextmanager
    def _time_limit(self, seconds: float, ending: Ending) -> Iterator[None]:
        # This ends the process even if the target holds the interpreter's lock. xdist then starts another.
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._stacks)
        try:
            with if_the_process_ends(ending):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        _undo_prepending()
        stand_in_if_missing()
        marker = exchange.loading_marker(self._folder, self._name)
        marker.touch()
        ending = Ending(BAD_INPUT, f"The target {target_of(self._options)} hangs or crashes its process on import")
        try:
            # Importing a framework takes its time, however short the cases' limit is.
            with self._time_limit(max(self._options.trainspec_time_limit or self._default_time_limit, 30), ending):
                target = load_target(target_of(self._options))
                target.check_variants([id for id, entry in catalogue().items() if entry.tier == "behaviour"])
                if device_of(self._options) == devices.GPU:
                    devices.require_framework_gpu()
            self._target = target
            files = {entry.path for entry in catalogue().values() if self._selected(entry) and self._supported(entry)}
            self._wanted_paths = files.union(*(file.parents for file in files))
        except UsageError as error:
            exchange.post(self._folder, exchange.LOAD_ERROR, str(error))
        marker.unlink()
        gc.freeze()  # Or each full collection would walk all that the framework has imported.

    @contextlib.contextmanager
    def _keeping_the_import_order(self, path: Path) -> Iterator[None]:
        """Importing the suite must not change which copy of a package is found. Other tests keep pytest's way."""
        mode = self._options.importmode
        if mode == "prepend" and SUITE in (path, *path.parents):
            self._options.importmode = "append"
        yield
        self._options.importmode = mode
        _undo_prepending()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        with self._keeping_the_import_order(collector.path.resolve()):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Iterator[None]:
        with self._keeping_the_import_order(item.path.resolve()):  # It imports the packages' __init__.py.
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: Any) -> None:
        requirement = getattr(metafunc.function, "requirement_id", None)
        names = self._target.variants_for(requirement) if requirement and "variant" in metafunc.fixturenames else []
        if names:
            metafunc.parametrize("variant", ["", *names], ids=[f"@{name}" for name in ["", *names]])

    def _selected(self, entry: Requirement, case: str | None = None) -> bool:
        if self._options.trainspec_level == CORE and entry.level != CORE:
            return False
        if device_of(self._options) == devices.GPU and entry.tier != "behaviour":
            return False
        return any(_matches(pattern, entry.id, case) for pattern in self._options.trainspec_cases or ["*"])

    def _misspelt_cases(self, cases: Collection[tuple[str, str]]) -> Iterator[str]:
        for pattern in self._options.trainspec_cases:
            candidates = [(id, case) for id, case in cases if _matches(pattern, id)]
            if candidates and not any(_matches(pattern, *candidate) for candidate in candidates):
                yield f"--case {pattern} matches no case. {suggestion(pattern, [case_name(*c) for c in candidates])}"

    def _supported(self, entry: Requirement) -> bool:
        return entry.tier != "api" or self._target.is_api

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if self._target is None:
            return True
        path = collection_path.resolve()
        if path.is_dir() and SUITE not in path.parents:
            return None
        if SUITE not in path.parents:
            # A run that names a target or a case is about the suite alone, not about the tests of the harness.
            return True if self._options.trainspec_target or self._options.trainspec_cases else None
        return None if path in self._wanted_paths else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config: Any, items: list[Any]) -> None:
        if self._target is None:
            items.clear()
            return
        cases = {item.nodeid: case for item, case in zip(items, map(case_of, items)) if case}
        selected = {node for node, (id, case) in cases.items() if self._selected(catalogue()[id], case)}
        kept = selected
        if self._options.trainspec_quick:
            kept = selected & _quick_nodes(items, self._options.trainspec_with_slow)
        asked_for = sorted({name for deviation in deviations_of(self._options) for name in deviation.versions})
        dialect = complete(self._target.dialect)
        paths = self._target.paths()
        collection = {
            "cases": cases,
            "versions": {**versions([*self._target.packages, *paths], asked_for), **self._target.versions},
            "paths": paths,
            "declared": [name for name, default in complete({}).items() if dialect[name] != default],
            "misspelt": list(self._misspelt_cases(cases.values())),
            "unsupported": [e.id for e in catalogue().values() if self._selected(e) and not self._supported(e)],
            "slow": sorted({cases[node][0] for node in selected} - {cases[node][0] for node in kept}),
        }
        exchange.post(self._folder, exchange.COLLECTION, collection)
        dropped = cases.keys() - kept
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in dropped])
        items[:] = [item for item in items if item.nodeid not in dropped]
        gc.freeze()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        case = case_of(item)
        if case is None:
            yield
            return
        item.runtest = functools.partial(_without_exit, item.runtest)
        seconds = self._options.trainspec_time_limit or item.function.time_limit or self._default_time_limit
        reason = f"In {case_name(*case)}, the time limit ran out or the target ended the process"
        with self._time_limit(seconds, Ending(1, reason, f"\nFAIL {target_of(self._options)} | cut short")):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_report_to_serializable(self) -> Generator[None, Any, None]:
        # xdist loses the whole worker over a message that is not valid Unicode, as a file's name can be.
        outcome = yield
        outcome.force_result(_encodable(outcome.get_result()))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        outcome = yield
        report = outcome.get_result()
        if report.failed and call.excinfo:
            error = call.excinfo.value
            divergence = getattr(error, "divergence", None)
            checked = isinstance(error, (AssertionError, pytest.fail.Exception))
            notes = getattr(error, "__notes__", [])
            # An attribute of the report, which xdist carries to the controller.
            report.trainspec_failure = {
                "kind": FAILED if checked else ERRORED,
                "message": "\n".join([str(error) if checked else f"{type(error).__name__}: {error}", *notes])[:4000],
                "divergence": divergence and dict(divergence._asdict()),
            }
