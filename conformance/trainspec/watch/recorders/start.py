"""Sets up the watch in a new Python process. To add a framework, write its recorder and give it a row here."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from trainspec.watch.recorders import processes, renames, saves, seeds
from trainspec.watch.recorders.config import received
from trainspec.watch.recorders.publishing import libraries, requests
from trainspec.watch.recorders.watcher import Watcher
from trainspec.watch.recorders.writer import EventWriter

if TYPE_CHECKING:
    from typing import Protocol

    class Recorder(Protocol):
        """A module that patches a library, and emits events through the watcher. It must change no number."""

        def install(self, watcher: Watcher) -> None: ...


# Each is installed once the script has imported its library.
_RECORDERS = {
    "torch": "pytorch.recorder",
    "tensorflow": "tf.recorder",
    "keras": "keras.recorder",
    "numpy.random": "rng",
}


def start() -> None:
    config = received()
    watcher = Watcher(config, EventWriter(config.events).emit)
    watcher.report_stacks()
    os.register_at_fork(after_in_child=watcher.forked)
    sys.dont_write_bytecode = True
    processes.watch_children(watcher)
    processes.watch_endings(watcher)
    renames.install()
    if not config.auditing:
        seeds.Seeds(watcher)
    if config.saves:
        saves.Saves(watcher)
    if not config.publishes:
        requests.install(watcher)
        libraries.install(watcher)
    for library, name in _RECORDERS.items():
        watcher.when_imported(library, functools.partial(_install, watcher, name))
    # Every optimizer imports it. A module that is waited for loads faster, without garbage collection.
    watcher.when_imported("torch._dynamo", lambda _: None)


def _install(watcher: Watcher, name: str, library: ModuleType) -> None:
    if library.__name__ == "keras" and not getattr(library, "__version__", "").startswith("3"):
        return  # Its tapes and sessions are still seen.
    with watcher.guard():
        recorder: Recorder = importlib.import_module(f"{__package__}.{name}")
        recorder.install(watcher)
