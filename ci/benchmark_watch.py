"""What `trainspec audit` costs a script, in each framework that is installed. Exits 1 if a target is missed.

The bare and the watched script take turns, and the median counts. benchmark.py runs this too.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

import numpy as np

MAX_TIME, MAX_MEMORY = 1.25, 1.3
_JOB = str(Path(__file__).resolve().with_name("watched_job.py"))
_PIPED: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def measure(job: str, watched: bool) -> tuple[float, float]:
    """The seconds of a step, and the peak megabytes of the largest process."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = Path(folder, "seconds")
        script = ["-m", "trainspec", "audit", _JOB, "--steps", "100", "--writable", folder, "--"] if watched else [_JOB]
        command = [sys.executable, *script, job, str(seconds)]
        with subprocess.Popen(command, cwd=folder, **_PIPED) as process:
            output = process.stdout.read().decode() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{job} did not run cleanly:\n{output}")
        return float(seconds.read_text()), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def verdicts(repeats: int) -> Iterator[tuple[bool, str]]:
    for job, needed in (("torch_mlp", "torch"), ("keras_mlp", "tensorflow"), ("distilgpt2", "transformers")):
        if not importlib.util.find_spec(needed):
            print(f"--   Watching {job}: not run, because it needs {needed}")
            continue
        is_of_memory = job == "distilgpt2"
        rounds = [[measure(job, watched) for watched in (False, True)] for _ in range(1 if is_of_memory else repeats)]
        (bare_time, bare_memory), (time, memory) = np.median(rounds, 0)
        if is_of_memory:
            ratio, limit, figures = memory / bare_memory, MAX_MEMORY, f"{memory:.0f} MiB against {bare_memory:.0f} MiB"
        else:
            ratio, limit, figures = time / bare_time, MAX_TIME, f"{time * 1e3:.2f} ms against {bare_time * 1e3:.2f} ms"
        yield ratio <= limit, f"Watching {job}: {figures}, {ratio:.2f}x (at most {limit:g}x)."


def main() -> int:
    missed = False
    for met, text in verdicts(repeats=5):
        print(f"{'ok  ' if met else 'MISS'} {text}", flush=True)
        missed = missed or not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
