"""Runs chosen cases on many targets, each in a process of its own."""

from __future__ import annotations

import json
import multiprocessing.connection
import os
import resource
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence

import pytest

from trainspec.commands.run import pytest_arguments
from trainspec.harness.cases import name_of
from trainspec.harness.options import long_form
from trainspec.harness.processes import Child
from trainspec.spec.errors import CRASH, UsageError
from trainspec.spec.outcomes import ERRORED, FAILED

# Begins a finding's error if the trial ended before its first case.
NO_CASE_RAN = "no case ran"
# A mutant's endless loop may fill the machine's memory before its time is up.
_MOST_BYTES = 6 << 30


class Trial(NamedTuple):
    """`cases` are patterns for --case. Those that name a single case run in the order given.

    `path` goes first on the import path. The first failure ends the trial.
    """

    name: str
    target: str
    cases: Sequence[str]
    path: str = ""
    time_limit: float | None = None
    quick: bool = False


class Finding(NamedTuple):
    """The requirement whose own check failed or ran out of time, or else the first error, if there was either."""

    caught_by: str = ""
    error: str = ""


class _StopWhenCaught:
    """Notes the case that is running, for when a time limit ends the process."""

    def __init__(self, cases: Sequence[str], folder: Path, stop_on_error: bool) -> None:
        self._positions = {case: position for position, case in enumerate(cases)}
        self._folder = folder
        self._stop_on_error = stop_on_error

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items.sort(key=lambda item: self._positions.get(name_of(item), 0))

    def pytest_runtest_setup(self, item: pytest.Function) -> None:
        self._session = item.session
        (self._folder / "running").write_text(getattr(item.function, "requirement_id", ""))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and (self._stop_on_error or getattr(report, "trainspec_failure", {}).get("kind") == FAILED):
            self._session.shouldfail = "caught"


def _run(trial: Trial, folder: Path, stop_on_error: bool) -> None:
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    if trial.path:
        sys.path.insert(0, trial.path)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [trial.path, os.environ.get("PYTHONPATH")]))
    options = [f"--target={trial.target}", f"--json={folder / 'results.json'}"]
    options += [f"--case={case}" for case in trial.cases]
    if trial.time_limit:
        options.append(f"--time-limit={trial.time_limit}")
    if trial.quick:
        options.append("--quick")
    arguments = [*pytest_arguments(), *map(long_form, options), "-q", "--tb=no"]
    try:
        crashed = pytest.main(arguments, plugins=[_StopWhenCaught(trial.cases, folder, stop_on_error)]) == CRASH
    except Exception:
        traceback.print_exc()
        crashed = True
    if crashed:
        (folder / "crashed").touch()


def _finding(folder: Path) -> Finding:
    log = (folder / "log").read_text(errors="replace")
    if (folder / "crashed").exists():
        raise RuntimeError(f"A trial crashed, which says nothing about its mutant:\n{log}")
    if not (folder / "results.json").exists():
        if "Timeout (" in log and (folder / "running").exists():
            return Finding(caught_by=(folder / "running").read_text())
        if "Exit: trainspec: " in log:  # Bad options say nothing about the target.
            raise UsageError(log.partition("Exit: trainspec: ")[2].strip())
        error = " ".join(log.strip().splitlines()[-1:]) or "the process crashed"
        return Finding(error=error if (folder / "running").exists() else f"{NO_CASE_RAN}: {error}")
    cases = json.loads((folder / "results.json").read_text(encoding="utf-8"))["cases"]
    failed = [case["requirement"] for case in cases if case["outcome"] == FAILED]
    errors = [f"{case['requirement']}: {case['message'][:200]}" for case in cases if case["outcome"] == ERRORED]
    return Finding(caught_by=failed[0]) if failed else Finding(error=errors[0] if errors else "")


def run_trials(trials: Iterable[Trial], stop_on_error: bool = False) -> Iterator[tuple[Trial, Finding]]:
    """Yield each finding as it comes. Forking saves the imports, so the caller must not have run a session."""
    waiting = list(trials)[::-1]
    running: dict[Child, tuple[Trial, Path]] = {}
    with tempfile.TemporaryDirectory(prefix="trainspec-") as root:
        try:
            while waiting or running:
                while waiting and len(running) < (os.cpu_count() or 1):
                    trial, folder = waiting.pop(), Path(tempfile.mkdtemp(dir=root))
                    sys.stdout.flush()
                    running[Child(_run, trial, folder, stop_on_error, fork=True)] = trial, folder
                # Not by the sentinel alone: a child's own children hold that open.
                multiprocessing.connection.wait([child.process.sentinel for child in running], timeout=0.2)
                for child in [child for child in running if not child.process.is_alive()]:
                    child.end()
                    trial, folder = running.pop(child)
                    yield trial, _finding(folder)
        finally:
            for child in running:
                child.end()
