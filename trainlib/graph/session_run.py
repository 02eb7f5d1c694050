"""The outline of a run, for a model in a graph: it is opened by a scaffold, and lives in a session."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Fetches
from trainlib.core.outline import Run
from trainlib.graph.restore import Restorer
from trainlib.graph.saving import SessionSaving, finiteness_checks
from trainlib.graph.sessions import open_session
from trainlib.graph.structure import ancestors, tensors_in


class SessionRun(Run):
    """`connection` holds keywords for `open_session`. The other keywords are those of `Run`."""

    _saver_hooks: Sequence[tf.train.SessionRunHook] = ()
    _is_training = True

    def __init__(self, scaffold: tf.train.Scaffold, connection: dict[str, Any], **outline: Any) -> None:
        super().__init__(**outline)
        self.scaffold = scaffold or tf.train.Scaffold()
        self.session: tf.Session = None
        self._connection = connection
        self._harmless: set[tf.Operation] = set()

    def saving_in(self, folder: str, keep: int | None) -> SessionSaving:
        # An iterator's buffers and the graph's constants hold examples, so a checkpoint that gets shared has neither.
        is_for_resume = folder == self.model_dir
        saver = self.scaffold.saver if is_for_resume else _tf.saver_without_iterators(self.scaffold.saver)
        hooks = () if keep else self._saver_hooks
        return SessionSaving(folder, saver, lambda: self.session, hooks, keep, with_graph=is_for_resume)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        with _tf.graph_left_open():
            if self._is_training and self.model_dir:
                finiteness_checks()
            self.scaffold.finalize()
            yield

    @contextlib.contextmanager
    def _resumed(self, checkpoint: str | None) -> Iterator[None]:
        self._restorer = Restorer(self.scaffold.saver, checkpoint, with_input=self._is_training)
        self._logs = {}
        with open_session(self.scaffold, self._restorer, **self._connection) as (self.session, self._threads):
            try:
                yield
            except Exception:
                # The summaries that lead up to a failure are the ones that people want to see.
                with contextlib.suppress(OSError):
                    self._flush()
                raise
            self._flush()

    def _begin(self, states: Mapping[str, Any] | None) -> None:
        super()._begin(states)
        self._restorer.resume_input(self.session, last_chance=True)  # A handler may be what initialises it.

    def _should_stop(self) -> bool:
        return self._stop_requested or self._threads.should_stop()

    def _save(self) -> None:
        super()._save()
        self._flush()

    def _flush(self) -> None:
        for log in self._logs.values():
            log.flush()

    def _refuse_training(self, fetches: Fetches, train_ops: Fetches, phase: str) -> None:
        """A train op evaluates to the loss, which makes it an easy thing to show on the console by mistake."""
        unchecked = _operations_in(fetches) - self._harmless
        if unchecked and ancestors(unchecked) & _operations_in(train_ops):
            raise ValueError(f"The outputs of {phase} would run the train op. Fetch the loss itself instead.")
        self._harmless |= unchecked


def _operations_in(fetches: Fetches) -> set[tf.Operation]:
    return {getattr(leaf, "op", leaf) for leaf in tensors_in(fetches) if isinstance(leaf, (tf.Tensor, tf.Operation))}
