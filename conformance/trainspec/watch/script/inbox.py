"""Reads the events that a script's processes write."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import time
from pathlib import Path

from trainspec.watch.findings import counted
from trainspec.watch.inside.events import Began, Finished, Gradient, Update


@dataclasses.dataclass
class Process:
    """One process's events so far, and the bytes that they took."""

    pid: int
    events: list[object] = dataclasses.field(default_factory=list)
    size: int = 0
    updates: int = 0
    began: Began | None = None
    finished: Finished | None = None

    def add(self, event: object) -> None:
        self.events.append(event)
        self.updates += isinstance(event, Update)
        if isinstance(event, Began):
            self.began = event
        if isinstance(event, Finished):
            self.finished = event


class Inbox:
    """The events of each process, as far as they have been written."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._processes: dict[Path, Process] = {}

    def read(self) -> bool:
        """Whether there has been training since the last time."""
        has_trained = False
        for path in self._folder.glob("*.events"):
            process = self._processes.setdefault(path, Process(int(path.name.partition(".")[0])))
            with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
                file.seek(process.size)
                while True:
                    event = pickle.load(file)
                    process.size = file.tell()
                    process.add(event)
                    has_trained = has_trained or isinstance(event, (Gradient, Update))
        return has_trained

    def trainers(self) -> list[Process]:
        """The processes that have trained, by rank. Of several with one rank, the one that came furthest is first."""
        began = [(process.began.rank, process) for process in self._processes.values() if process.began]
        return [process for _, process in sorted(began, key=lambda pair: (pair[0], -pair[1].updates, -pair[1].size))]

    def has_stopped(self) -> bool:
        """Whether the watch has stopped all ranks."""
        ranks = [one.began for one in self.trainers() if one.began and one.finished and one.finished.stopped]
        return bool(ranks) and len({began.rank for began in ranks}) >= ranks[0].world

    def unfinished(self) -> list[Process]:
        """Those that have made updates, and have not told what is known only at the end."""
        return [process for process in self.trainers() if process.updates and not process.finished]

    def others(self) -> list[object]:
        return [event for process in self._processes.values() if not process.began for event in process.events]

    def progress(self) -> str:
        updates = sum(process.updates for process in self.trainers()[:1])
        return f"after {counted(updates, 'update')}" if updates else "before its first update"

    def stacks(self) -> Path | None:
        """Has a process that trains, or else the first, write where it is."""
        paths = [self._folder / f"{process.pid}.stack" for process in self.trainers() if not process.finished]
        for path in paths or sorted(self._folder.glob("*.stack"), key=lambda path: path.stat().st_mtime_ns)[:1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(path.stem), signal.SIGUSR2)
                time.sleep(0.5)
                return path
        return None
