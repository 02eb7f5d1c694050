"""Reads the events that a script's processes write."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import time
from pathlib import Path
from typing import Callable, Iterator

from trainspec.watch import debug
from trainspec.watch.events import Alive, Crashed, Event, Finished, Gradient, Remark, Started, Unchecked, Update
from trainspec.watch.findings import counted

_NOT_STARTED = Started(rank=0, world=1, time=0.0)


@dataclasses.dataclass
class Process:
    """One process's events so far, and the bytes that they took."""

    pid: int
    events: list[Event] = dataclasses.field(default_factory=list)
    size: int = 0
    updates: int = 0
    unwatched: int = 0  # The count of updates when it last trained unwatched.
    started: Started = _NOT_STARTED
    finished: Finished | None = None

    def add(self, event: Event) -> None:
        debug.log_event(f"process {self.pid}", event)
        self.events.append(event)
        if isinstance(event, Update):
            self.updates += 1
        elif isinstance(event, Alive):
            self.unwatched = event.updates
        elif isinstance(event, Started):
            self.started = event
        elif isinstance(event, Finished):
            self.finished = event


class Reader:
    """The events of each process, as far as they have been written. Each goes through `localise`."""

    def __init__(self, folder: str, localise: Callable[[Event], Event]) -> None:
        self._folder, self._localise = Path(folder), localise
        self._processes: dict[Path, Process] = {}
        self._size = 0

    def has_grown(self) -> bool:
        """Whether events have been written since the last call of this."""
        with os.scandir(self._folder) as entries:
            before, self._size = self._size, sum(one.stat().st_size for one in entries if one.name.endswith(".events"))
        return self._size > before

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
                    process.add(self._localise(event))
                    has_trained = has_trained or isinstance(event, (Gradient, Update, Alive))
        return has_trained

    def trainers(self) -> list[Process]:
        """The processes that have trained, by rank. Of several with one rank, the one that came furthest is first."""
        started = [process for process in self._processes.values() if process.started is not _NOT_STARTED]
        return sorted(started, key=lambda process: (process.started.rank, -process.updates, -process.size))

    def events(self) -> Iterator[Event]:
        """Those of the processes that trained come first."""
        yield from (event for process in self.trainers() for event in process.events)
        yield from self.others()

    def others(self) -> list[Event]:
        return [event for one in self._processes.values() if one.started is _NOT_STARTED for event in one.events]

    def has_stopped(self) -> bool:
        """Whether the watch has stopped all ranks."""
        stopped = [one.started for one in self.trainers() if one.finished and one.finished.stopped]
        return bool(stopped) and len({one.rank for one in stopped}) >= stopped[0].world

    def is_waiting(self) -> bool:
        """Whether a process has made updates, and has yet to emit what is known only at the end."""
        return any(process.updates and not process.finished for process in self.trainers())

    def missing_evidence(self) -> Iterator[Unchecked | Remark]:
        """A run with a gap does not pass."""
        trainers = self.trainers()
        for process in trainers:
            # One that only took gradients beside the training, as to measure something, has nothing more to emit.
            if not process.finished and (process.updates or process is trainers[0]):
                problem = f"was killed, replaced or left waiting after {counted(process.updates, 'update')}"
                yield Unchecked("A process that trained", f"{problem}, before the watch could finish.")
        world = trainers[0].started.world
        missing = world - len({process.started.rank for process in trainers})
        if missing > 0:
            yield Unchecked("The watch", f"saw no training on {missing} of {world} ranks.")
        for event in self.events():
            if isinstance(event, Crashed) and self.has_stopped():
                yield Remark(f"{event.subject} crashed, and the training went on: {event.cause}.")
            elif isinstance(event, Crashed):
                yield Unchecked(event.subject, f"crashed, which may have cut the training short: {event.cause}.")

    def progress(self) -> str:
        updates = sum(max(process.updates, process.unwatched) for process in self.trainers()[:1])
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
