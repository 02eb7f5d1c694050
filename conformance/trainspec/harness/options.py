"""The options that `trainspec run` and the pytest plugin share."""

from __future__ import annotations

import argparse
import fnmatch
from os.path import realpath
from pathlib import Path
from typing import Any, Callable

from trainspec.harness import devices
from trainspec.harness.deviations import Deviation, load_deviations
from trainspec.harness.discovery import absent_plugins, named_targets, source_of
from trainspec.harness.loading import DEFAULT_TARGET, check_exists
from trainspec.harness.outputs import PAGE, RESULTS, check_writable
from trainspec.spec.errors import UsageError, needed
from trainspec.spec.requirement import LEVELS, SUITE, catalogue

DEFAULT_TIME_LIMIT = 120.0

_OPTIONS: dict[str, dict[str, Any]] = {
    "target": {
        "metavar": "T",
        "help": f"{', '.join(named_targets())}, a module or a .py file, with an optional :attribute",
    },
    "level": {"choices": LEVELS, "help": "core, or safety, which includes core (the default)"},
    "quick": {
        "action": "store_const",
        "const": True,
        "help": "one case of each requirement that is not slow, and no variants",
    },
    "device": {
        "choices": [devices.CPU, devices.GPU],
        "help": "cpu (the default), or gpu, which runs the behaviour tier",
    },
    "deviations": {"metavar": "F", "help": "a file of known deviations, in place of a built-in target's own"},
    "json": {"metavar": "F", "help": "write the results here"},
    "html": {"metavar": "F", "help": "write a report here"},
}
# Only the plugin has these, so `trainspec run` takes them after --.
_SELECTION_OPTIONS: dict[str, dict[str, Any]] = {
    "case": {
        "dest": "trainspec_cases",
        "action": "append",
        "default": [],
        "metavar": "ID[CASE]",
        "help": "run only this requirement, or one of its cases; * matches anything; may be repeated",
    },
    "with-slow": {
        "dest": "trainspec_with_slow",
        "action": "store_true",
        "help": "in a quick run, take one case of each slow requirement too",
    },
    "time-limit": {
        "dest": "trainspec_time_limit",
        "type": float,
        "metavar": "SECONDS",
        "help": f"for each case (default {DEFAULT_TIME_LIMIT:g}, unless the requirement sets its own)",
    },
}


def add_run_options(add: Callable[..., Any]) -> None:
    for name, settings in _OPTIONS.items():
        add(f"--{name}", dest=f"trainspec_{name}", **settings)


def add_selection_options(add: Callable[..., Any]) -> None:
    for name, settings in _SELECTION_OPTIONS.items():
        add(f"--{name}", **settings)


def as_pytest_options(options: argparse.Namespace, names: tuple[str, ...] = tuple(_OPTIONS)) -> list[str]:
    values = {name: getattr(options, f"trainspec_{name}") for name in names}
    return [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in values.items() if value is not None
    ]


def pytest_arguments() -> list[str]:
    """What makes pytest run the installed suite, whatever project it is started in."""
    settings = ["-c", str(SUITE / "pytest.ini"), "--rootdir", str(SUITE), "--confcutdir", str(SUITE)]
    left_out = [word for name in ["cacheprovider", *absent_plugins()] for word in ("-p", f"no:{name}")]
    return [str(SUITE), *settings, "-p", "trainspec.plugin", *left_out]


def long_form(option: str) -> str:
    """The plugin's name for an option whichever other plugins there are: --json=F gives --trainspec-json=F."""
    return f"--trainspec-{option[2:]}"


def is_selection_option(word: str) -> bool:
    return word.startswith("--") and word[2:].partition("=")[0] in _SELECTION_OPTIONS


def target_of(options: argparse.Namespace) -> str:
    return DEFAULT_TARGET if options.trainspec_target is None else str(options.trainspec_target)


def device_of(options: argparse.Namespace) -> str:
    return options.trainspec_device or devices.CPU


def deviations_of(options: argparse.Namespace) -> list[Deviation]:
    if options.trainspec_deviations is not None:
        return load_deviations(Path(options.trainspec_deviations))
    source = source_of(target_of(options))
    beside = source and source.with_suffix(".toml")
    # Our own files are known to be well formed, so a GPU image need not have the library that checks them.
    return (
        load_deviations(beside, trusted=SUITE.parent in beside.resolve().parents) if beside and beside.exists() else []
    )


def check_options(options: argparse.Namespace) -> None:
    """Raise `UsageError` for whatever can be known to be wrong before the run."""
    check_exists(target_of(options))
    deviations_of(options)
    for output, kind in [(options.trainspec_json, RESULTS), (options.trainspec_html, PAGE)]:
        if output:
            check_writable(Path(output), kind)
    if options.trainspec_html:
        needed("jinja2")
    if options.trainspec_json and realpath(options.trainspec_json) == realpath(options.trainspec_html or ""):
        raise UsageError(f"--json and --html both name {options.trainspec_json}.")
    if device_of(options) == devices.GPU:
        devices.require_driver_gpu()


def check_selection(options: argparse.Namespace) -> None:
    """As `check_options`, for the options that only the plugin has."""
    for pattern in options.trainspec_cases:
        if not any(fnmatch.fnmatchcase(id, pattern.partition("[")[0]) for id in catalogue()):
            raise UsageError(f"--case {pattern} matches no requirement. `trainspec list` shows them all.")
    if options.trainspec_time_limit is not None and not 0 < options.trainspec_time_limit < 1e6:
        raise UsageError(f"--time-limit must be between 0 and a million seconds, not {options.trainspec_time_limit:g}.")
