"""What the user hands over, and what a runner does with it."""

from __future__ import annotations

import os
import shlex
import sys
from typing import Callable, Mapping, NamedTuple, Sequence

from trainspec.harness.loading import split_attribute
from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.replay import Replay
from trainspec.watch.recordings.recording import Recording
from trainspec.watch.run import Run

if sys.version_info >= (3, 8):
    from typing import Protocol
else:
    from typing_extensions import Protocol

SCRIPT_STEPS, AUDITED_GRAPH_STEPS, RECORDED_GRAPH_STEPS = 60, 6, 20
TIMEOUT_SECS = 300.0
Build = Callable[[], object]


class Job(NamedTuple):
    """The user's training. The last three fields apply to a script.

    Attributes:
        target: A script's path, a function that builds a graph, or its name as FILE.py:FUNC.
        args: What it finds in `sys.argv`.
        timeout: How long it may go without a gradient or an update.
        publish: Whether its uploads go through.
        writable: The folders that it really writes to.
    """

    target: str | Build
    args: Sequence[str] = ()
    timeout: float = TIMEOUT_SECS
    publish: bool = False
    writable: Sequence[str] = ()

    @property
    def is_script(self) -> bool:
        return isinstance(self.target, str) and (os.path.isfile(self.target) or not split_attribute(self.target)[1])


class Runner(Protocol):
    """Runs a job. Each method raises a `UsageError` if the job cannot be run."""

    audited_steps: int
    recorded_steps: int

    def watch(self, steps: int) -> Run:
        """Take the steps, and collect all the evidence of faults that there is."""

    def record(self, steps: int, max_megabytes: float) -> Recording: ...

    def replay(self, recording: Recording, renames: Mapping[str, str]) -> Replay:
        """Take the recorded steps again."""


def words_of(arguments: str | Sequence[object]) -> list[str]:
    try:
        return shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    except ValueError as error:
        raise UsageError(f"Cannot split {arguments!r} into arguments. {error}.") from None
