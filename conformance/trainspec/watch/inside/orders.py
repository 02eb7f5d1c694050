"""What the command tells the processes that it watches, through their environment."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "TRAINSPEC_WATCH"
# How long a checkpoint is waited for.
MOST_UPDATES = 2000


class Orders(NamedTuple):
    """Of one run.

    Attributes:
        events: The folder where each process writes its events.
        publishes: Whether the script may upload.
        updates: How many to watch, of the optimizer that makes the most.
        auditing: Whether to collect evidence of faults, or else all that tells two runs apart.
        saves: How many of the script's checkpoints to wait for, before the count of `updates` begins.
        resuming: Whether this is the run after a kill.
        nudge: By how many roundings to move the weights after each update.
    """

    events: str
    publishes: bool
    updates: int
    auditing: bool
    saves: int = 0
    resuming: bool = False
    nudge: int = 0

    @property
    def held_back(self) -> str:
        """The file that has a line for each upload that was held back."""
        return os.path.join(self.events, "held-back")

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}


def received() -> Orders:
    return Orders(*json.loads(os.environ[VARIABLE]))
