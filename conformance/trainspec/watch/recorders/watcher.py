"""What a process's recorders share: it takes their events, counts the updates, and ends the watch."""

from __future__ import annotations

import atexit
import collections
import faulthandler
import functools
import itertools
import math
import mmap
import os
import platform
import signal
import sys
import threading
import time
from typing import Callable, Hashable, TypeVar, cast

from trainspec.watch import events
from trainspec.watch.recorders.config import COMPARISON, Config
from trainspec.watch.recorders.pacing.pace import Pace
from trainspec.watch.recorders.patching import Original, Patcher

_Part = TypeVar("_Part")
# Between two gradients, so many forward calls of each kind are emitted, and after them one in so many.
_MOST_FORWARDS = 200
_MOST_GRADIENTS = 2000
_WHOLE_WEIGHTS_EVERY = 8
_SETTLING_SECS = 2.0
# The first is early enough for a short script. By the second, a layer that starts at zero has moved, and by the last,
# a policy has left its reference.
_INSPECTED_UPDATES, _MOST_MODELS = (0, 4, 16), 16


class Watcher(Patcher):
    """`start.py` makes one, and hands it to each recorder."""

    def __init__(self, config: Config, emit: Callable[[events.Event], None]) -> None:
        super().__init__(emit, config.debug)
        self.config, self.auditing = config, config.auditing
        self.pace = Pace(config, emit)
        self.updates = self._gradients = self._models = 0
        self.numbers = itertools.count(1)
        self.closing: list[Callable[[], object]] = []  # For when an audit is over, and nothing can change the run.
        self.at_own_end: list[Callable[[], object]] = []  # For a script that ends before the watch does.
        self.at_any_end: list[Callable[[], object]] = []
        self.after_save: list[Callable[[], object]] = []
        self.epoch: events.Epoch | None = None  # That of the loader that gave the last batch since an update.
        self.awaiting: list[int] = []  # Keras' forward calls whose gradient is yet to be taken.
        self.loose_gradients: list[int] = []  # Those since Keras' last update, whose variables are not known.
        self.is_validating = False  # As Keras says.
        self.is_muted = False  # While a model is traced for export, which must hold nothing of ours.
        self.has_keras_optimizer = False  # A script that has no optimizer updates by hand.
        self.has_trained = False  # A fork has not, whatever its parent did.
        self.is_over = self.has_crashed = False
        self.training_threads: set[int] = set()
        self.weight_shapes: set[tuple[int, ...]] = set()  # Of the weights that are trained.
        self._parts: dict[object, object] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self._optimizer_names: dict[Hashable, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._forwards: collections.Counter[bool] = collections.Counter()
        self._inspected = set(_INSPECTED_UPDATES)
        self._skipped: collections.Counter[str] = collections.Counter()  # By optimizer, since its last event.
        self._last_skipped = 0  # No gradient up to this number belongs to a watched update.
        self._saves_in_background = False
        self._lock = threading.Lock()

    def shared(self, part: Callable[[Watcher], _Part]) -> _Part:
        """The one instance of a class that several frameworks' recorders use, made when it is first asked for."""
        if part not in self._parts:
            self._parts[part] = part(self)
        return cast(_Part, self._parts[part])

    def forked(self) -> None:
        self.has_trained, self._lock = False, threading.Lock()

    def report_stacks(self) -> None:
        path = os.path.join(self.config.events, f"{os.getpid()}.stack")
        faulthandler.register(signal.SIGUSR2, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND))

    def muted(self, function: Original, *args: object, **kwargs: object) -> object:
        before, self.is_muted = self.is_muted, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_muted = before

    def unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} {self._names[name]}"

    def optimizer_name(self, kind: str, weights: Hashable) -> str:
        """An optimizer that is made anew for the same weights keeps its name."""
        if weights not in self._optimizer_names:
            self._optimizer_names[weights] = self.unique(kind)
        return self._optimizer_names[weights]

    @property
    def is_inspected(self) -> bool:
        """Whether this is one of the few steps in which an audit looks at each operation."""
        return self.auditing and self.updates in self._inspected

    def inspect_next_step(self) -> None:
        self._inspected.add(self.updates + 1)

    def inspect_new_model(self, delay: int = 0) -> bool:
        """A model of a later stage or fold has first steps of its own. Return False if there have been too many."""
        self._models += 1
        if self._models > _MOST_MODELS:
            self.emit_once(events.Remark(f"Only the operations of the first {_MOST_MODELS} models were looked at."))
            return False
        self._inspected.update(self.updates + later for later in (*_INSPECTED_UPDATES, delay))
        return True

    def wants_forward(self, is_for_gradient: bool) -> bool:
        self.pace.see_call(is_for_gradient)
        if self.pace.is_overdue and self.has_trained and not self.is_over:
            self.finish(stopped=True)
        self._forwards[is_for_gradient] += 1
        count = self._forwards[is_for_gradient]
        is_compared = self.config.purpose == COMPARISON and not is_for_gradient  # All of a validation is.
        is_wanted = is_compared or count < _MOST_FORWARDS or not count % _MOST_FORWARDS
        return is_wanted and not (self.is_over or self.pace.is_skipping)

    def may_skim(self, update: events.Update) -> bool:
        """Whether a sample of the weights will do. Reading them all is the dearest part of an audit."""
        is_finite = all(math.isfinite(summary.sum()) for summary in update.gradients.values())
        return self.auditing and is_finite and self.updates % _WHOLE_WEIGHTS_EVERY > 0

    def took_gradient(self, where: str, loss: float | None, forwards: list[int]) -> int:
        """Emit it, as going through these forward calls and the awaiting ones. Return its number."""
        self._begin_training()
        number, forwards, self.awaiting = next(self.numbers), [*forwards, *self.awaiting], []
        if self.pace.is_skipping:
            self._last_skipped = number
        else:
            self.emit(events.Gradient(number, where, loss, forwards))
        self._forwards.clear()
        self._gradients += 1
        if self._gradients >= _MOST_GRADIENTS:
            self.finish(stopped=True)
        return number

    def updated(self, update: events.Update) -> None:
        self._begin_training()
        if self.pace.is_skipping:
            self.skipped(update.optimizer)
            return
        sources = [number for number in update.sources if number > self._last_skipped]
        skipped = self._skipped.pop(update.optimizer, 0)
        self.emit(update._replace(sources=sources, skipped=skipped, megabytes=_resident_megabytes()))
        self._count(update.optimizer)

    def skipped(self, optimizer: str) -> None:
        """It made an update that was not watched."""
        self._skipped[optimizer] += 1
        self._last_skipped = next(self.numbers)
        self._forwards.clear()
        self._count(optimizer)

    def _count(self, optimizer: str) -> None:
        self._counts[optimizer] += 1
        self.updates, self._gradients, epoch, self.epoch = max(self._counts.values()), 0, self.epoch, None
        if not self.pace.goes_on_after(optimizer, self.updates, epoch):
            self.finish(stopped=True)
        if self.config.saves and os.path.exists(self.config.saved_by_child) and not self.pace.rank:
            os.unlink(self.config.saved_by_child)
            self._saves_in_background = True
            self.saved(events.Saved(""))

    def saved(self, event: events.Saved) -> None:
        if self.updates and not self.has_trained:
            open(self.config.saved_by_child, "w").close()
            return
        self.emit(event)
        self.pace.progress.see_save(event.where)
        self.pace.watch_again()
        self._saves_in_background |= threading.current_thread() is not threading.main_thread()
        for action in self.after_save:
            action()

    def _begin_training(self) -> None:
        self.training_threads.add(threading.get_ident())
        if not self.has_trained:
            self.has_trained = True
            self.report_stacks()
            atexit.register(self.finish, stopped=False)  # Once more, so as to come before the libraries close down.
            self.pace.rank, self.pace.world = _rank_and_world()
            self.emit(events.Started(self.pace.rank, self.pace.world, time.time(), _arguments(self.config)))

    def finish(self, stopped: bool) -> None:
        """A stopped script runs no further line: an exception would let its `finally` save a half-trained model."""
        with self._lock:
            if not self.is_over and self.has_trained:
                self.is_over = True
                actions = [*self.at_any_end, *([] if stopped else self.at_own_end)]
                if self.auditing:
                    actions += self.closing
                for action in actions:
                    with self.guard():
                        action()
                if stopped and self._saves_in_background:
                    time.sleep(_SETTLING_SECS)  # Or the kill would leave a file half written.
                self.emit(events.Finished(stopped, _versions(), max(self._skipped.values(), default=0)))
        while stopped:
            time.sleep(60)  # Other ranks may need this one until they are done. The supervisor ends them all.


def _rank_and_world() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _arguments(config: Config) -> tuple[str, ...]:
    if not config.setting_words:
        return ()
    variables = {text for name, value in os.environ.items() for text in (value, f"{name}={value}")}
    return (*sys.argv, *sorted(variables.intersection(config.setting_words)))


def _resident_megabytes() -> float:
    try:
        return int(os.pread(_memory_file(os.getpid()), 100, 0).split()[1]) * mmap.PAGESIZE / 1e6
    except OSError:
        return 0.0


@functools.lru_cache(maxsize=None)
def _memory_file(_pid: int) -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


def _versions() -> str:
    names = [name for name in ("torch", "lightning", "transformers", "tensorflow", "keras") if name in sys.modules]
    versions = [f"{name} {getattr(sys.modules[name], '__version__', '')}" for name in names]
    return ", ".join([*versions, f"Python {platform.python_version()}"])
