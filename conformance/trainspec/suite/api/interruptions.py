"""Ends a `Run` by a signal or by a full disk, in a process of its own."""

from __future__ import annotations

import itertools
import os
import random
import signal
import tempfile
import threading
from pathlib import Path
from typing import Any, Callable, NamedTuple

import tensorflow.compat.v1 as tf

from trainspec.harness.processes import Child
from trainspec.spec.comparison import assert_close
from trainspec.spec.outcomes import NotRun
from trainspec.spec.tolerances import EXACT
from trainspec.suite.api.helpers import stored_in
from trainspec.suite.api.runs import Run, contents_of

BALLAST_BYTES = 2**21
_NEVER = 10**9


def in_child(function: Callable[..., Any], run: Run, *args: Any) -> tuple[str, Any]:
    """Call `function(run, *args)` in a new process, and say how that ended."""
    run.check_supported()
    if os.name != "posix":
        raise NotRun("this needs POSIX signals")
    with Child(function, run, *args) as child:
        return child.wait()


def send(name: str) -> None:
    os.kill(os.getpid(), getattr(signal, name))


def ending_by(name: str) -> tuple[str, Any]:
    """How a Python process with the default handlers ends at a signal."""
    return ("interrupted", None) if name == "SIGINT" else ("died", -getattr(signal, name))


def ballast() -> float:
    """Makes a checkpoint's data larger than any other file in the logdir."""
    tf.get_variable("ballast", [BALLAST_BYTES // 4], initializer=tf.zeros_initializer(), trainable=False)
    return 0.0


def with_full_disk(run: Run, last_step: int, full_at: int, room: int, fatal: bool) -> str | None:
    """From the step `full_at` on, no file can grow beyond `room` bytes. Return the error as text, if there is one.

    With `fatal`, the kernel ends the process in the middle of the write instead, as `kill -9` would.
    """
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(step: int) -> None:
        if step == full_at:
            for stream in (1, 2):  # They may be files too.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        run.to(last_step, fill)
    except Exception as error:
        return f"{'OSError' if isinstance(error, OSError) else type(error).__name__}: {error}"
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return None


class Kill(NamedTuple):
    """A signal, sent `delay` seconds after the process has taken `steps` steps. 0 steps is its start."""

    name: str
    steps: int
    delay: float
    save_often: bool


def random_kills(count: int, seed: int) -> list[Kill]:
    """The three signals in equal numbers. Most SIGKILLs fall in a save, and some while the run is resuming."""
    draw = random.Random(seed)
    kills = []
    for name in itertools.islice(itertools.cycle(["SIGTERM", "SIGKILL", "SIGINT"]), count):
        if name == "SIGKILL" and draw.random() < 0.3:
            kills.append(Kill(name, 0, draw.uniform(0, 0.5), True))
        else:
            save_often = name == "SIGKILL" or (len(kills) > 2 and draw.random() < 0.3)
            kills.append(Kill(name, draw.randint(1, 5 if save_often else 60), draw.uniform(0, 0.03), save_often))
    draw.shuffle(kills)
    return kills


def _live_until(run: Run, kill: Kill, log: Path) -> None:
    timer = threading.Timer(kill.delay, send, [kill.name])
    taken = itertools.count(1)
    with log.open("wb", buffering=0) as file:

        def after_step(step: int) -> None:
            file.write(b"%d\n" % step)
            if next(taken) == kill.steps:
                timer.start()

        if kill.steps == 0:
            timer.start()
        run.but(save_often=kill.save_often).to(_NEVER, after_step)


def check_survives(run: Run, kills: list[Kill], report: Callable[[str], Any] = str) -> int:
    """Restart `run` after each kill, finish it, and compare it with an uninterrupted run. Return the last step."""
    certain = reached = 0  # The next start is from a step between these two.

    def check_start(steps: list[int]) -> None:
        assert certain <= steps[0] - 1 <= reached, (
            f"A restart went on from step {steps[0] - 1}. Step {certain} had to be saved, and {reached} was reached."
        )

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "steps")
        for kill in kills:
            ending = in_child(_live_until, run, kill, log)
            assert ending == ending_by(kill.name), f"After {kill.name} the process ended as {ending}."
            steps = [int(line) for line in log.read_text().split()]
            report(f"{kill.name:8}" + (f"steps {steps[0]} to {steps[-1]}" if steps else "before its first step"))
            if steps:
                check_start(steps)
                certain, reached = steps[0] - 1 if kill.name == "SIGKILL" else steps[-1], steps[-1]
            reached += kill.name == "SIGKILL"  # A step may have been saved but not logged.
        last_step = reached // 2 * 2 + 4
        check_start(run.to(last_step))
        uninterrupted = run.but(logdir=os.path.join(folder, "uninterrupted"))
        uninterrupted.to(last_step)
        assert_close(stored_in(run.logdir), stored_in(uninterrupted.logdir), "the last checkpoint", EXACT)
        assert_no_leftovers(run.logdir, uninterrupted.logdir)
    return last_step


def assert_no_leftovers(logdir: Any, unbroken_logdir: Any) -> None:
    """`logdir` holds whole checkpoints, and otherwise only what an uninterrupted run leaves."""
    names = set(contents_of(logdir))
    whole = [name[: -len("index")] for name in names if name.endswith(".index") and os.sep not in name]
    parts = {prefix + part for prefix in whole for part in ("index", "meta", "data-00000-of-00001")}
    leftovers = sorted(names - parts - set(contents_of(unbroken_logdir)))
    assert not leftovers, f"Left behind: {leftovers}."
