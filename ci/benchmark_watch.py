"""What `trainspec audit` costs a script, in each framework that is installed. Exits 1 if a target is missed.

The bare and the watched script take turns, and the median counts. benchmark.py runs this too.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np

MAX_TIME, MAX_MEMORY, MAX_PROBE_STEPS = 1.15, 1.3, 20
_FINE_TUNING_STEPS = 20
_JOB = str(Path(__file__).resolve().with_name("watched_job.py"))
_PIPED: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def measure(job: str, watched: bool) -> tuple[float, float, float]:
    """The seconds of a step, those from the last step to the exit, and the peak megabytes of the largest process."""
    with tempfile.TemporaryDirectory() as folder:
        seconds = Path(folder, "seconds")
        script = ["-m", "trainspec", "audit", _JOB, "--steps", "100", "--writable", folder, "--"] if watched else [_JOB]
        command = [sys.executable, *script, job, str(seconds)]
        with subprocess.Popen(command, cwd=folder, **_PIPED) as process:
            output = process.stdout.read().decode() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{job} did not run cleanly:\n{output}")
        step, ended = map(float, seconds.read_text().split())
        return step, time.time() - ended, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def verdicts(repeats: int) -> Iterator[tuple[bool, str]]:
    for job, needed in (("torch_mlp", "torch"), ("keras_mlp", "tensorflow"), ("distilgpt2", "transformers")):
        if not importlib.util.find_spec(needed):
            print(f"--   Watching {job}: not run, because it needs {needed}")
            continue
        is_large = job == "distilgpt2"
        rounds = [[measure(job, watched) for watched in (False, True)] for _ in range(1 if is_large else repeats)]
        (bare_step, bare_exit, bare_memory), (step, closing, memory) = np.median(rounds, 0)
        if is_large:
            figures = f"{memory:.0f} MiB against {bare_memory:.0f} MiB, {memory / bare_memory:.2f}x"
            yield memory <= MAX_MEMORY * bare_memory, f"Watching {job}: {figures} (at most {MAX_MEMORY:g}x)."
            # All that the watch adds counts, in the steps and after them.
            added = (_FINE_TUNING_STEPS * (step - bare_step) + closing - bare_exit) / bare_step
            figures = f"adds the time of {added:.1f} steps of {bare_step:.2f} s"
            yield added <= MAX_PROBE_STEPS, f"Probing {job} {figures} (at most {MAX_PROBE_STEPS})."
        else:
            figures = f"{step * 1e3:.2f} ms against {bare_step * 1e3:.2f} ms, {step / bare_step:.2f}x"
            yield step <= MAX_TIME * bare_step, f"Watching {job}: {figures} (at most {MAX_TIME:g}x)."


def report(results: Iterable[tuple[bool, str]]) -> int:
    """Print each as it comes, and return the exit status."""
    missed = False
    for met, text in results:
        print(f"{'ok  ' if met else 'MISS'} {text}", flush=True)
        missed = missed or not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(report(verdicts(repeats=5)))
