"""What the command tells the processes that it watches, through their environment."""

from __future__ import annotations

import json
import os
from typing import Mapping, NamedTuple, Sequence

VARIABLE = "TRAINSPEC_WATCH"
_READ_ONLY = "-c default_transaction_read_only=on"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
# A checkpoint is waited for so long at least, unless the epochs can be shortened.
MOST_UPDATES = 2000
AUDIT, COMPARISON, UNINTERRUPTED, KILLED, RESUMED = "audit", "comparison", "uninterrupted", "killed", "resumed"


class Config(NamedTuple):
    """Of one run.

    Attributes:
        events: The folder where each process writes its events.
        publishes: Whether the script may upload.
        purpose: An AUDIT collects evidence of faults, and the others all that tells two runs apart.
        updates: How many to watch, of the optimizer that makes the most.
        ulps: By how many ULPs to perturb the weights after each update.
        eager: Whether a compiled model runs uncompiled.
        wait: For how many seconds the script may train unwatched, to reach a validation or a checkpoint.
        shortens: Whether an epoch may be ended early, once the `updates` are over.
        saves: How many of the script's checkpoints to wait for, before the count of `updates` begins.
        checkpoints: The updates after which they are known to come.
        gives_up_early: Whether to stop after `wait` in a first epoch, since shorter epochs can be tried.
        epoch_batches: The length that every epoch has from the start, or 0 for its own.
        layers_at: After how many updates the layers' outputs are read. It is None unless two settings are compared.
        setting_words: The arguments of those two.
        without_dropout: Whether dropout is switched off.
    """

    events: str = ""
    publishes: bool = False
    purpose: str = COMPARISON
    updates: int = 0
    ulps: int = 0
    eager: bool = False
    debug: bool = False
    wait: float = 0.0
    shortens: bool = False
    saves: int = 0
    checkpoints: Sequence[int] = ()
    gives_up_early: bool = False
    epoch_batches: int = 0
    layers_at: int | None = None
    setting_words: Sequence[str] = ()
    without_dropout: bool = False

    @property
    def auditing(self) -> bool:
        return self.purpose == AUDIT

    @property
    def held_back(self) -> str:
        """The file that has a line for each upload that was held back."""
        return os.path.join(self.events, "held-back")

    @property
    def unwatched(self) -> str:
        """The file that has a line for each process in which the watch could not start. `boot/` writes it."""
        return os.path.join(self.events, "unwatched")

    @property
    def actions(self) -> str:
        """The file in which the first rank tells the others how to go on after each update."""
        return os.path.join(self.events, "actions")

    @property
    def saved_by_child(self) -> str:
        """The file that a child process makes when it has written a checkpoint."""
        return os.path.join(self.events, "saved")

    @property
    def kept_rng(self) -> str:
        """The file that carries this rank's generators from a killed run to the resumed one."""
        return os.path.join(os.path.dirname(self.events), f"rng-{os.environ.get('LOCAL_RANK', 0)}")

    @property
    def programs(self) -> str:
        """The folder of the shims for the programs that upload."""
        return os.path.join(self.events, "programs")

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """With what makes a process that gets it watched."""
        variables = {"PATH": os.defpath, **{os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}}
        for name, first in (("PYTHONPATH", _BOOT), ("PATH", self.programs)):
            others = variables[name].split(os.pathsep) if variables.get(name) else []
            variables[name] = os.pathsep.join([first, *(entry for entry in others if entry != first)])
        # For PostgreSQL's own client library, which is compiled.
        if not self.publishes and _READ_ONLY not in variables.get("PGOPTIONS", ""):
            variables["PGOPTIONS"] = f"{variables.get('PGOPTIONS', '')} {_READ_ONLY}".strip()
        return {**variables, VARIABLE: json.dumps(self)}

    def pth_line(self) -> str:
        """For a .pth file, which Python runs whatever a shell has done to its environment."""
        config = f"os.environ.setdefault({VARIABLE!r}, {json.dumps(self)!a})"
        return f"import os, sys; {config}; sys.path.insert(0, {_BOOT!a})\n"


def received() -> Config:
    return Config(*json.loads(os.environ[VARIABLE]))
