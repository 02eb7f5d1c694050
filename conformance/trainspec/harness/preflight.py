"""What can be known to be wrong with a run's options before it starts."""

from __future__ import annotations

import argparse
import fnmatch
import sys
from os.path import realpath
from pathlib import Path
from unittest import mock

import pytest

from trainspec.harness import devices, junit
from trainspec.harness.deviations import load_deviations
from trainspec.harness.loading import check_exists
from trainspec.harness.options import device_of
from trainspec.harness.outputs import PAGE, RESULTS, check_writable
from trainspec.harness.selection import selection_of
from trainspec.spec.errors import UsageError, needed
from trainspec.spec.requirement import catalogue

_IS_CHECKED = pytest.StashKey[bool]()


def check_options(config: pytest.Config) -> None:
    """Raise `UsageError` for the first mistake. A JUnit file is red from here on, until there is a verdict."""
    if _IS_CHECKED in config.stash:  # `trainspec run` asks before the plugin does.
        return
    config.stash[_IS_CHECKED] = True
    selection_of(config)  # It adds a --case for each node id.
    options = config.option
    junit.begin(config)
    check_run_options(options)
    for pattern in options.trainspec_case or ():
        if not any(fnmatch.fnmatchcase(id, pattern.partition("[")[0]) for id in catalogue()):
            raise UsageError(f"--case {pattern} matches no requirement. `trainspec list` shows them all.")
    if options.trainspec_time_limit is not None and not 0 < options.trainspec_time_limit < 1e6:
        raise UsageError(f"--time-limit must be between 0 and a million seconds, not {options.trainspec_time_limit:g}.")


def check_run_options(options: argparse.Namespace) -> None:
    """Those that a search has too."""
    if options.trainspec_target is not None:
        # The user's own tests are yet to be imported, and must find what they would without the suite.
        with mock.patch.object(sys, "path", list(sys.path)):
            check_exists(options.trainspec_target)
    if options.trainspec_model is not None and options.trainspec_target is None:
        raise UsageError("--model needs a --target, such as transformers or trl.")
    if options.trainspec_model == "":
        raise UsageError("--model is empty. Give it a model type, a config file or a hub id.")
    if options.trainspec_deviations is not None:
        load_deviations(Path(options.trainspec_deviations))
    for output, kind in [(options.trainspec_json, RESULTS), (options.trainspec_html, PAGE)]:
        if output:
            check_writable(Path(output), kind)
    if options.trainspec_html:
        needed("jinja2")
    if options.trainspec_json and realpath(options.trainspec_json) == realpath(options.trainspec_html or ""):
        raise UsageError(f"--json and --html both name {options.trainspec_json}.")
    if device_of(options) == devices.GPU:
        devices.require_driver_gpu()
