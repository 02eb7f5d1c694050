"""Runs a script under watch, in a sandbox, and collects its events."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Iterator, Sequence

from trainspec.spec.errors import UsageError
from trainspec.watch import debug, recorders
from trainspec.watch.events import Crashed, Event, Remark, Shortened, Unchecked
from trainspec.watch.findings import listed
from trainspec.watch.recorders.config import Config
from trainspec.watch.recorders.publishing import programs
from trainspec.watch.run import Run, grouped
from trainspec.watch.runners.job import Job
from trainspec.watch.runners.script import startup
from trainspec.watch.runners.script.notes import interventions
from trainspec.watch.runners.script.reader import Reader
from trainspec.watch.runners.script.stdin import StandardInput
from trainspec.watch.sandbox import downloads
from trainspec.watch.sandbox.sandbox import Sandbox, sandbox

_PROGRESS_SECS, _POLL_SECS, _STRAGGLER_SECS, _LAST_LINES = 10.0, 0.05, 10.0, 15
_LONGEST_UNREAD_SECS = 1.0


def is_spare_rank() -> bool:
    """Under torchrun, the first rank's command runs the script for all of them, and the others have nothing to do."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0"


class Launcher:
    """Runs a script in one sandbox. A second run finds what the first has written.

    Attributes:
        held_back: A sentence on what the last run was kept from publishing, or "".
        has_shortened: Whether an epoch was ended early in the last run.
    """

    def __init__(self, job: Job, box: Sandbox, stdin: StandardInput) -> None:
        self.path, self.sandbox, self._job, self._stdin, self.held_back = str(job.target), box, job, stdin, ""
        self.has_shortened = False
        self._places: dict[str, str] = {}

    def run(self, label: str, config: Config, more_args: Sequence[str] = ()) -> Run:
        """Raises `UsageError` if the script crashes, hangs or does not train."""
        run = self._run(f", {label}" if label else "", config, more_args)
        if not config.auditing:
            self._check_whole(run)
        return run

    def _check_whole(self, run: Run) -> None:
        """In a comparison, missing evidence could hide a difference or make one."""
        gaps = [f"{gap.subject} {gap.problem}" for gap in run.anywhere(Unchecked)]
        if run.siblings:
            gaps.append(f"It trains in {len(run.siblings) + 1} processes that are no ranks of one group.")
        if gaps:
            raise UsageError(f"{self.path} could not be watched in full, so there is no verdict. {' '.join(gaps[:3])}")
        if not run.updates:
            raise UsageError(f"{self.path} took gradients, but made no update.")

    def _run(self, label: str, config: Config, more_args: Sequence[str]) -> Run:
        job, box, folder = self._job, self.sandbox, tempfile.mkdtemp(dir=self.sandbox.layout.shared)
        config = config._replace(events=folder, publishes=job.publish, debug=debug.is_on())
        command, environments = startup.command_line(job, more_args, box.inside), list(_environments(config))
        reader, log = Reader(folder, self._localised), Path(folder, "output")
        pth = {os.path.join(sysconfig.get_path("purelib"), "trainspec-watch.pth"): config.pth_line()}
        with contextlib.ExitStack() as stack:
            stdin, output = stack.enter_context(self._stdin.opened()), stack.enter_context(log.open("wb"))
            process = stack.enter_context(box.start(command, environments, stdin, output, pth))
            is_on_time = _follow(
                process, reader, job.timeout, textwrap.shorten(self.path, 80, placeholder=" ...") + label
            )
            self.held_back = _held_back(config)
            self.has_shortened = any(isinstance(event, Shortened) for event in reader.events())
            if not is_on_time:
                raise UsageError(
                    f"{self.path} has not trained for {job.timeout:g} s, {reader.progress()}. If it is only slow, "
                    f"raise --timeout.{self._quoted('It is at', reader.stacks())}{self._ending(log)}"
                )
        unwatched = [Unchecked("A process", f"could not be watched, in {line}.") for line in _lines(config.unwatched)]
        if unwatched and not reader.trainers():
            raise UsageError(f"{unwatched[0].subject} {unwatched[0].problem}{self._ending(log)}")
        self._check_ending(process.returncode, reader, log)
        others = [*reader.others(), *reader.missing_evidence(), *unwatched]
        if self.held_back:
            others.append(Remark(self.held_back))
        ranks = list(grouped(reader.trainers(), lambda process: process.started.rank).values())
        run = Run(ranks[0][0].events, others, replicas=[Run(first.events) for first, *_ in ranks[1:]])
        run.others += map(Remark, interventions(run))
        run.siblings = [Run(one.events, others) for _, *more in ranks for one in more if one.updates]
        return run

    def _check_ending(self, status: int, reader: Reader, log: Path) -> None:
        has_crashed = bool(status) and not reader.has_stopped()
        if self.sandbox.is_full() or (has_crashed and os.strerror(errno.ENOSPC) in self._quoted("", log)):
            raise _no_space(self._quoted("It printed", log))
        starts = [process.started.time for process in reader.trainers()]
        if starts or not has_crashed:
            downloads.keep(self.sandbox.layout, before=min(starts, default=math.inf))
        if has_crashed:
            how = f"by signal {status - 128}" if status > 128 else f"with status {status}"
            raise UsageError(
                f"{self.path} ended {how}, {reader.progress()}.{self._first_error(reader)}{self._ending(log)}"
            )
        if not starts:
            failures = "".join(f" {one.subject} {one.problem}" for one in reader.others() if isinstance(one, Unchecked))
            raise UsageError(
                f"{self.path} ended without training: it took no gradient and made no update in PyTorch, Keras or "
                f"TensorFlow. If it needs arguments for that, give them after --. If it has loaded the checkpoint of a "
                f"finished run, move that away. If it only builds a graph, name the "
                f"function that does, as FILE.py:FUNC.{failures}{self._ending(log)}"
            )

    def _first_error(self, reader: Reader) -> str:
        """A launcher's own traceback hides it."""
        cause = next((one.cause for one in reader.events() if isinstance(one, Crashed)), "")
        hint = " If it reads standard input, pipe that in." if cause.startswith("EOFError") else ""
        return f" The error: {self.sandbox.outside(cause).replace(os.getcwd() + os.sep, '')}.{hint}" if cause else ""

    def _ending(self, log: Path) -> str:
        """The script's last lines, and how the watch may have caused them."""
        printed = self._quoted("It printed", log)
        if "read-only transaction" in printed and not self._job.publish:
            printed += "\nPostgreSQL is read-only, so that nothing is published. --publish lets a write through."
        return printed + self.sandbox.advice(printed) + (f"\n{self.held_back}" if self.held_back else "")

    def _localised(self, event: Event) -> Event:
        """With its place as the user would write it."""
        where = getattr(event, "where", "")
        if not where.startswith(os.sep):
            return event
        if where not in self._places:
            outside = os.path.normpath(self.sandbox.outside(where))
            relative = os.path.relpath(outside)
            self._places[where] = outside if relative.startswith(os.pardir) else relative
        return event._replace(where=self._places[where])  # type: ignore[call-arg]

    def _quoted(self, title: str, path: Path | None) -> str:
        if path is None:
            return ""
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**15))
            text = self.sandbox.outside(file.read().decode(errors="replace"))
        text = re.sub(rf'  File "{re.escape(recorders.__path__[0])}.*\n(    .*\n)*', "", text)
        lines = [line for line in text.splitlines() if line.strip(" ^~")]
        lines = lines[:_LAST_LINES] if path.suffix == ".stack" else lines[-_LAST_LINES:]
        return "".join([f"\n{title}:", *(f"\n  | {line[:300]}" for line in lines)]) if lines else ""


@contextlib.contextmanager
def launcher(job: Job, stdin: StandardInput) -> Iterator[Launcher]:
    _check(job)
    words = [*startup.words_of_target(job), *job.args]
    sources = words[:1] if isinstance(job.target, str) else list(filter(startup.is_source, words))
    try:
        with sandbox(words, sources, job.writable) as box:
            yield Launcher(job, box, stdin)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise _no_space() from None


def _check(job: Job) -> None:
    startup.check(job)
    if job.wait is not None and not job.wait >= 0:
        raise UsageError(f"--wait must be 0 or more, not {job.wait:g}.")
    if not job.timeout > 0:
        raise UsageError(f"The timeout must be positive, not {job.timeout:g}.")
    if os.name != "posix":
        raise UsageError("Watching a script needs Linux or macOS.")
    for folder in job.writable:
        if not os.path.isdir(folder):
            raise UsageError(f"--writable takes a folder that exists, and {folder} is none.")
    if os.environ.get("WORLD_SIZE", "1") != os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1")):
        raise UsageError("A script can be watched on one machine only. Give torchrun --nnodes 1.")


def _environments(config: Config) -> Iterator[dict[str, str]]:
    shared = {**config.environment(os.environ), "PYTHONUNBUFFERED": "1"}
    if not config.auditing:
        shared.setdefault("PYTHONHASHSEED", "0")  # It decides the order of a set of strings.
    if not config.publishes:
        programs.write_shims(config.programs, config.held_back)
        if not all(os.access(path, os.X_OK) for path in Path(config.programs).iterdir()):
            raise UsageError(f"No program can run in {tempfile.gettempdir()}. Set TMPDIR to another folder.")
    if "TORCHELASTIC_RUN_ID" not in shared:
        yield shared
        return
    # torchrun's own store would remember the ranks of an earlier run.
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
    for rank in range(int(shared["LOCAL_WORLD_SIZE"])):
        yield {**shared, **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))}


def _no_space(printed: str = "") -> UsageError:
    return UsageError(
        f"There is no space left in {tempfile.gettempdir()}, where the script's files and the watch's events go. "
        f"Set TMPDIR to a folder with more room.{printed}"
    )


def _lines(log: str) -> list[str]:
    return list(dict.fromkeys(Path(log).read_text("utf-8").splitlines())) if os.path.exists(log) else []


def _held_back(config: Config) -> str:
    uploads = _lines(config.held_back)
    return f"Held back, so that nothing is published: {listed(uploads)}. --publish lets it through." if uploads else ""


def _follow(process: subprocess.Popen[bytes], reader: Reader, timeout: float, label: str) -> bool:
    """Read events until the watch is over. Return False if the script goes too long without training."""
    began = shown = alive = read = time.monotonic()
    while True:
        has_ended, now = process.poll() is not None, time.monotonic()
        # Reading takes a core from the script, and stalls its thread pool. So it is put off while events come.
        if reader.has_grown() and not has_ended and now - read < _LONGEST_UNREAD_SECS:
            time.sleep(_POLL_SECS)
            continue
        alive, read = now if reader.read() else alive, now
        # Other processes that train may be about to finish too.
        if has_ended or (reader.has_stopped() and (not reader.is_waiting() or now - alive > _STRAGGLER_SECS)):
            return True
        if now - alive > timeout:
            return False
        if now - shown > _PROGRESS_SECS:
            shown = now
            print(f"trainspec: {label}, {now - began:.0f} s, {reader.progress()}", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECS)
