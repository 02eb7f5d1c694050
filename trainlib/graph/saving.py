"""Checkpoints of a session, through the scaffold's saver."""

from __future__ import annotations

import collections
import math
import os
import warnings
from typing import Any, Callable, Iterable, Mapping

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.logdir import files
from trainlib.core.logdir.checkpoints import BASENAME, Checkpoints, Saving, is_saveable
from trainlib.core.logdir.stored import basename_of, stem_of
from trainlib.graph.structure import ancestors, private_key


class SessionSaving(Saving):
    """Saves a session.

    Args:
        logdir: The directory.
        saver: A finalized scaffold's. It writes and names the checkpoints, and says how many to keep.
        session: Gives the session, which is opened once the checkpoint to resume from is known.
        saver_hooks: The user's `CheckpointSaverHook`s, which may write here too.
        keep: How many to keep, whatever the saver says.
        with_graph: Whether to write the graph too, whose constants may hold examples.
    """

    def __init__(
        self,
        logdir: str,
        saver: tf.train.Saver,
        session: Callable[[], tf.Session],
        saver_hooks: Iterable[Any],
        keep: int | None,
        with_graph: bool,
    ) -> None:
        self._with_graph = with_graph
        self._graph_path = os.path.join(logdir, "graph.pbtxt")
        self._logdir, self._saver, self._session, self._keep = logdir, saver, session, keep
        destinations = [_tf.destination_of(hook) for hook in saver_hooks]
        self._hooks_here = [(os.path.basename(prefix), own) for prefix, own in destinations if self._is_here(prefix)]
        self._saver_is_lent = any(own is saver and not self._is_ours(prefix) for prefix, own in destinations)
        settings = collections.defaultdict(list)
        for basename, writer in [(BASENAME, saver), *self._hooks_here]:
            settings[basename].append(writer.saver_def)
        limits = {name: _limit([each.max_to_keep for each in own]) for name, own in settings.items()}
        hours = math.inf if keep else min(each.keep_checkpoint_every_n_hours for each in settings[BASENAME])
        limits[BASENAME] = keep or limits[BASENAME]
        self.checkpoints = Checkpoints(logdir, limits, 3600 * hours, shared=len(settings[BASENAME]) > 1)
        self.has_other_writers = bool(self._hooks_here)
        self._checks: dict[str, tf.Tensor] = {}
        self._graph_text, self._meta_graph = "", b""

    def take_over(self) -> None:
        """Tell the savers of the checkpoints there, too."""
        super().take_over()
        for saver in {self._saver, *(saver for _, saver in self._hooks_here)}:
            _warn_of_shared_keys(saver)
        if self._keep is None and not self._saver_is_lent:
            self._saver.set_last_checkpoints_with_time([])  # It may have served another logdir.
        self._share_history()

    def prepare(self) -> None:
        """Write the graph, and repair the state file."""
        saved = {op.name for op in ancestors([self._saver.saver_def.save_tensor_name])}
        self._checks = {name: check for name, check in finiteness_checks().items() if name in saved}
        super().prepare()
        with files.writing(self._logdir):
            if self._with_graph:
                self._write_graph()
            self.checkpoints.record(self._written_by_others())
        self._share_history()

    def _write_graph(self) -> None:
        meta_graph = self._saver.export_meta_graph()
        # str() gives the text format too, from C, and many times as fast as text_format does.
        self._graph_text, self._meta_graph = str(meta_graph.graph_def), meta_graph.SerializeToString()
        files.write_atomically(self._graph_path, self._graph_text)
        for entry in self.checkpoints.listed(BASENAME)[-1:]:
            if not files.gfile.exists(_meta_path(entry.path)):
                files.write_atomically(_meta_path(entry.path), self._meta_graph)

    def _write(self, step: int, states: Mapping[str, Any]) -> str:
        def write(prefix: str) -> str:
            options = {"global_step": step, "write_meta_graph": False, "write_state": False}
            path = self._saver.save(self._session(), prefix, **options)
            if self._with_graph:
                files.write_atomically(_meta_path(path), self._meta_graph)
            return str(path)

        path = self.checkpoints.save(step, write, states, self._written_by_others())
        if self._with_graph and not files.gfile.exists(self._graph_path):  # The logdir was removed.
            files.write_atomically(self._graph_path, self._graph_text)
        self._share_history()
        return path

    def _written_by_others(self) -> list[str]:
        savers = [self._saver, *(saver for _, saver in self._hooks_here)]
        new = [path for saver in savers for path in saver.last_checkpoints if not self.checkpoints.lists(path)]
        return [os.path.basename(path) for path in new if self._is_here(path)]

    def _share_history(self) -> None:
        """Savers prune by their own list, and a new one knows no earlier checkpoints."""
        writers = self._hooks_here
        # A saver that also writes under another name has one list for both, and would prune ours to keep those.
        if self._keep is None and not self._saver_is_lent:
            unlisted = [path for path in self._saver.last_checkpoints if not self.checkpoints.lists(path)]
            theirs = [path for path in unlisted if not self._is_ours(path)]
            self._saver_is_lent = bool(theirs)
            self._saver.recover_last_checkpoints(theirs)
            writers = writers if theirs else [(BASENAME, self._saver), *writers]
        for basename, saver in writers:
            if saver.saver_def.max_to_keep:
                listed = self.checkpoints.listed(basename)
                saver.set_last_checkpoints_with_time([(entry.path, entry.written_at) for entry in listed])

    def _is_here(self, path: str) -> bool:
        return os.path.dirname(os.path.abspath(path)) == os.path.abspath(self._logdir)

    def _is_ours(self, path: str) -> bool:
        return self._is_here(path) and basename_of(stem_of(path)) == BASENAME

    def _unsound(self) -> set[str]:
        return {name for name, is_fine in self._session().run(self._checks).items() if not is_fine}


def _limit(limits: list[int]) -> int:
    """The most generous of several savers' limits. 0 means all."""
    return max(limits) if min(limits) > 0 else 0


def _meta_path(checkpoint: str) -> str:
    return os.path.join(os.path.dirname(checkpoint), f"{stem_of(checkpoint)}.meta")


def _warn_of_shared_keys(saver: tf.train.Saver) -> None:
    """TensorFlow refuses two variables of one name, but of two tables or iterators it silently saves the last."""
    # A mirrored variable builds an op to answer hasattr, and the graph is final by now.
    distinct = {id(item): item for item in _tf.saved_objects(saver) if "specs" in dir(item)}
    shared = [name for name, count in collections.Counter(item.name for item in distinct.values()).items() if count > 1]
    if shared:
        warnings.warn(
            f"Several objects are saved under the name {', '.join(shared)}, so a checkpoint holds only one of them and "
            "a resume loses the others. Give each its own `name=`.",
            stacklevel=2,
        )


def finiteness_checks() -> dict[str, tf.Tensor]:
    """For each floating variable, whether it is fit to save. Built before a graph is finalized, and kept."""
    graph, key = tf.get_default_graph(), private_key("soundness")
    checks = dict(graph.get_collection(key))
    if graph.finalized:
        return checks
    for variable in tf.global_variables():
        if variable.dtype.is_floating and variable.op.name not in checks:
            with tf.name_scope("soundness/"), tf.device(variable.device):
                checks[variable.op.name] = is_saveable(variable)
            graph.add_to_collection(key, (variable.op.name, checks[variable.op.name]))
    return checks
