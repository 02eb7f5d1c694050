"""The pytest plugin. `trainspec run` and this project's pytest settings load it; installing the package does not."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Generator, Iterator

import pytest

from trainspec.harness import devices, supervisor
from trainspec.harness.controller import Controller
from trainspec.harness.options import (
    DEFAULT_TIME_LIMIT,
    add_run_options,
    add_selection_options,
    check_options,
    check_selection,
    device_of,
    long_form,
)
from trainspec.harness.outputs import JUNIT, check_writable
from trainspec.harness.quiet import quieten_tensorflow
from trainspec.harness.worker import Worker
from trainspec.report.matrix import write_report
from trainspec.spec.errors import BAD_INPUT, UsageError
from trainspec.spec.requirement import SUITE


def pytest_addoption(parser: Any, pluginmanager: Any) -> None:
    _add_options(parser, long_form)
    # A conftest.py that names this plugin loads it too late for the hook below.
    if any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin()):
        _add_short_options(parser)


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(parser: Any) -> Iterator[None]:
    yield
    _add_short_options(parser)


def _add_short_options(parser: Any) -> None:
    """Once the other plugins have had their pick: pytest does not start if two define one option."""
    _add_options(parser, lambda option: option)


def _add_options(parser: Any, spelling: Callable[[str], str]) -> None:
    # pytest has no public list of its options.
    taken = {name for group in [parser._anonymous, *parser._groups] for old in group.options for name in old.names()}

    def add(option: str, **settings: Any) -> None:
        if spelling(option) not in taken:
            parser.getgroup("trainspec").addoption(spelling(option), **settings)

    add_run_options(add)
    add_selection_options(add)


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: Any) -> Generator[None, Any, None]:
    """Supervise `pytest` as `trainspec run` is, unless another program has called it."""
    is_the_program = list(config.invocation_params.args) == sys.argv[1:] and not hasattr(config, "workerinput")
    if is_the_program and _includes_the_suite(config):
        supervisor.supervise(end_strays=True)
    outcome = yield
    if is_the_program and not outcome.excinfo:
        supervisor.conclude(int(outcome.get_result()))
    elif is_the_program and issubclass(outcome.excinfo[0], pytest.UsageError):
        supervisor.conclude(pytest.ExitCode.USAGE_ERROR)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    is_xdist_worker = hasattr(config, "workerinput")
    if is_xdist_worker:
        exchange = Path(config.workerinput["trainspec_exchange"])
        config.option.maxfail = 0  # Only the controller can tell a failure from a known deviation.
    else:
        try:
            check_options(config.option)
            check_selection(config.option)
            if getattr(config.option, "xmlpath", None):
                check_writable(Path(config.option.xmlpath).expanduser(), JUNIT)
        except UsageError as error:
            pytest.exit(f"trainspec: {error}", returncode=BAD_INPUT)
        exchange = Path(tempfile.mkdtemp(prefix="trainspec-"))
        config.add_cleanup(lambda: shutil.rmtree(exchange, ignore_errors=True))
        config.pluginmanager.register(Controller(config, exchange, write_report), "trainspec-controller")
        # A crash costs one case, however many there are.
        if getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = 100_000
    # The models are tiny, and each worker has a core: large thread pools only get in each other's way.
    # Ops still run two at a time, so that races can happen.
    settings = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2", "OMP_NUM_THREADS": "1"}
    settings.update(HYPOTHESIS_STORAGE_DIRECTORY=str(exchange / "hypothesis"))
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    quieten_tensorflow()
    os.environ.update(devices.environment(device_of(config.option)))
    runs_cases = is_xdist_worker or getattr(config.option, "dist", "no") == "no" or config.option.collectonly
    if runs_cases and _includes_the_suite(config):
        config.pluginmanager.register(Worker(config, exchange, DEFAULT_TIME_LIMIT), "trainspec-worker")


def _includes_the_suite(config: Any) -> bool:
    """Whether a target is needed. Other tests should not wait for its framework, nor fail for the lack of it."""
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    named_by_module = config.option.pyargs and any(argument.startswith("trainspec") for argument in config.args)
    return named_by_module or any(path in (SUITE, *SUITE.parents) or SUITE in path.parents for path in paths)
