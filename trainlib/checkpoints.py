"""The checkpoints in one logdir: which to resume from, saving, and which to keep."""

from __future__ import annotations

import contextlib
import os
import re
import time
import warnings
from typing import Any, Iterable

import tensorflow.compat.v1 as tf
from google.protobuf import text_format

from trainlib import _tf, files, restore
from trainlib.files import gfile
from trainlib.graphs import private_key

_BASENAME = "model.ckpt"
_STATE = "checkpoint"
_PART = re.compile(r"(?P<name>.+)\.(index|meta|data-\d{5}-of-\d{5})")
_NUMBERED = re.compile(r"(?P<basename>.+)-(?P<step>\d+)")
_TEMPORARY = re.compile(
    r"(?P<name>.+?)((\.index|\.meta|\.data-\d{5}-of-\d{5})?(\.tmp[0-9a-f]{32}|\.tempstate\d+)|_temp(_[0-9a-f]{32})?)"
)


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
        keep: Overrides the saver's `max_to_keep`.
    """

    def __init__(self, logdir: str, scaffold: Any, saver_hooks: Iterable[Any] = (), keep: int | None = None) -> None:
        self.logdir = logdir
        self._scaffold = scaffold
        self._saver_hooks = list(saver_hooks)
        self._keep = keep
        self._soundness = _soundness_checks()
        self._never_sound: set[str] = set()
        self._names: list[str] = []  # Oldest first.
        self._last_preserved = time.time()
        self._meta_graph = b""

    def newest(self) -> str | None:
        """The path to resume from, or None for a fresh start. Raises rather than start afresh over old work."""
        state = self._read_state()
        self._names = self._history(state)
        failures = []
        for name in reversed(self._names):
            damage = restore.damage_in(self._path(name))
            if damage is None:
                restore.check_fit(self._path(name), self._scaffold.saver)
                if failures:
                    warnings.warn(f"Resuming from {self._path(name)}. Damaged: {'; '.join(failures)}", stacklevel=2)
                # The damaged ones become the oldest, so that they go first.
                after = self._names.index(name) + 1
                self._names = self._names[after:] + self._names[:after]
                self._share_history()
                return self._path(name)
            failures.append(f"{name} ({damage})")
        if not failures:
            return None
        if not self._on_disk() and restore.damage_in(state.model_checkpoint_path) is None:
            # A state file on its own, pointing at a model elsewhere: an old way to warm-start.
            self._names = []
            restore.check_fit(state.model_checkpoint_path, self._scaffold.saver)
            return str(state.model_checkpoint_path)
        raise tf.errors.DataLossError(
            None,
            None,
            f"No checkpoint in {self.logdir} can be read: {'; '.join(failures)}. Nothing has been changed. "
            "Restore the files, or train in an empty directory.",
        )

    def holds(self, step: int) -> bool:
        return bool(self._names) and self._names[-1] == f"{_BASENAME}-{step}"

    def prepare_to_save(self, session: _tf.Session) -> None:
        """Clear what interrupted saves left behind, and write the graph."""
        self._never_sound = self._unsound(session)
        graph = session.graph.as_graph_def(add_shapes=True)
        with files.writing(self.logdir):
            gfile.makedirs(self.logdir)
            self.clear_leftovers()
            files.write_atomically(self._path("graph.pbtxt"), text_format.MessageToString(graph))
        meta_graph = tf.train.export_meta_graph(graph_def=graph, saver_def=self._scaffold.saver.saver_def)
        self._meta_graph = meta_graph.SerializeToString()

    def save(self, session: _tf.Session, step: int) -> str | None:
        """Save and return the path. A state that has turned non-finite is not saved."""
        unsound = sorted(self._unsound(session) - self._never_sound)
        if unsound:
            warnings.warn(f"Step {step} is not saved: inf or nan in {', '.join(unsound)}.", stacklevel=2)
            return None
        name = f"{_BASENAME}-{step}"
        path = self._path(name)
        try:
            with files.writing(self.logdir):
                # The index appears last, by a rename, and makes the checkpoint count.
                files.write_atomically(f"{path}.meta", self._meta_graph)
                self._scaffold.saver.save(session, path, write_meta_graph=False, write_state=False)
                self._record(name)
        except OSError:
            with contextlib.suppress(tf.errors.OpError):
                self.clear_leftovers()
            raise
        return path

    def clear_leftovers(self) -> None:
        whole = {*self._names, *self._on_disk()}
        basenames = self._basenames()
        for file in files.list_names(self.logdir):
            temporary, part = _TEMPORARY.fullmatch(file), _PART.fullmatch(file)
            abandoned = temporary and _basename_of(temporary["name"]) in {*basenames, _STATE, "graph.pbtxt"}
            unfinished = part and part["name"] not in whole and _basename_of(part["name"]) in basenames - {part["name"]}
            if abandoned or unfinished:
                files.remove(self._path(file))

    def _record(self, name: str) -> None:
        """Make `name` the newest, and drop the oldest. Each is listed until it is gone, so none is orphaned."""
        state = self._read_state()
        known = dict.fromkeys([*self._names, *(_names_in(state) if state else [])])
        present = {part["name"] for part in map(_PART.fullmatch, files.list_names(self.logdir)) if part}
        self._names = [other for other in known if other != name and other in present] + [name]
        self._write_state()
        savers = [self._scaffold.saver, *(saver for _, saver in self._other_writers())]
        limits = [saver.saver_def.max_to_keep for saver in savers] if self._keep is None else [self._keep]
        if min(limits) > 0 and len(self._names) > max(limits):
            files.flush_to_disk(self._files_of(name))
            expired, self._names = self._names[: -max(limits)], self._names[-max(limits) :]
            for old in expired:
                self._expire(old)
            self._write_state()
        self._share_history()

    def _expire(self, name: str) -> None:
        written = self._written_at(f"{name}.index")
        if written >= self._last_preserved + 3600 * self._scaffold.saver.saver_def.keep_checkpoint_every_n_hours:
            self._last_preserved = written
            return
        # The index goes first: without it the rest no longer counts as a checkpoint.
        for path in sorted(self._files_of(name), key=lambda path: not path.endswith(".index")):
            files.remove(path)

    def _history(self, state: Any) -> list[str]:
        """The run's checkpoints, oldest first, from the state file as far as that can be trusted."""
        listed = _names_in(state) if state else []
        basenames = self._basenames() | {_basename_of(name) for name in listed}
        unlisted = [name for name in self._on_disk() if name not in listed and _basename_of(name) in basenames]
        unlisted.sort(key=step_of)
        if state is None or state.model_checkpoint_path not in state.all_model_checkpoint_paths:
            if unlisted or (state is None and gfile.exists(self._path(_STATE))):
                warnings.warn(f"{self._path(_STATE)} is missing or damaged. Going by the files there.", stacklevel=2)
            return unlisted + listed
        self._last_preserved = state.last_preserved_timestamp or self._last_preserved
        # A kill can fall between a save and the state file. Older unlisted ones were kept on purpose.
        newest_step, state_written = max(map(step_of, listed)), self._written_at(_STATE)
        return listed + [
            name
            for name in unlisted
            if step_of(name) > newest_step and self._written_at(f"{name}.index") >= state_written
        ]

    def _share_history(self) -> None:
        """A new saver knows no earlier checkpoints, and would keep them for ever."""
        history = [(self._path(name), self._written_at(f"{name}.index")) for name in self._names]
        for _, saver in self._other_writers():
            saver.set_last_checkpoints_with_time(list(history))

    def _other_writers(self) -> list[tuple[str, Any]]:
        destinations = map(_tf.destination_of, self._saver_hooks)
        here = os.path.abspath(self.logdir)
        return [(prefix, saver) for prefix, saver in destinations if os.path.dirname(os.path.abspath(prefix)) == here]

    def _basenames(self) -> set[str]:
        return {_BASENAME, *(os.path.basename(prefix) for prefix, _ in self._other_writers())}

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


def _names_in(state: Any) -> list[str]:
    newest = os.path.basename(state.model_checkpoint_path)
    names = dict.fromkeys(os.path.basename(path) for path in state.all_model_checkpoint_paths)
    return [name for name in names if name != newest] + [newest]


def _soundness_checks() -> dict[str, _tf.Tensor]:
    """For each floating variable, whether it is fit to save. Built once a graph."""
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
