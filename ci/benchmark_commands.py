"""Times each command on a job and on one that is ten times as large, and each interface on one job. Needs PyTorch.

Every time is that of a whole process. Exits 1 if a limit is passed. benchmark.py runs this too.
"""

from __future__ import annotations

import importlib.util
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Iterator

from benchmark_watch import report

MAX_GROWTH, MAX_INTERFACE_COST, MAX_WHOLE_TO_QUICK = 12.0, 1.5, 8.0
_JOB = shlex.quote(str(Path(__file__).resolve().with_name("scaled_job.py")))
# The smaller size, and a command in which {n} stands for the size. Later ones read the files of earlier ones.
_GROWTHS = {
    "audit, by steps": (100, "audit JOB --steps {n}"),
    "audit, by layers": (20, "audit JOB -- --layers {n}"),
    "audit, by tokens": (64, "audit JOB -- --length {n}"),
    "audit, by vocabulary": (1000, "audit JOB -- --vocabulary {n}"),
    "resume, by layers": (10, "resume JOB -- --layers {n}"),
    "record, by steps": (100, "record JOB --steps {n} -o steps{n}.npz"),
    "compare, by steps": (100, "compare JOB steps{n}.npz"),
    "record, by layers": (20, "record JOB -o layers{n}.npz -- --layers {n}"),
    "compare, by layers": (20, "compare JOB layers{n}.npz -- --layers {n}"),
    "compare of two settings, by layers": (20, "compare JOB --baseline '' --candidate=--fused -- --layers {n}"),
    "search, by scenarios": (30, "search --target torch --scenarios {n}"),
}
_CALLS = {
    "audit JOB": "trainspec.audit(JOB)",
    "resume JOB": "trainspec.resume(JOB)",
    "compare JOB steps100.npz": "trainspec.compare(JOB, 'steps100.npz')",
    "search --target torch --scenarios 30": "trainspec.search('torch', scenarios=30)",
}


def seconds_of(arguments: str, folder: str) -> float:
    started = time.perf_counter()
    words = [sys.executable, *shlex.split(arguments.replace("JOB", _JOB))]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} exits with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started


def _growths(folder: str) -> Iterator[tuple[bool, str]]:
    for title, (size, command) in _GROWTHS.items():
        small, large = (seconds_of(f"-m trainspec {command.format(n=n)}", folder) for n in (size, 10 * size))
        figures = f"{small:.1f} s for {size:,} and {large:.1f} s for {10 * size:,}, {large / small:.1f}x"
        yield large <= MAX_GROWTH * small, f"{title}: {figures} (at most {MAX_GROWTH:g}x)."


def _interfaces(folder: str) -> Iterator[tuple[bool, str]]:
    ways = {"run --target torch --quick": {"pytest": "-m pytest -n auto --target=torch --quick"}}
    for command, call in _CALLS.items():
        name = f"test_{command.split()[0]}.py"
        source = f"import trainspec\nJOB = {shlex.split(_JOB)[0]!r}\ndef test(): {call}\n"
        Path(folder, "calls", name).parent.mkdir(exist_ok=True)
        Path(folder, "calls", name).write_text(f"{source}if __name__ == '__main__': test()\n", "utf-8")
        ways[command] = {"Python": f"calls/{name}", "pytest": f"-m pytest calls/{name}"}
    Path(folder, "pytest.ini").write_text("[pytest]\nnorecursedirs = calls\n", "utf-8")
    for command, others in ways.items():
        own = seconds_of(f"-m trainspec {command}", folder)
        times = {way: seconds_of(arguments, folder) for way, arguments in others.items()}
        figures = ", ".join(f"{seconds:.1f} s from {way}" for way, seconds in times.items())
        text = f"{command.split()[0]}: {own:.1f} s as a command, {figures} (at most {MAX_INTERFACE_COST:g}x)."
        yield max(times.values()) <= MAX_INTERFACE_COST * own, text


def verdicts() -> Iterator[tuple[bool, str]]:
    if not importlib.util.find_spec("torch"):
        print("--   The commands: not run, because they need torch")
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from _growths(folder)
        yield from _interfaces(folder)


def suite_verdict() -> tuple[bool, str]:
    with tempfile.TemporaryDirectory() as folder:
        quick, whole = (seconds_of(f"-m trainspec run {option}", folder) for option in ("--quick", ""))
    figures = f"{whole:.0f} s whole and {quick:.0f} s quick, {whole / quick:.1f}x (at most {MAX_WHOLE_TO_QUICK:g}x)"
    return whole <= MAX_WHOLE_TO_QUICK * quick, f"The suite on trainlib: {figures}."


if __name__ == "__main__":
    sys.exit(report(verdicts()))
