"""Run the suite on an implementation.

Arguments after -- go to pytest, such as `-- -n 4` or `-- --case 'RESUME-*'`.
"""

from __future__ import annotations

import argparse
import importlib.util

import pytest

from trainspec.harness.devices import GPU
from trainspec.harness.options import (
    add_run_options,
    as_pytest_options,
    check_options,
    device_of,
    is_selection_option,
    long_form,
    pytest_arguments,
)
from trainspec.harness.origins import search_current_folder
from trainspec.spec.errors import BAD_INPUT, CRASH

# Each worker holds a CUDA context of several hundred megabytes on the one card.
_MOST_WORKERS_ON_A_GPU = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    search_current_folder()
    check_options(arguments)
    defaults = ["-q", "--tb=short"]
    if importlib.util.find_spec("xdist"):
        # One case at a time, or a single worker would get all the slow ones, which stand side by side.
        defaults += ["-n", "auto", "--maxschedchunk=1"]
        if device_of(arguments) == GPU:
            defaults.append(f"--maxprocesses={_MOST_WORKERS_ON_A_GPU}")
    passed_on = [long_form(word) if is_selection_option(word) else word for word in arguments.passed_on]
    status = pytest.main([*pytest_arguments(), *defaults, *map(long_form, as_pytest_options(arguments)), *passed_on])
    codes = pytest.ExitCode
    statuses: dict[int, int] = {codes.OK: 0, codes.TESTS_FAILED: 1, codes.NO_TESTS_COLLECTED: 1}
    return BAD_INPUT if status in (codes.INTERRUPTED, codes.USAGE_ERROR) else statuses.get(status, CRASH)
