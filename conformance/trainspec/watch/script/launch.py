"""Runs a script under watch, in a sandbox, and collects its events."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import shlex
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

from trainspec.spec.errors import UsageError
from trainspec.watch.findings import listed
from trainspec.watch.inside import events
from trainspec.watch.inside.orders import Orders
from trainspec.watch.inside.publishing import programs
from trainspec.watch.sandbox import downloads
from trainspec.watch.sandbox.sandbox import Sandbox, sandbox
from trainspec.watch.script import evidence
from trainspec.watch.script.inbox import Inbox
from trainspec.watch.script.run import Run

SCRIPT_STEPS, TIMEOUT_SECS = 60, 300.0
_PROGRESS_SECS, _POLL_SECS, _STRAGGLER_SECS, _LAST_LINES = 10.0, 0.05, 10.0, 15
_INSIDE = Path(events.__file__).parent


class Script(NamedTuple):
    """A training script, and what it is allowed.

    Attributes:
        timeout: How long it may go without a gradient or an update.
        publish: Whether its uploads go through.
        writable: The folders that it really writes to.
    """

    path: str
    args: Sequence[str] = ()
    timeout: float = TIMEOUT_SECS
    publish: bool = False
    writable: Sequence[str] = ()

    def check(self) -> None:
        if not os.path.isfile(self.path):
            raise UsageError(f"There is no file {self.path}.")
        if self.path.endswith(".ipynb"):
            raise UsageError(f"{self.path} is a notebook. Export it first: jupyter nbconvert --to script {self.path}")
        if not self.timeout > 0:
            raise UsageError(f"The timeout must be positive, not {self.timeout:g}.")
        if os.name != "posix":
            raise UsageError("Watching a script needs Linux or macOS.")
        for folder in self.writable:
            if not os.path.isdir(folder):
                raise UsageError(f"--writable takes a folder that exists, and {folder} is none.")
        if os.environ.get("WORLD_SIZE", "1") != os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1")):
            raise UsageError("A script can be watched on one machine only. Give torchrun --nnodes 1.")


def words_of(arguments: str | Sequence[Any]) -> list[str]:
    try:
        return shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    except ValueError as error:
        raise UsageError(f"Cannot split {arguments!r} into arguments. {error}.") from None


def is_spare_rank() -> bool:
    """Under torchrun, the first rank's command runs the script for all of them, and the others have nothing to do."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0"


class Launcher:
    """Runs scripts in one sandbox. A second run finds what the first has written."""

    def __init__(self, box: Sandbox) -> None:
        self.sandbox = box

    def run(self, script: Script, updates: int, *, auditing: bool, label: str = "", **more: Any) -> Run:
        """Raises `UsageError` if the script crashes, hangs or does not train."""
        box, folder = self.sandbox, tempfile.mkdtemp(dir=self.sandbox.layout.shared)
        orders = Orders(folder, script.publish, updates, auditing, **more)
        path = os.path.join(os.curdir, script.path) if script.path[0] == "-" else script.path
        command = [sys.executable, *map(box.inside, [path, *script.args])]
        inbox, log = Inbox(folder), Path(folder, "output")
        pth = {os.path.join(sysconfig.get_path("purelib"), "trainspec-watch.pth"): orders.pth_line()}
        with log.open("wb") as output, box.start(command, list(self._environments(orders)), output, pth) as keeper:
            try:
                _follow(keeper, inbox, script.timeout, label or script.path)
            except TimeoutError:
                raise UsageError(
                    f"{script.path} has not trained for {script.timeout:g} s, {inbox.progress()}. If it is only slow, "
                    f"raise --timeout.{self._quoted('It is at', inbox.stacks())}{self._ending(log, orders)}"
                ) from None
        has_crashed = bool(keeper.returncode) and not inbox.has_stopped()
        if box.is_full() or (has_crashed and os.strerror(errno.ENOSPC) in self._quoted("", log)):
            raise _no_space(self._quoted("It printed", log))
        began = [process.began.time for process in inbox.trainers() if process.began]
        if began or not has_crashed:
            downloads.keep(box.layout, before=min(began, default=math.inf))
        if has_crashed:
            code = keeper.returncode
            how = f"by signal {code - 128}" if code > 128 else f"with status {code}"
            raise UsageError(f"{script.path} ended {how}, {inbox.progress()}.{self._ending(log, orders)}")
        if not began:
            failures = [event for event in inbox.others() if isinstance(event, events.Unchecked)]
            raise UsageError(
                f"{script.path} ended without training: it took no gradient and made no update in PyTorch, Keras or "
                f"TensorFlow. If it needs arguments for that, give them after --. If it only builds a graph, name the "
                f"function that does, as FILE.py:FUNC.{''.join(f' {one.subject} {one.problem}' for one in failures)}"
                f"{self._ending(log, orders)}"
            )
        return self._collected(inbox, orders)

    def _collected(self, inbox: Inbox, orders: Orders) -> Run:
        others = [self._known(event) for event in (*inbox.others(), *evidence.of_processes(inbox))]
        ranks: dict[int, list[Run]] = {}
        for process in inbox.trainers():
            run = Run([self._known(event) for event in process.events], others)
            ranks.setdefault(process.began.rank if process.began else 0, []).append(run)
        first, *replicas = (runs[0] for runs in ranks.values())
        first.replicas, first.held_back = replicas, _held_back(orders)
        first.siblings = [run for runs in ranks.values() for run in runs[1:] if run.updates]
        return first

    def _ending(self, log: Path, orders: Orders) -> str:
        """The script's last lines, and how the watch may have caused them."""
        printed, held_back = self._quoted("It printed", log), _held_back(orders)
        return printed + self.sandbox.advice(printed) + (f"\n{held_back}" if held_back else "")

    def _environments(self, orders: Orders) -> Iterator[dict[str, str]]:
        shared = {**orders.environment(os.environ), "PYTHONUNBUFFERED": "1"}
        if not orders.publishes:
            programs.stand_in(orders.programs, orders.held_back)
            if not all(os.access(path, os.X_OK) for path in Path(orders.programs).iterdir()):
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

    def _known(self, event: Any) -> Any:
        """With its place as the user would write it."""
        if not getattr(event, "where", "").startswith(os.sep):
            return event
        where = os.path.normpath(self.sandbox.outside(event.where))
        relative = os.path.relpath(where)
        return event._replace(where=where if relative.startswith(os.pardir) else relative)

    def _quoted(self, title: str, path: Path | None) -> str:
        if path is None:
            return ""
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**15))
            text = self.sandbox.outside(file.read().decode(errors="replace"))
        text = re.sub(rf'  File "{re.escape(str(_INSIDE))}.*\n(    .*\n)*', "", text)
        lines = [line for line in text.splitlines() if line.strip(" ^~")]
        lines = lines[:_LAST_LINES] if path.suffix == ".stack" else lines[-_LAST_LINES:]
        return "".join([f"\n{title}:", *(f"\n  | {line[:300]}" for line in lines)]) if lines else ""


@contextlib.contextmanager
def launcher(script: Script) -> Iterator[Launcher]:
    try:
        with sandbox(script.path, script.args, script.writable) as box:
            yield Launcher(box)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise _no_space() from None


def _no_space(printed: str = "") -> UsageError:
    return UsageError(
        f"There is no space left in {tempfile.gettempdir()}, where the script's files and the watch's events go. "
        f"Set TMPDIR to a folder with more room.{printed}"
    )


def watch(script: Script, updates: int, **how: Any) -> Run:
    with launcher(script) as started:
        return started.run(script, updates, **how)


def _held_back(orders: Orders) -> str:
    log = Path(orders.held_back)
    uploads = list(dict.fromkeys(log.read_text("utf-8").splitlines())) if log.exists() else []
    return f"Held back, so that nothing is published: {listed(uploads)}. --publish lets it through." if uploads else ""


def _follow(keeper: subprocess.Popen[bytes], inbox: Inbox, timeout: float, label: str) -> None:
    began = shown = alive = time.monotonic()
    while True:
        has_ended, now = keeper.poll() is not None, time.monotonic()
        alive = now if inbox.read() else alive
        # Other processes that train may be about to finish too.
        if has_ended or (inbox.has_stopped() and (not inbox.unfinished() or now - alive > _STRAGGLER_SECS)):
            return
        if now - alive > timeout:
            raise TimeoutError
        if now - shown > _PROGRESS_SECS:
            shown = now
            print(f"trainspec: {label}, {now - began:.0f} s, {inbox.progress()}", file=sys.stderr, flush=True)
        time.sleep(_POLL_SECS)
