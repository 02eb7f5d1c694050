"""A trainer in NumPy that has every feature, and a variant of it for each way to go wrong.

`PYTHONPATH=ci trainspec run --target faulty_trainer` passes its own cases, and fails in each fault's requirements.
"""

from __future__ import annotations

from pathlib import Path

from faulty_trainer.faults import FAULTS
from faulty_trainer.loop import Loop
from trainspec.spec.dialects import complete
from trainspec.spec.events import Event
from trainspec.spec.features import FEATURES
from trainspec.spec.scenario import Scenario


class Faulty:
    features = set(FEATURES) - {"optimize_loss", "ref_variables"}
    dialect = {"sparse_updates": "all_rows", "adam_correction": "power", "second_fit": "restarts"}

    def __init__(self, fault: str = "") -> None:
        self._fault, self.requirements = fault, FAULTS.get(fault, "*").split()

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        return Loop(scenario.in_epochs(until_step), until_step, workdir, complete(self.dialect), self._fault).run()


class Trainer(Faulty):
    variants = {fault: Faulty(fault) for fault in FAULTS}
