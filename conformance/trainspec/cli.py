"""The `trainspec` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import pkgutil
import signal
import sys
import traceback
from types import TracebackType
from typing import Sequence

# Whatever is slow to import waits until `main` has been called, and is ready for Ctrl-C.
from trainspec.harness import frameworks, streams, supervisor
from trainspec.spec.errors import BAD_INPUT, CRASH, UsageError

__all__ = ["main"]

_INTERRUPTED = 130
_TAKE_ARGUMENTS = ("--resume-args", "--baseline", "--candidate")


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` this process is the command, and is supervised. With it, all runs in the caller's process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Statements hold signs such as ×, which not every terminal's encoding has.
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        sys.excepthook = _report_interruption
    with streams.unfailing_stderr():
        try:
            with streams.unfailing_stdout():
                arguments = _parse(list(sys.argv[1:] if argv is None else argv))
                # A framework that has run does not survive a fork.
                if argv is None and not frameworks.loaded():
                    # What a model starts is its user's to end.
                    supervisor.supervise(end_strays="model" not in arguments)
                status = _run(arguments)
        except KeyboardInterrupt:
            # It goes on up, so that Python runs its exit handlers and then ends by the signal, as a shell expects.
            if argv is None:
                supervisor.conclude(_INTERRUPTED)
            raise
        except UsageError as error:
            print(f"trainspec: {error}", file=sys.stderr)
            status = BAD_INPUT
        except Exception:
            traceback.print_exc()
            print("trainspec: It crashed, so there is no verdict.", file=sys.stderr)
            status = CRASH
    if argv is None:
        supervisor.conclude(status)
    return status


def _report_interruption(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        sys.__excepthook__(kind, error, frames)
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Or a second Ctrl-C would break into the exit handlers.
    print("trainspec: Interrupted, so there is no verdict.", file=sys.stderr)
    if sys.version_info < (3, 8):  # It would exit with 1, which means a finding.
        sys.exit(_INTERRUPTED)


def _run(arguments: argparse.Namespace) -> int:
    from trainspec.harness.loading import command_line, describe_error
    from trainspec.watch.runners.script.launch import is_spare_rank

    if "model" in arguments and is_spare_rank():
        return 0
    try:
        with command_line(arguments.passed_on) if "model" in arguments else contextlib.nullcontext():
            return int(arguments.main(arguments))
    except SystemExit as error:
        raise UsageError(f"The code under test exits before there is a verdict: {describe_error(error)}") from error


def _parse(words: list[str]) -> argparse.Namespace:
    from trainspec import commands
    from trainspec.harness.discovery import own_version

    # argparse would take a value such as --resume for an option of its own.
    for at in reversed(
        [at for at, word in enumerate(words[:-1]) if word in _TAKE_ARGUMENTS and "--" not in words[:at]]
    ):
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(
        prog="trainspec",
        description="A conformance suite for training code.",
        epilog="Exit status: 0 nothing unexpected, 1 a failure or a finding, 2 bad usage, input or output, 3 a crash.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {own_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    names = [found.name for found in pkgutil.iter_modules(commands.__path__) if not found.name.startswith("_")]
    # Only the help needs every command, and each is slow to import.
    needed = [name for name in names if name in words[:1]] or names
    modules = {name: importlib.import_module(f"trainspec.commands.{name}") for name in needed}
    for name, module in modules.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=module.__doc__))
    arguments, unknown = parser.parse_known_args(words[:split])
    arguments.passed_on = words[split + 1 :]
    receiver = "pytest" if arguments.command == "run" else "the script" if "model" in arguments else ""
    # Before Python 3.12, argparse gives up on an optional positional argument at the first option.
    if getattr(arguments, "recording", "") is None and unknown and not unknown[0].startswith("-"):
        arguments.recording = unknown.pop(0)
    if unknown:
        hint = f". Options for {receiver} go after --" if receiver else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if arguments.passed_on and not receiver:
        parser.error(f"`{arguments.command}` takes no arguments after --")
    arguments.main = modules[arguments.command].main
    return arguments
