"""The `trainspec` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import sys
from typing import Sequence

from trainspec.errors import UsageError
from trainspec.loading import command_line

# Each names a module of trainspec.commands with add_arguments(parser) and main(arguments).
_COMMANDS = [
    "run",
    "list",
    "mutants",
    "report",
    "audit",
    "record",
    "compare",
]


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Statements hold signs such as ×, which not every terminal's encoding has.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        prog="trainspec",
        description="A conformance suite for training code.",
        epilog="Exit status: 0 nothing unexpected, 1 a failure or a finding, 2 bad usage or bad input.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    modules = {name: importlib.import_module(f"trainspec.commands.{name}") for name in _COMMANDS}
    for name, module in modules.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=module.__doc__))
    arguments, unknown = parser.parse_known_args(words[:split])
    arguments.passed_on = words[split + 1 :]
    receiver = "pytest" if arguments.command == "run" else "the model" if "model" in arguments else ""
    if unknown:
        hint = f". Options for {receiver} go after --" if receiver else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if arguments.passed_on and not receiver:
        parser.error(f"`{arguments.command}` takes no arguments after --")
    try:
        with command_line(arguments.passed_on) if "model" in arguments else contextlib.nullcontext():
            return int(modules[arguments.command].main(arguments))
    except UsageError as error:
        print(f"trainspec: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
