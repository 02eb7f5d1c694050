"""The arguments that the commands on a user's own training share."""

from __future__ import annotations

import argparse
from pathlib import Path

from trainspec.harness.outputs import FINDINGS, PAGE, check_writable, write_output
from trainspec.report.findings import findings_json, findings_page
from trainspec.spec.errors import BAD_INPUT, UsageError
from trainspec.watch.findings import Report
from trainspec.watch.runners.job import TIMEOUT_SECS, Job

_SCRIPT = "a training script, which is run as `python SCRIPT.py` would be, with what follows -- as its arguments"
_FUNCTION = (
    ". Or FILE.py:FUNC, a function without arguments that builds a TensorFlow graph and returns a train op or "
    "GANTrainOps, alone or as in `return train_op, feeds`"
)


def add_model_argument(parser: argparse.ArgumentParser, functions: bool = True) -> None:
    parser.add_argument("model", metavar="SCRIPT.py", help=_SCRIPT + (_FUNCTION if functions else ""))
    parser.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT_SECS,
        metavar="SECONDS",
        help="give up on a script that goes so long without training (default: %(default)g)",
    )
    parser.add_argument(
        "--publish", action="store_true", help="let a script's uploads through: to hubs, trackers and object stores"
    )
    parser.add_argument(
        "--writable", action="append", default=[], metavar="FOLDER", help="let a script really write in this folder"
    )


def add_allow_argument(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="[KIND:]PATTERN",
        help=f"declare the findings with such a subject as intended, as in '{example}'",
    )


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the outcome as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with the outcome and plots")


def check_outputs(arguments: argparse.Namespace) -> None:
    for path, kind in ((arguments.json, FINDINGS), (arguments.html, PAGE)):
        if path:
            check_writable(path, kind)
    if arguments.json and arguments.html and arguments.json.resolve() == arguments.html.resolve():
        raise UsageError(f"--json and --html both name {arguments.json}.")


def conclude(arguments: argparse.Namespace, report: Report) -> int:
    print(report)
    for path, text in ((arguments.json, findings_json), (arguments.html, findings_page)):
        if path:
            write_output(path, text(arguments.command, arguments.model, report))
    if report.findings:
        return 1
    return 0 if report.passed else BAD_INPUT


def job_of(arguments: argparse.Namespace) -> Job:
    return Job(arguments.model, arguments.passed_on, arguments.timeout, arguments.publish, arguments.writable)
