"""The checkpoints in one logdir: which to resume from, saving, and which to keep."""

from __future__ import annotations

import contextlib
import os
import re
import time
import warnings
from typing import Any, Iterable, Mapping

import tensorflow.compat.v1 as tf
from google.protobuf import text_format

from trainlib import _tf, files, restore
from trainlib.files import gfile
from trainlib.graphs import private_key

_BASENAME = "model.ckpt"
# Stands in for a checkpoint while that is being replaced by another of the same step.
_SPARE = "model.ckpt.spare"
_STATE = "checkpoint"
_PART = re.compile(r"(?P<name>.+)\.(index|meta|data-\d{5}-of-\d{5})")
_NUMBERED = re.compile(r"(?P<basename>.+)-(?P<step>\d+)")
# What TensorFlow's saver leaves when it is killed.
_UNFINISHED_SAVE = re.compile(
    r"(?P<basename>.+)-\d+(\.(index|meta|data-\d{5}-of-\d{5})(\.tmp[0-9a-f]{32}|\.tempstate\d+)?|_temp(_[0-9a-f]{32})?)"
)
_UNFINISHED_TEXT = re.compile(r"(checkpoint|graph\.pbtxt)\.tmp[0-9a-f]{32}")


def step_of(name: str) -> int:
    numbered = _NUMBERED.fullmatch(name)
    return int(numbered["step"]) if numbered else 0


def _basename_of(name: str) -> str:
    numbered = _NUMBERED.fullmatch(name)
    return numbered["basename"] if numbered else name


class Checkpoints:
    """Saves and finds TensorFlow's own checkpoints, in an order that survives a kill at any moment.

    Checkpoints are known by their name inside the logdir, never by a stored path, so a logdir can be moved or
    copied. Create this before the graph is finalized.

    Args:
        logdir: The directory.
        scaffold: Its saver writes the checkpoints, and says how many to keep.
        saver_hooks: The user's `CheckpointSaverHook`s, which may write here too.
        keep: How many to keep, whatever the saver says.
    """

    def __init__(self, logdir: str, scaffold: Any, saver_hooks: Iterable[Any] = (), keep: int | None = None) -> None:
        self.logdir = logdir
        self._scaffold = scaffold
        self._saver_hooks = list(saver_hooks)
        self._keep = keep
        self._soundness = soundness_checks()
        self._never_sound: set[str] = set()
        self._names: list[str] = []  # Oldest first.
        self._last_preserved = time.time()
        self._meta_graph = b""

    def newest(self) -> str | None:
        """The path to resume from, or None for a fresh start. Raises rather than start afresh over old work."""
        state = self._read_state()
        retired, self._names = self._history(state)
        damaged: dict[str, str] = {}
        for name in [*self._names[-1:], *sorted(retired + self._names[:-1], key=step_of, reverse=True)]:
            damage = restore.damage_in(self._path(name))
            if damage is None:
                restore.check_fit(self._path(name), self._scaffold.saver)
                if damaged:
                    warnings.warn(f"Resuming from {self._path(name)}. Damaged: {_list(damaged)}", stacklevel=2)
                # The damaged ones become the oldest, so that they go first.
                self._names.sort(key=lambda other: other not in damaged)
                self._make_newest(name)
                self._share_history()
                return self._path(name)
            damaged[name] = damage
        if not damaged:
            return None
        if not self._on_disk() and restore.damage_in(state.model_checkpoint_path) is None:
            # A state file on its own, pointing at a model elsewhere: an old way to warm-start.
            self._names = []
            restore.check_fit(state.model_checkpoint_path, self._scaffold.saver)
            return str(state.model_checkpoint_path)
        raise tf.errors.DataLossError(
            None,
            None,
            f"No checkpoint in {self.logdir} can be read: {_list(damaged)}. Nothing has been changed. "
            "Restore the files, or train in an empty directory.",
        )

    def holds(self, step: int) -> bool:
        return self._names[-1:] == [f"{_BASENAME}-{step}"]

    def prepare_to_save(self, session: _tf.Session) -> None:
        """Mend what an interrupted save left behind, and write the graph."""
        self._never_sound = self._unsound(session)
        graph = session.graph.as_graph_def(add_shapes=True)
        with files.writing(self.logdir):
            gfile.makedirs(self.logdir)
            self.clear_leftovers()
            if self._names:
                self._record(self._names[-1])
            # str() gives the text format too, from C, and many times as fast as text_format does.
            files.write_atomically(self._path("graph.pbtxt"), str(graph))
        meta_graph = tf.train.export_meta_graph(graph_def=graph, saver_def=self._scaffold.saver.saver_def)
        self._meta_graph = meta_graph.SerializeToString()

    def save(self, session: _tf.Session, step: int) -> str | None:
        """Save and return the path. A state that has turned non-finite is not saved."""
        unsound = sorted(self._unsound(session) - self._never_sound)
        if unsound:
            warnings.warn(f"Step {step} is not saved: inf or nan in {', '.join(unsound)}.", stacklevel=2)
            return None
        name = f"{_BASENAME}-{step}"
        try:
            with files.writing(self.logdir):
                if self.holds(step):  # Its files are replaced one at a time, and it may be the only one.
                    self._write(session, f"{_SPARE}-{step}")
                self._write(session, name)
        except OSError:
            with contextlib.suppress(tf.errors.OpError):
                self.clear_leftovers()
            raise
        return self._path(name)

    def clear_leftovers(self) -> None:
        whole, basenames = {*self._names, *self._on_disk()}, self._savers_by_basename()
        for file in files.list_names(self.logdir):
            saving, part = _UNFINISHED_SAVE.fullmatch(file), _PART.fullmatch(file)
            unfinished = saving and saving["basename"] in basenames and not (part and part["name"] in whole)
            if unfinished or file.endswith(files.UNFINISHED) or _UNFINISHED_TEXT.fullmatch(file):
                files.remove(self._path(file))

    def _write(self, session: _tf.Session, name: str) -> None:
        # The index appears last, by a rename, and makes the checkpoint count.
        files.write_atomically(self._path(f"{name}.meta"), self._meta_graph)
        self._scaffold.saver.save(session, self._path(name), write_meta_graph=False, write_state=False)
        self._record(name)

    def _record(self, name: str) -> None:
        """Make `name` the newest, and drop the oldest. Each is listed until it is gone, so none is orphaned."""
        state = self._read_state()
        known = dict.fromkeys([*self._names, *(_names_in(state) if state else [])])
        present = {part["name"] for part in map(_PART.fullmatch, files.list_names(self.logdir)) if part}
        self._names = [other for other in known if other in present]
        self._make_newest(name)
        self._write_state()
        # Checkpoints under other names are the user's, and not for this class to delete.
        own, limit = _named(_BASENAME, self._names), self._limit(_BASENAME)
        spares = _named(_SPARE, self._names[:-1])
        expired = own[:-limit] if limit else []
        if expired or spares:
            files.flush_to_disk(self._files_of(name))
            for old in spares + [old for old in expired if not self._preserve(old)]:
                # The index goes first: without it the rest no longer counts as a checkpoint.
                for path in sorted(self._files_of(old), key=lambda path: not path.endswith(".index")):
                    files.remove(path)
            self._names = [other for other in self._names if other not in spares + expired]
            self._write_state()
        self._share_history()

    def _make_newest(self, name: str) -> None:
        self._names = [other for other in self._names if other != name] + [name]

    def _preserve(self, name: str) -> bool:
        """Whether `keep_checkpoint_every_n_hours` exempts this checkpoint. If so, the next period starts with it."""
        hours = min(saver.saver_def.keep_checkpoint_every_n_hours for saver in self._savers_by_basename()[_BASENAME])
        written = self._written_at(f"{name}.index")
        if self._keep is not None or written < self._last_preserved + 3600 * hours:
            return False
        self._last_preserved = written
        return True

    def _limit(self, basename: str) -> int:
        """How many checkpoints of that name to keep. 0 means all."""
        limits = [saver.saver_def.max_to_keep for saver in self._savers_by_basename().get(basename, [])]
        return self._keep or (max(limits) if limits and min(limits) > 0 else 0)

    def _history(self, state: Any) -> tuple[list[str], list[str]]:
        """The checkpoints that are kept for good, and those that count toward the limit, oldest first."""
        listed = _names_in(state) if state else []
        basenames = {*self._savers_by_basename(), *map(_basename_of, listed)}
        unlisted = [name for name in self._on_disk() if name not in listed and _basename_of(name) in basenames]
        unlisted.sort(key=step_of)
        newer = []
        if state is not None and state.model_checkpoint_path in state.all_model_checkpoint_paths:
            self._last_preserved = state.last_preserved_timestamp or self._last_preserved
            # A kill can fall between a save and the state file.
            newer = [
                name
                for name in unlisted
                if step_of(name) >= step_of(listed[-1])
                and self._written_at(f"{name}.index") >= self._written_at(_STATE)
            ]
            # Each saver rewrites the state file with its own checkpoints alone.
            basenames -= set(map(_basename_of, listed))
        elif unlisted or (state is None and gfile.exists(self._path(_STATE))):
            warnings.warn(f"{self._path(_STATE)} is missing or damaged. Going by the files there.", stacklevel=3)
        forgotten = {name for basename in basenames for name in _named(basename, unlisted)[-self._limit(basename) :]}
        older = [name for name in unlisted if name not in newer]
        return [name for name in older if name not in forgotten], [
            *filter(forgotten.__contains__, older),
            *listed,
            *newer,
        ]

    def _share_history(self) -> None:
        """A new saver knows no earlier checkpoints, and would keep them for ever."""
        for basename, saver in self._other_writers():
            names = _named(basename, self._names)
            saver.set_last_checkpoints_with_time(
                [(self._path(name), self._written_at(f"{name}.index")) for name in names]
            )

    def _other_writers(self) -> list[tuple[str, Any]]:
        """The base name and the saver of each of the user's hooks that writes to this directory."""
        return [
            (os.path.basename(prefix), saver)
            for prefix, saver in map(_tf.destination_of, self._saver_hooks)
            if os.path.dirname(os.path.abspath(prefix)) == os.path.abspath(self.logdir)
        ]

    def _savers_by_basename(self) -> dict[str, list[Any]]:
        savers = {_BASENAME: [self._scaffold.saver], _SPARE: []}
        for basename, saver in self._other_writers():
            savers.setdefault(basename, []).append(saver)
        return savers

    def _read_state(self) -> Any:
        try:
            return tf.train.get_checkpoint_state(self.logdir)
        except ValueError:  # Empty, or not text.
            return None

    def _write_state(self) -> None:
        # An absolute directory keeps the names as they are, which is relative.
        state = tf.train.generate_checkpoint_state_proto(os.path.abspath(os.sep), self._names[-1], list(self._names))
        state.last_preserved_timestamp = self._last_preserved
        files.write_atomically(self._path(_STATE), text_format.MessageToString(state))

    def _unsound(self, session: _tf.Session) -> set[str]:
        return {name for name, sound in session.run(self._soundness).items() if not sound}

    def _on_disk(self) -> list[str]:
        return [file[: -len(".index")] for file in files.list_names(self.logdir) if file.endswith(".index")]

    def _files_of(self, name: str) -> list[str]:
        parts = map(_PART.fullmatch, files.list_names(self.logdir))
        return [self._path(part[0]) for part in parts if part and part["name"] == name]

    def _written_at(self, file: str) -> float:
        return gfile.stat(self._path(file)).mtime_nsec / 1e9 if gfile.exists(self._path(file)) else 0.0

    def _path(self, name: str) -> str:
        return os.path.join(self.logdir, name)


def _named(basename: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if _basename_of(name) == basename]


def _list(damaged: Mapping[str, str]) -> str:
    return "; ".join(f"{name} ({damage})" for name, damage in damaged.items())


def _names_in(state: Any) -> list[str]:
    newest = os.path.basename(state.model_checkpoint_path)
    names = dict.fromkeys(os.path.basename(path) for path in state.all_model_checkpoint_paths)
    return [name for name in names if name != newest] + [newest]


def soundness_checks() -> dict[str, _tf.Tensor]:
    """For each floating variable, whether it is fit to save. Built before a graph is finalized, and kept."""
    graph, key = tf.get_default_graph(), private_key("soundness")
    if graph.finalized:
        return next(iter(graph.get_collection(key)), {})
    checks = {}
    with tf.name_scope("soundness"):
        for variable in tf.global_variables():
            if variable.dtype.is_floating:
                with tf.device(variable.device):
                    value = tf.convert_to_tensor(variable)
                    # An untrained scalar may be infinite on purpose, as a best-so-far is.
                    may_be_infinite = not variable.trainable and variable.shape.ndims == 0
                    sound = tf.equal(value, value) if may_be_infinite else tf.reduce_all(tf.is_finite(value))
                checks[variable.op.name] = sound
    graph.add_to_collection(key, checks)
    return checks
