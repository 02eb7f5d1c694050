"""The options that `trainspec run` and the pytest plugin share."""

from __future__ import annotations

import argparse
from typing import Callable, Mapping

from trainspec.spec.requirement import LEVELS

DEFAULT_TARGET = "trainlib"
DEFAULT_TIME_LIMIT = 120.0
# A setting in pytest's configuration file.
OWNS_PROCESS = "trainspec_owns_process"

_FLAG = {"action": "store_const", "const": True}
_OPTIONS: dict[str, Mapping[str, object]] = {
    "target": {
        "metavar": "T",
        "help": "a built-in target such as torch or keras, a module or a .py file, with an optional :attribute",
    },
    "model": {
        "metavar": "M",
        "help": "for transformers and trl: check a tiny random model of this type, config file or hub id",
    },
    "trust-remote-code": {**_FLAG, "help": "let --model run the model code that its folder or hub repository holds"},
    "level": {"choices": LEVELS, "help": "core, or safety, which includes core (the default)"},
    "quick": {**_FLAG, "help": "of each requirement that is not slow, the few cases that cover the target's features"},
    "device": {
        "choices": ["cpu", "gpu"],
        "help": "cpu (the default), or gpu, which runs the behaviour and parity tiers",
    },
    "deviations": {"metavar": "F", "help": "a file of known deviations, in place of the one beside the target"},
    "strict-deviations": {**_FLAG, "help": "fail if a built-in deviation no longer holds, as one of your own would"},
    "json": {"metavar": "F", "help": "write the results here"},
    "html": {"metavar": "F", "help": "write a report here"},
}
# Only the plugin has these, so `trainspec run` takes them after --.
_SELECTION_OPTIONS: dict[str, Mapping[str, object]] = {
    "case": {
        "action": "append",
        "metavar": "ID[CASE]",
        "help": "run only this requirement, or one of its cases; * matches anything; may be repeated",
    },
    "with-slow": {**_FLAG, "help": "in a quick run, take one case of each slow requirement too"},
    "time-limit": {
        "type": float,
        "metavar": "SECONDS",
        "help": f"for each case (default {DEFAULT_TIME_LIMIT:g}, unless the requirement sets its own)",
    },
}


def _destination(name: str) -> str:
    return f"trainspec_{name.replace('-', '_')}"


def add_run_options(add: Callable[..., object], names: tuple[str, ...] = tuple(_OPTIONS)) -> None:
    for name in names:
        add(f"--{name}", dest=_destination(name), **_OPTIONS[name])


def add_selection_options(add: Callable[..., object]) -> None:
    for name, settings in _SELECTION_OPTIONS.items():
        add(f"--{name}", dest=_destination(name), **settings)


def any_given(options: argparse.Namespace) -> bool:
    return any(getattr(options, _destination(name)) is not None for name in [*_OPTIONS, *_SELECTION_OPTIONS])


def as_words(options: argparse.Namespace, names: tuple[str, ...] = tuple(_OPTIONS)) -> list[str]:
    """The options that were given, in their short form."""
    words = []
    for name in names:
        value = getattr(options, _destination(name))
        if value is True:
            words.append(f"--{name}")
        elif value is not None:
            words.append(f"--{name}={value:g}" if isinstance(value, float) else f"--{name}={value}")
    return words


def long_form(option: str) -> str:
    """The plugin's name for an option whichever other plugins there are: --json=F gives --trainspec-json=F."""
    return f"--trainspec-{option[2:]}"


def is_selection_option(word: str) -> bool:
    return word.startswith("--") and word[2:].partition("=")[0] in _SELECTION_OPTIONS


def target_of(options: argparse.Namespace) -> str:
    return DEFAULT_TARGET if options.trainspec_target is None else str(options.trainspec_target)


def device_of(options: argparse.Namespace) -> str:
    return options.trainspec_device or "cpu"
