"""Run the suite on an implementation.

Arguments after -- go to pytest, such as `-- -n 4` or `-- --case 'RESUME-*'`.
"""

from __future__ import annotations

import argparse

import pytest

from trainspec.harness.devices import GPU, MOST_WORKERS_ON_A_GPU
from trainspec.harness.discovery import absent_plugins
from trainspec.harness.options import add_run_options, as_words, device_of, is_selection_option, long_form
from trainspec.harness.origins import search_current_folder
from trainspec.harness.preflight import check_options
from trainspec.spec.errors import BAD_INPUT, CRASH
from trainspec.spec.requirement import SUITE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)


class _Command:
    """A pytest plugin for what only the command does."""

    def __init__(self, options: argparse.Namespace) -> None:
        # One case at a time, or a single worker would get all the slow ones, which stand side by side.
        self._defaults = ["-n", "auto", "--maxschedchunk=1"]
        if options.trainspec_model is not None:
            # A model's cases take no longer than importing Transformers does, and each worker would hold a copy of it.
            self._defaults.append("--maxprocesses=1")
        elif device_of(options) == GPU:
            self._defaults.append(f"--maxprocesses={MOST_WORKERS_ON_A_GPU}")

    def pytest_load_initial_conftests(self, early_config: pytest.Config, args: list[str]) -> None:
        """Run in parallel if pytest has loaded xdist, which may be installed and switched off."""
        if hasattr(early_config.known_args_namespace, "numprocesses"):
            args[:0] = self._defaults

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """Before the session, so that bad input reads as it does in our other commands."""
        check_options(config)


def pytest_arguments() -> list[str]:
    """What makes pytest run the installed suite alone, whatever project it is started in."""
    settings = ["-c", str(SUITE / "pytest.ini"), "--rootdir", ".", "--confcutdir", str(SUITE)]
    left_out = [word for name in ["cacheprovider", *absent_plugins()] for word in ("-p", f"no:{name}")]
    return [str(SUITE), *settings, "-p", "trainspec.plugin", *left_out]


def main(arguments: argparse.Namespace) -> int:
    search_current_folder()
    ours = map(long_form, as_words(arguments))
    passed_on = [long_form(word) if is_selection_option(word) else word for word in arguments.passed_on]
    words = [*pytest_arguments(), "-q", "-rN", *ours, *passed_on]
    status = pytest.main(words, plugins=[_Command(arguments)])
    codes = pytest.ExitCode
    statuses: dict[int, int] = {codes.OK: 0, codes.TESTS_FAILED: 1, codes.NO_TESTS_COLLECTED: 1}
    return BAD_INPUT if status in (codes.INTERRUPTED, codes.USAGE_ERROR) else statuses.get(status, CRASH)
