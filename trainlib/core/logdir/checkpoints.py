"""The checkpoints in one logdir: which to resume from, which to keep, and the state file that lists them."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import os
import re
import time
import warnings
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.logdir import files, notes, stored
from trainlib.core.logdir.lock import Lock
from trainlib.core.logdir.stored import STATE, Stored, basename_of, stem_of, step_of

BASENAME = "model.ckpt"
_DAMAGED = "damaged"
_STATES = "handlers"
# A checkpoint is written here when it is to replace one of the same step, which may be the only one.
_SPARE = ".trainlib-spare"
_WHOLE = "whole"
# Release 0.1.0 kept that spare among the checkpoints.
_LISTED_SPARE = "model.ckpt.spare"
# What TensorFlow's saver leaves when it is killed.
_UNFINISHED = re.compile(
    r"(?P<basename>.+?)-\d+((\.index|\.meta|\.data)?(-\d{5}-of-\d{5})?\.(tmp[0-9a-f]{32}|tempstate\d+)|_temp(_[0-9a-f]{32})?)"
    rf"|(checkpoint|graph\.pbtxt)\.tmp[0-9a-f]{{32}}|.*{re.escape(files.UNFINISHED)}"
)


class Listed(NamedTuple):
    """A checkpoint in the state file, with all that a save needs of it, so that a long list costs little."""

    path: str
    basename: str
    written_at: float
    line: str


class Checkpoints:
    """Finds, lists and prunes TensorFlow's own checkpoints, in an order that survives a kill at any moment.

    They are known by their name inside the logdir, never by a stored path, so a logdir can be moved or copied.
    Only those that were there at the start, or that this process wrote, are ever deleted.

    Args:
        logdir: The directory.
        limits: How many to keep of `BASENAME`, and of each other base name that this process writes. 0 means all.
        preserve_every_secs: One checkpoint of each such period is kept for good.
        shared: Whether another saver of this process is known to write `BASENAME` too.
    """

    def __init__(
        self, logdir: str, limits: Mapping[str, int], preserve_every_secs: float = math.inf, shared: bool = False
    ) -> None:
        self.logdir, self._shared = logdir, shared
        self._limits = {**limits, _LISTED_SPARE: 0}
        self._preserve_every_secs = preserve_every_secs
        self._listed: dict[str, Listed] = {}  # By stem, oldest first.
        self._damaged: dict[str, list[str]] = {}
        self._half_merged: list[Stored] = []
        self._last_preserved = time.time()
        self._state: bytes | None = None
        self._lock: Lock | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the logdir against any other run."""
        self._lock = Lock(self.logdir)
        try:
            self._lock.hold()
            self.finish_replacing()
            yield
        finally:
            self._lock.release()

    def newest(self) -> str | None:
        """The path to resume from, or None for a fresh start. Raises rather than start afresh over old work."""
        on_disk, names = stored.scan(self.logdir), files.list_names(self.logdir)
        merging = {name.rpartition("_temp")[0] for name in names if _UNFINISHED.fullmatch(name)} & on_disk.keys()
        self._half_merged = [on_disk.pop(stem) for stem in merging if self._is_half_merged(on_disk[stem])]
        self._state = files.read(self._path(STATE)) if STATE in names else None
        state = stored.parse_state(self._state)
        retired, counted = self._history(state, on_disk)
        self._listed, self._damaged = {}, {STATE: [self._path(STATE)]} if self._state and state is None else {}
        if state is not None and not on_disk.get(stem_of(state.model_checkpoint_path), Stored("", "")).was_finished:
            # It points at a model elsewhere: an old way to warm-start, or to go back to the best one.
            path = os.path.join(self.logdir, state.model_checkpoint_path)
            elsewhere = stored.scan(os.path.dirname(path)).get(stem_of(path))
            if elsewhere and stored.damage_in(elsewhere) is None:
                return str(path)
        faults: dict[str, str] = {}
        for stem in [*counted[-1:], *sorted(retired + counted[:-1], key=step_of, reverse=True)]:
            checkpoint = on_disk.get(stem, Stored(self.logdir, stem))
            damage = stored.damage_in(checkpoint)
            if damage is None:
                if faults:
                    warnings.warn(f"Resuming from {self._path(stem)}. Damaged: {_in_words(faults)}", stacklevel=2)
                whole = [on_disk[other] for other in counted if other in on_disk and other not in faults]
                self._list([*whole, checkpoint])
                return self._path(checkpoint.name)
            faults[stem], self._damaged[stem] = damage, checkpoint.paths
        if not faults:
            return None
        raise tf.errors.DataLossError(
            None,
            None,
            f"No checkpoint in {self.logdir} can be read: {_in_words(faults)}. Nothing has been changed. "
            "Restore the files, or train in an empty directory.",
        )

    def _is_half_merged(self, checkpoint: Stored) -> bool:
        """A sharded saver writes its index in place, and only then removes its folder and writes the graph."""
        is_new = basename_of(checkpoint.stem) in self._limits and ".meta" not in checkpoint.suffixes
        return is_new and stored.damage_in(checkpoint) is not None

    def states_with(self, checkpoint: str) -> dict[str, Any]:
        """The handlers' states that were saved with a checkpoint."""
        return notes.read(self._states_path(step_of(checkpoint)), "states", dict)

    def listed(self, basename: str) -> list[Listed]:
        return [entry for entry in self._listed.values() if entry.basename == basename]

    def lists(self, path: str) -> bool:
        entry = self._listed.get(os.path.basename(path)) or self._listed.get(stem_of(path))
        return entry is not None and entry.path == path

    def holds(self, step: int) -> bool:
        """Whether the newest checkpoint is of this step, and is still there."""
        stem = next(reversed(list(self._listed)), "")
        return basename_of(stem) == BASENAME and step_of(stem) == step and files.gfile.exists(self._path(STATE))

    def tidy(self) -> None:
        """Once the run has resumed: set aside what `newest` passed over, and repair what a killed save left."""
        for name, paths in self._damaged.items():
            folders = (self._path(_DAMAGED, f"{name}.{number}") for number in itertools.count(1))
            if paths:
                files.move_into(next(folder for folder in folders if not files.gfile.exists(folder)), paths)
        for checkpoint in self._half_merged:
            _remove(checkpoint)
        self._damaged, self._half_merged = {}, []
        self.clear_leftovers()

    def clear_leftovers(self) -> None:
        for file in files.list_names(self.logdir):
            unfinished = _UNFINISHED.fullmatch(file)
            if unfinished and unfinished["basename"] in (None, *self._limits):
                files.remove(self._path(file))
        for stem, checkpoint in stored.scan(self.logdir).items():
            ours = basename_of(stem) in self._limits and basename_of(stem) != stem
            if ours and not (checkpoint.was_finished or stem in self._listed):
                _remove(checkpoint)

    def finish_replacing(self) -> None:
        """Move a spare that was written whole into its place. This can be repeated after a kill at any point."""
        with files.writing(self.logdir):
            if files.gfile.exists(self._path(_SPARE, _WHOLE)):
                for checkpoint in stored.scan(self._path(_SPARE)).values():
                    files.flush_to_disk(checkpoint.paths)
                    files.move_into(self.logdir, checkpoint.paths)
            files.remove(self._path(_SPARE))

    def save(self, step: int, write: Callable[[str], str], states: Mapping[str, Any], others: Sequence[str]) -> str:
        """Call `write(path up to the step)`, which returns the checkpoint's path.

        `others` are the names that other savers of this process have written here.
        """
        if self._lock:
            self._lock.hold()  # The logdir may have been removed.
        # First, so that no whole checkpoint lacks them. Without any, those of a run that was killed here must go.
        if states:
            notes.write(self._states_path(step), "states", states)
        else:
            files.remove(self._states_path(step))
        replacing = self.holds(step)
        folder = self._path(_SPARE) if replacing else self.logdir
        try:
            files.gfile.makedirs(folder)
            name = os.path.basename(write(os.path.join(folder, BASENAME)))
            if replacing:
                files.write_atomically(self._path(_SPARE, _WHOLE), "")
        except Exception:
            with contextlib.suppress(tf.errors.OpError):
                files.remove(self._path(_SPARE))
                self.clear_leftovers()
            raise
        if replacing:
            self.finish_replacing()
        self.record([*others, name])
        return self._path(name)

    def record(self, names: Sequence[str] = ()) -> None:
        """Add checkpoints to the list, and drop the oldest. Each is listed until it is gone, so none is orphaned."""
        state = files.read(self._path(STATE)) if files.gfile.exists(self._path(STATE)) else None
        undisturbed = state == self._state
        if not (undisturbed or self._shared):
            self._warn_of_another_writer(stored.parse_state(state), names)
        if undisturbed and len(names) == 1 and not self._limits[BASENAME]:
            # Nothing is pruned, so the directory, which only grows, need not be read.
            self._add(names[0], time.time())
            self._write_state()
            return
        on_disk = stored.scan(self.logdir)
        self._listed = {stem: entry for stem, entry in self._listed.items() if stem in on_disk}
        self._list(on_disk[stem] for stem in map(stem_of, names) if stem in on_disk)
        if not self._listed:
            return
        self._write_state()
        *older, newest = self._listed
        own = [stem for stem, entry in self._listed.items() if entry.basename == BASENAME]
        expired = own[: -self._limits[BASENAME]]
        spares = [stem for stem in older if self._listed[stem].basename == _LISTED_SPARE]
        if expired or spares:
            files.flush_to_disk(on_disk[newest].paths)
            for stem in spares + expired:
                entry = self._listed.pop(stem)
                if stem in spares or not self._preserve(entry):
                    _remove(on_disk[stem])
                    files.remove(self._states_path(step_of(stem)))
            self._write_state()

    def _warn_of_another_writer(self, state: _tf.CheckpointState | None, ours: Sequence[str]) -> None:
        stem = stem_of(state.model_checkpoint_path) if state else ""
        if basename_of(stem) == BASENAME and stem not in {*self._listed, *map(stem_of, ours)}:
            warnings.warn(
                f"Something else has written {self._path(stem)}. It is kept, but the next start resumes from this "
                "run's checkpoints. Give each run a logdir of its own.",
                stacklevel=2,
            )

    def _list(self, checkpoints: Iterable[Stored]) -> None:
        for checkpoint in checkpoints:
            self._add(checkpoint.name, stored.written_at(checkpoint.paths[0]))

    def _add(self, name: str, written_at: float) -> None:
        stem, line = stem_of(name), stored.state_line("all_model_checkpoint_paths", name)
        self._listed.pop(stem, None)
        self._listed[stem] = Listed(self._path(name), basename_of(stem), written_at, line)

    def _preserve(self, entry: Listed) -> bool:
        """Whether this checkpoint is the first of a new period, which then starts with it."""
        if entry.written_at < self._last_preserved + self._preserve_every_secs:
            return False
        self._last_preserved = entry.written_at
        return True

    def _history(self, state: _tf.CheckpointState | None, on_disk: Mapping[str, Stored]) -> tuple[list[str], list[str]]:
        """The checkpoints that are kept for good, and those that count toward the limit, oldest first."""
        paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []
        listed = list(reversed(list(dict.fromkeys(map(stem_of, reversed(paths))))))
        basenames = {*self._limits, *map(basename_of, listed)}
        candidates = sorted(on_disk.keys() - set(listed), key=step_of)
        unlisted = [stem for stem in candidates if on_disk[stem].was_finished and basename_of(stem) in basenames]
        newer = []
        if state is not None and state.model_checkpoint_path in state.all_model_checkpoint_paths:
            self._last_preserved = state.last_preserved_timestamp or self._last_preserved
            # A kill can fall between a save and the state file.
            listed_at = stored.written_at(self._path(STATE))
            later = [stem for stem in unlisted if step_of(stem) >= step_of(listed[-1])]
            newer = [stem for stem in later if stored.written_at(on_disk[stem].paths[0]) >= listed_at]
            # Each saver rewrites the state file with its own checkpoints alone.
            basenames -= set(map(basename_of, listed))
        elif unlisted or (state is None and self._state is not None):
            warnings.warn(f"{self._path(STATE)} is missing or damaged. Going by the files there.", stacklevel=3)
        forgotten = set(newer)
        for basename in basenames:
            named = [stem for stem in unlisted if basename_of(stem) == basename]
            forgotten.update(named[-self._limits.get(basename, 0) :])
        older = sorted(forgotten - set(newer), key=step_of)
        return [stem for stem in unlisted if stem not in forgotten], [*older, *listed, *newer]

    def _write_state(self) -> None:
        listed = list(self._listed.values())
        first = stored.state_line("model_checkpoint_path", os.path.basename(listed[-1].path))
        lines = "".join([entry.line for entry in listed])
        self._state = f"{first}{lines}last_preserved_timestamp: {self._last_preserved!r}\n".encode()
        files.write_atomically(self._path(STATE), self._state)

    def _states_path(self, step: int) -> str:
        return self._path(_STATES, f"{step}.json")

    def _path(self, *names: str) -> str:
        return os.path.join(self.logdir, *names)


class Saving(abc.ABC):
    """Writes one model's checkpoints into one folder."""

    checkpoints: Checkpoints
    # Whether another saver of this process writes there too.
    has_other_writers = False

    def take_over(self) -> None:
        """Once the run has resumed."""
        with files.writing(self.checkpoints.logdir):
            self.checkpoints.tidy()

    def prepare(self) -> None:
        """Once, before the first save."""
        self._non_finite_at_start = self._unsound()

    def save(self, step: int, states: Mapping[str, Any]) -> str | None:
        """Save with the handlers' states, and return the path. A model that has turned non-finite is not saved."""
        non_finite = sorted(self._unsound() - self._non_finite_at_start)
        if non_finite:
            warnings.warn(f"Step {step} is not saved: inf or nan in {', '.join(non_finite)}.", stacklevel=2)
            return None
        with files.writing(self.checkpoints.logdir):
            return self._write(step, states)

    @abc.abstractmethod
    def _unsound(self) -> set[str]:
        """The names of the variables that fail `is_saveable`."""

    @abc.abstractmethod
    def _write(self, step: int, states: Mapping[str, Any]) -> str: ...


def is_saveable(variable: tf.Variable) -> Any:
    """Whether a floating variable is fit to save. An untrained scalar may be infinite, as a best-so-far is."""
    value = tf.convert_to_tensor(variable)
    may_be_infinite = not variable.trainable and variable.shape.ndims == 0
    return tf.equal(value, value) if may_be_infinite else tf.reduce_all(tf.is_finite(value))


def _remove(checkpoint: Stored) -> None:
    for path in checkpoint.paths:
        files.remove(path)


def _in_words(faults: Mapping[str, str]) -> str:
    return "; ".join(f"{stem} ({damage})" for stem, damage in faults.items())
