"""Record a run of your own script or model, for `compare`.

A script is run twice, to see that it repeats itself. The file holds a summary of each tensor at each step, and for a
function also the initial values, the inputs and the random samples.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from trainspec.commands._models import add_model_argument, job_of
from trainspec.watch.compare import record
from trainspec.watch.findings import counted
from trainspec.watch.recordings.archive import MAX_MEGABYTES
from trainspec.watch.recordings.recording import FREE
from trainspec.watch.runners.job import RECORDED_GRAPH_STEPS, SCRIPT_STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="where to write it")
    parser.add_argument(
        "--steps", type=int, help=f"steps to record (default: {SCRIPT_STEPS}, or {RECORDED_GRAPH_STEPS} of a function)"
    )
    parser.add_argument(
        "--max-mb", type=float, default=MAX_MEGABYTES, help="refuse to write a larger file (default: %(default)s)"
    )


def main(arguments: argparse.Namespace) -> int:
    recording = record(job_of(arguments), arguments.output, arguments.steps, arguments.max_mb)
    for note in recording.notes:
        print(f"Note: {note}")
    steps = counted(max(snapshot.step for snapshot in recording.traces[FREE]), "step")
    print(f"Recorded {steps} in {arguments.output} ({arguments.output.stat().st_size / 1e6:.3g} MB).")
    return 0
