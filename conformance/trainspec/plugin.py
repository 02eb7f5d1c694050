"""The pytest plugin. `trainspec run` and this project's pytest settings load it; installing the package does not."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pytest

from trainspec import devices
from trainspec.catalogue import SUITE
from trainspec.controller import Controller
from trainspec.errors import UsageError
from trainspec.options import add_run_options, check_options, check_selection, device_of
from trainspec.worker import Worker

DEFAULT_TIME_LIMIT = 120.0


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("trainspec")
    add_run_options(group.addoption)
    group.addoption(
        "--case",
        dest="trainspec_cases",
        action="append",
        default=[],
        metavar="ID[CASE]",
        help="run only this requirement, or one of its cases; * matches anything; may be repeated",
    )
    group.addoption(
        "--time-limit",
        dest="trainspec_time_limit",
        type=float,
        metavar="SECONDS",
        help=f"for each case (default {DEFAULT_TIME_LIMIT:g}, unless the requirement sets its own)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    is_xdist_worker = hasattr(config, "workerinput")
    if is_xdist_worker:
        exchange = Path(config.workerinput["trainspec_exchange"])
    else:
        try:
            check_options(config.option)
            check_selection(config.option)
        except UsageError as error:
            pytest.exit(f"trainspec: {error}", returncode=2)
        exchange = Path(tempfile.mkdtemp(prefix="trainspec-"))
        config.add_cleanup(lambda: shutil.rmtree(exchange, ignore_errors=True))
        config.pluginmanager.register(Controller(config, exchange), "trainspec-controller")
        # A crash costs one case, however many there are.
        if getattr(config.option, "maxworkerrestart", "") is None:
            config.option.maxworkerrestart = 100_000
    # The models are tiny, and each worker has a core: large thread pools only get in each other's way.
    # Ops still run two at a time, so that races can happen.
    settings = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "2", "OMP_NUM_THREADS": "1"}
    settings.update(TF_CPP_MIN_LOG_LEVEL="2", HYPOTHESIS_STORAGE_DIRECTORY=str(exchange / "hypothesis"))
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    os.environ.update(devices.ENVIRONMENT[device_of(config.option)])
    runs_cases = is_xdist_worker or getattr(config.option, "dist", "no") == "no" or config.option.collectonly
    if runs_cases and _includes_the_suite(config):
        config.pluginmanager.register(Worker(config, exchange, DEFAULT_TIME_LIMIT), "trainspec-worker")


def _includes_the_suite(config: Any) -> bool:
    """Whether a target is needed. Other tests should not wait for its framework, nor fail for the lack of it."""
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    named_by_module = config.option.pyargs and any(argument.startswith("trainspec") for argument in config.args)
    return named_by_module or any(path in (SUITE, *SUITE.parents) or SUITE in path.parents for path in paths)
