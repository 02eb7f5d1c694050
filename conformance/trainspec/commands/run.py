"""Run the suite on an implementation.

Arguments after -- go to pytest, such as `-- -n 4` or `-- --case 'RESUME-*'`.
"""

from __future__ import annotations

import argparse
import importlib.util

from trainspec.catalogue import SUITE
from trainspec.devices import GPU
from trainspec.options import add_run_options, as_pytest_options, check_options, device_of

# Each worker holds a CUDA context of several hundred megabytes on the one card.
_MOST_WORKERS_ON_A_GPU = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)


def pytest_arguments() -> list[str]:
    """What makes pytest run the installed suite, whatever project it is started in."""
    settings = ["-c", str(SUITE / "pytest.ini"), "--rootdir", str(SUITE), "--confcutdir", str(SUITE)]
    return [str(SUITE), *settings, "-p", "trainspec.plugin", "-p", "no:cacheprovider"]


def main(arguments: argparse.Namespace) -> int:
    import pytest

    check_options(arguments)
    defaults = ["-q", "--tb=short"]
    if importlib.util.find_spec("xdist"):
        # One case at a time, or a single worker would get all the slow ones, which stand side by side.
        defaults += ["-n", "auto", "--maxschedchunk=1"]
        if device_of(arguments) == GPU:
            defaults.append(f"--maxprocesses={_MOST_WORKERS_ON_A_GPU}")
    status = pytest.main([*pytest_arguments(), *defaults, *as_pytest_options(arguments), *arguments.passed_on])
    return 2 if status == pytest.ExitCode.USAGE_ERROR else int(status) if status in (0, 2) else 1
