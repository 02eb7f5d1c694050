"""What the command tells the processes that it watches, through their environment."""

from __future__ import annotations

import json
import os
from typing import Mapping, NamedTuple

VARIABLE = "TRAINSPEC_WATCH"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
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
        nudge: By how many roundings to move the weights after each update.
    """

    events: str
    publishes: bool
    updates: int
    auditing: bool
    saves: int = 0
    nudge: int = 0

    @property
    def held_back(self) -> str:
        """The file that has a line for each upload that was held back."""
        return os.path.join(self.events, "held-back")

    @property
    def programs(self) -> str:
        """The folder of the programs that stand in for those that upload."""
        return os.path.join(self.events, "programs")

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """With what makes a process that gets it watched."""
        variables = {"PATH": os.defpath, **{os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}}
        for name, first in (("PYTHONPATH", _BOOT), ("PATH", self.programs)):
            others = (
                [entry for entry in variables[name].split(os.pathsep) if entry != first] if variables.get(name) else []
            )
            variables[name] = os.pathsep.join([first, *others])
        return {**variables, VARIABLE: json.dumps(self)}

    def pth_line(self) -> str:
        """For a .pth file, which Python runs whatever a shell has done to its environment."""
        orders = f"os.environ.setdefault({VARIABLE!r}, {json.dumps(self)!a})"
        return f"import os, sys; {orders}; sys.path.insert(0, {_BOOT!a})\n"


def received() -> Orders:
    return Orders(*json.loads(os.environ[VARIABLE]))
