"""Writes one process's events, counts its updates, and ends the watch."""

from __future__ import annotations

import atexit
import collections
import contextlib
import faulthandler
import itertools
import math
import os
import pickle
import platform
import signal
import sys
import threading
import time
import traceback
from typing import Any, Callable, Iterator

from trainspec.watch.inside import events
from trainspec.watch.inside.orders import MOST_UPDATES, Orders
from trainspec.watch.inside.places import describe

# Between two gradients, so many passes of each kind are told, and after them one in so many.
_MOST_PASSES = 200
MOST_GRADIENTS = 2000
_WHOLE_WEIGHTS_EVERY = 8
# The first is early enough for a short script, and by the last a layer that starts at zero has moved.
_INSPECTED_UPDATES, _MOST_MODELS = (0, 4), 16


class Witness:
    """There is one, since observers share the numbers of events.

    Attributes:
        closing: What observers do when the watch is over, and when nothing can change the run any more.
        at_own_end: What to do if the script ends before the watch does.
        lap: That of the loader that gave the last batch since an update.
        awaiting: Keras' passes that were made for a gradient which is yet to be taken.
        loose_gradients: Those since Keras' last update, where it is not known which variables they are of.
        is_validating: Whether Keras says that it is.
        sees_regularizers: Whether a penalty that was not seen being made was not made.
        is_muted: Whether a model is being traced for export, which must hold nothing of ours.
        has_keras_optimizer: Whether the script has made one. If it has no optimizer, it updates by hand.
        has_begun: Whether this process has trained. A fork has not, whatever its parent did.
        weight_shapes: Those of the weights that are trained.
    """

    orders: Orders

    def __init__(self) -> None:
        self.updates = 0
        self.closing: list[Callable[[], object]] = []
        self.at_own_end: Callable[[], None] = lambda: None
        self.lap: events.Lap | None = None
        self.awaiting: list[int] = []
        self.loose_gradients: list[int] = []
        self.is_validating = self.is_muted = self.sees_regularizers = False
        self.is_over = self.has_keras_optimizer = self.has_begun = False
        self.training_threads: set[int] = set()
        self.weight_shapes: set[tuple[int, ...]] = set()
        self._checkpoints: set[int] = set()
        self._inspected, self._models = set(_INSPECTED_UPDATES), 0
        self.numbers = itertools.count(1)
        self._counts: collections.Counter[str] = collections.Counter()
        self._told: set[Any] = set()
        self._file: int | None = None
        self._since_save: collections.Counter[str] = collections.Counter()
        self._passes: collections.Counter[bool] = collections.Counter()
        self._gradients = 0
        self._saving_places: set[str] = set()
        self._lock = threading.Lock()

    def begin(self, orders: Orders) -> None:
        self.orders = orders
        self._report_stacks()
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self._file, self.has_begun, self._lock = None, False, threading.Lock()

    def _report_stacks(self) -> None:
        path = os.path.join(self.orders.events, f"{os.getpid()}.stack")
        faulthandler.register(signal.SIGUSR2, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND))

    @property
    def auditing(self) -> bool:
        return self.orders.auditing

    def is_at_seam(self, optimizer: str) -> bool:
        """Whether its next update is the first of the run, or the first after a checkpoint."""
        return not self._since_save[optimizer]

    @property
    def is_inspected(self) -> bool:
        """Whether this is one of the few steps in which each operation is looked at."""
        return self.updates in self._inspected

    def inspect_new_model(self, delay: int = 0) -> bool:
        """One of a later stage or fold has first steps of its own. Return False if there have been too many."""
        self._models += 1
        if self._models <= _MOST_MODELS:
            self._inspected.update(self.updates + later for later in (*_INSPECTED_UPDATES, delay))
        return self._models <= _MOST_MODELS

    def tell(self, event: Any) -> None:
        data = pickle.dumps(event, 4)
        try:
            if self._file is None:
                # With the time, since a process that calls exec keeps its id.
                path = os.path.join(self.orders.events, f"{os.getpid()}.{time.monotonic_ns()}.events")
                self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            # What came after a lost event would be misread. The missing end tells the command.
            with contextlib.suppress(OSError):
                os.write(2, f"trainspec cannot write its events: {error}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)

    def tell_once(self, event: Any) -> None:
        if event not in self._told:
            self._told.add(event)
            self.tell(event)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A fault in the watch must neither end the script nor go unsaid."""
        try:
            yield
        except Exception as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "trainspec" in frame.filename]
            place = f"{os.path.basename(ours[-1].filename)}:{ours[-1].lineno}"
            self.tell_once(events.Unchecked("The watch", f"failed in trainspec's {place}: {describe(error)}."))

    def muted(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self.is_muted = self.is_muted, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_muted = before

    def wants_pass(self, is_for_gradient: bool) -> bool:
        self._passes[is_for_gradient] += 1
        count = self._passes[is_for_gradient]
        return not self.is_over and (count < _MOST_PASSES or not count % _MOST_PASSES)

    def may_skim(self, update: events.Update) -> bool:
        """Whether a sample of the weights will do. Reading them all is the dearest part of an audit."""
        is_finite = all(math.isfinite(summary.sum()) for summary in update.gradients.values())
        return self.auditing and is_finite and self.updates % _WHOLE_WEIGHTS_EVERY > 0

    def took_gradient(self, where: str, loss: float | None, passes: list[int]) -> int:
        self._begin_training()
        number = next(self.numbers)
        self.tell(events.Gradient(number, where, loss, passes))
        self._passes.clear()
        self._gradients += 1
        if self._gradients >= MOST_GRADIENTS:
            self.finish(stopped=True)
        return number

    def updated(self, update: events.Update) -> None:
        self._begin_training()
        self.tell(update._replace(megabytes=_resident_megabytes()))
        self._counts[update.optimizer] += 1
        self._since_save[update.optimizer] += 1
        self.updates, self._gradients, self.lap = max(self._counts.values()), 0, None
        waiting = len(self._checkpoints) < self.orders.saves
        if self.updates >= (MOST_UPDATES if waiting else max(self._checkpoints, default=0) + self.orders.updates):
            self.finish(stopped=True)

    def saved(self, event: events.Saved) -> None:
        self.tell(event)
        self._since_save.clear()
        # The first may be of a best model, and another line's be the one that the script resumes from.
        if self.updates and self.orders.saves:
            if len(self._checkpoints) < self.orders.saves or event.where not in self._saving_places:
                self._checkpoints.add(self.updates)
            self._saving_places.add(event.where)

    def _begin_training(self) -> None:
        self.training_threads.add(threading.get_ident())
        if not self.has_begun:
            self.has_begun = True
            self._report_stacks()
            atexit.register(self.finish, stopped=False)  # Once more, so as to come before the libraries close down.
            self.tell(events.Began(*_rank_and_world(), time.time()))

    def finish(self, stopped: bool) -> None:
        """A stopped script runs no further line: an exception would let its `finally` save a half-trained model."""
        with self._lock:
            if not self.is_over and self.has_begun:
                self.is_over = True
                if not stopped:
                    self.at_own_end()
                for action in self.closing if self.auditing else ():
                    with self.guard():
                        action()
                self.tell(events.Finished(stopped, _versions()))
        while stopped:
            time.sleep(60)  # Other ranks may need this one until they are done. The keeper ends them all.


def _rank_and_world() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _resident_megabytes() -> float:
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return 0.0


def _versions() -> str:
    names = [name for name in ("torch", "lightning", "transformers", "tensorflow", "keras") if name in sys.modules]
    versions = [f"{name} {getattr(sys.modules[name], '__version__', '')}" for name in names]
    return ", ".join([*versions, f"Python {platform.python_version()}"])


witness = Witness()
