"""Search for faults that no fixed case shows.

It draws scenarios from the features that the target declares, holds each run to every invariant that applies, and
prints the smallest scenario for each distinct cause as a pytest case.
"""

from __future__ import annotations

import argparse
import signal
from pathlib import Path

from trainspec.harness.options import DEFAULT_TIME_LIMIT, add_run_options
from trainspec.harness.preflight import check_run_options
from trainspec.harness.supervisor import is_supervised
from trainspec.report.matrix import write_report
from trainspec.searching.api import SECONDS, Settings, search_by_options
from trainspec.spec.errors import BAD_INPUT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run_options(add, ("target", "model", "trust-remote-code", "device", "deviations", "json", "html"))
    add("--seconds", type=float, metavar="N", help=f"how long to draw for (default {SECONDS:g}, without --scenarios)")
    add("--seed", type=int, default=0, metavar="S", help="the same seed draws the same scenarios (default 0)")
    add("--scenarios", type=int, metavar="N", help="stop after so many")
    add("--workers", type=int, metavar="N", help="the processes that run them (default one for each core)")
    add(
        "--time-limit",
        type=float,
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help="for one scenario (default %(default)g)",
    )


def _interrupt_once(*_: object) -> None:
    """A signal to the whole process group comes a second time from the supervisor, and must not lose the results."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(arguments: argparse.Namespace) -> int:
    check_run_options(arguments)
    if is_supervised():
        signal.signal(signal.SIGINT, _interrupt_once)
    outcome = search_by_options(arguments, Settings(*(getattr(arguments, name) for name in Settings._fields)))
    print(outcome.text, flush=True)
    if arguments.trainspec_json:
        outcome.results.write(Path(arguments.trainspec_json))
    if arguments.trainspec_html:
        write_report([outcome.results], Path(arguments.trainspec_html))
    return BAD_INPUT if outcome.is_interrupted else int(not outcome.results.ok)
