"""Faults in saving, resuming and signals."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from mutants.registry import CLASSIC_SLIP, mutant, wrap
from trainlib.core import signals
from trainlib.core.logdir import files, stored
from trainlib.core.logdir.checkpoints import Checkpoints
from trainlib.graph.saving import SessionSaving


def _state_of(checkpoints: Checkpoints) -> Any:
    path = os.path.join(checkpoints.logdir, stored.STATE)
    return stored.parse_state(files.read(path)) if os.path.exists(path) else None


@mutant("CHECKPOINT-018", "Lightning-AI/pytorch-lightning#688")
def checkpoint_overwritten_in_place() -> None:
    """A new checkpoint takes the old one's place before it is written, so a crash leaves none."""

    @wrap(Checkpoints, "save")
    def _(save: Any, self: Any, *args: Any) -> Any:
        if len(self._listed) == self._limits["model.ckpt"] > 0:
            for path in stored.scan(self.logdir)[next(iter(self._listed))].paths:
                files.remove(path)
        return save(self, *args)


@mutant("CHECKPOINT-009", "huggingface/transformers#35782")
def incomplete_checkpoint_chosen() -> None:
    """The newest checkpoint is chosen even when it is incomplete."""
    wrap(stored, "damage_in")(lambda damage_in, checkpoint: None)


@mutant("CHECKPOINT-004", "tensorflow/tensorflow#16025")
def limit_forgets_earlier_starts() -> None:
    """The limit on kept checkpoints forgets those from before a restart."""

    @wrap(Checkpoints, "newest")
    def _(newest: Any, self: Any) -> Any:
        path = newest(self)
        if path:
            self._listed = dict(list(self._listed.items())[-1:])
            self._write_state()
        return path


@mutant("CHECKPOINT-008", CLASSIC_SLIP)
def restarts_without_state_file() -> None:
    """Without a readable state file, the run starts again from step 0."""
    wrap(Checkpoints, "newest")(lambda newest, self: newest(self) if _state_of(self) else None)


@mutant("CHECKPOINT-014", CLASSIC_SLIP)
def copy_deletes_the_originals_checkpoints() -> None:
    """Old checkpoints are also deleted at the path that the state file gave, which for a copy is the original's."""

    @wrap(Checkpoints, "newest")
    def _(newest: Any, self: Any) -> Any:
        state = _state_of(self)
        self.recorded_in = os.path.dirname(state.model_checkpoint_path) if state else self.logdir
        return newest(self)

    @wrap(Checkpoints, "_preserve")
    def _(preserve: Any, self: Any, entry: Any) -> Any:
        if preserve(self, entry):
            return True
        files.remove(os.path.join(getattr(self, "recorded_in", self.logdir), f"{os.path.basename(entry.path)}.index"))
        return False


@mutant("CHECKPOINT-019", CLASSIC_SLIP)
def temporary_files_stay() -> None:
    """What a killed save left behind is never cleared."""
    wrap(Checkpoints, "clear_leftovers")(lambda clear, self: None)


@mutant("CHECKPOINT-025", CLASSIC_SLIP)
def nan_statistics_saved() -> None:
    """A state is saved whatever it holds, as long as the loss is finite."""
    wrap(SessionSaving, "_unsound")(lambda unsound, self: set())


@mutant("SIGNAL-001", CLASSIC_SLIP)
def sigterm_not_deferred() -> None:
    """SIGTERM and Ctrl-C end the run at once, and the steps since the last save are lost."""
    wrap(signals, "deferred_signals")(lambda deferred, enabled: deferred(False))


@mutant("SIGNAL-001", CLASSIC_SLIP)
def signal_swallowed() -> None:
    """After a signal the run is saved, but then returns as if it had finished."""

    @wrap(signals, "deferred_signals")
    @contextlib.contextmanager
    def _(deferred: Any, enabled: bool) -> Iterator[list[int]]:
        with deferred(enabled) as received:
            yield received
            received.clear()
