"""Traces as named arrays, for the golden files."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np

from trainspec.spec.events import Step


def pack(trace: Sequence[Step], prefix: str = "") -> dict[str, np.ndarray]:
    columns: dict[str, Sequence[object]] = {
        "numbers": [step.number for step in trace],
        "losses": [step.loss for step in trace],
    }
    columns.update({f"variables/{name}": [step.variables[name] for step in trace] for name in trace[0].variables})
    return {prefix + name: np.array(column) for name, column in columns.items()}


def unpack(arrays: Mapping[str, np.ndarray], prefix: str = "") -> list[Step]:
    start = f"{prefix}variables/"
    variables = {name[len(start) :]: column for name, column in arrays.items() if name.startswith(start)}
    return [
        Step(int(number), float(loss), {name: column[at] for name, column in variables.items()})
        for at, (number, loss) in enumerate(zip(arrays[f"{prefix}numbers"], arrays[f"{prefix}losses"]))
    ]
