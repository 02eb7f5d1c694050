"""Takes a run's steps again, on its inputs and random samples: as they were, anchored, or perturbed.

In an anchored run every step starts from the same weights, while the rest of the state goes on. Two environments
then take each step from weights that are equal to the bit, so training cannot magnify their rounding.
"""

from __future__ import annotations

import dataclasses
from typing import Iterable, Sequence

import numpy as np

from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.gaps import gaps_between
from trainspec.watch.comparing.replay import Noise, Perturbation
from trainspec.watch.comparing.snapshots import LOSS, START, UPDATE, Snapshot, Trace, finite
from trainspec.watch.events import Tensors
from trainspec.watch.recordings.recording import Samples
from trainspec.watch.runners.graph.model import Model, epsilon
from trainspec.watch.runners.graph.session import Session
from trainspec.watch.summaries import wide_summaries

# A unit that rounding can take across its kink is taken across by a larger perturbation or by its opposite.
PERTURBATIONS = [Perturbation(4)] + [
    Perturbation(sign * ulps, seed=ulps + place % 4)
    for place, ulps in enumerate([4, 8, 16, 32, 64, 128, 256, 256])
    for sign in (1, -1)
]
# A perturbation must stay a matter of rounding, so in a 16-bit type it is never more than two ULPs.
_LARGEST_PERTURBATION = 1e-4
_FOR_ZERO = 2.0**-7


def weights_of(model: Model, names: Iterable[str]) -> list[str]:
    """The trainable variables of the step. In a graph that marks none, all that can be."""
    used = [v for v in map(model.variables.__getitem__, names) if v.used and epsilon(v.dtype)]
    return [v.name for v in used if v.trainable] or [v.name for v in used]


def _anchor(start: np.ndarray) -> np.ndarray:
    """Zeros give way to small numbers, or a layer that starts at zero would hide those before it.

    Recordings depend on these numbers. Every float type holds them exactly, and RandomState never changes.
    """
    small = (2 * np.random.RandomState(0).randint(-64, 64, start.shape) + 1) * (_FOR_ZERO / 128)
    return np.where(start == 0, small, start).astype(start.dtype)


@dataclasses.dataclass
class Rerun:
    """One way to take the steps.

    Attributes:
        start: What the variables are set to.
        origin: What the first update is counted from. It differs from `start` in settings that were changed.
    """

    model: Model
    start: Tensors
    origin: Tensors
    samples: Sequence[Samples]
    weights: Sequence[str]
    is_anchored: bool = False

    def __post_init__(self) -> None:
        self._anchors = {name: _anchor(self.origin[name]) for name in self.weights if self.is_anchored}
        self._held, self._first = wide_summaries(self._anchors), wide_summaries(self.origin)

    def with_starts(self, trace: Trace) -> list[Snapshot]:
        """Add what each update is counted from, which a recording does not store."""
        starts = [{**self._first, **self._held}, *(self._held for _ in trace)]
        return [
            one._replace(parts={**one.parts, START: {**start, **one.tensors(START)}})
            for one, start in zip(trace, starts)
        ]

    def trace(self, steps: int | None = None, perturbation: Perturbation | None = None) -> list[Snapshot]:
        random = np.random.RandomState(perturbation.seed if perturbation else 0)
        values = self.start
        with Session(self.model, optimised=True) as session:
            session.write(self.start)
            for samples in self.samples[:steps]:
                weights = self._anchors
                if perturbation:
                    plain = weights or {name: values[name] for name in self.weights}
                    weights = {name: self._moved(name, one, perturbation.ulps, random) for name, one in plain.items()}
                session.write(weights)
                values = session.step(self.start, samples)
                if perturbation:
                    session.trace[-1].parts[START] = wide_summaries(weights)
        return session.trace

    def noise(self, plain: Trace, perturbation: Perturbation, steps: int | None = None) -> Noise:
        try:
            perturbed = self.trace(steps, perturbation)
        except UsageError:  # The model's own checks may refuse weights that it did not reach by training.
            return {}
        gaps = gaps_between(self.with_starts(plain), self.with_starts(perturbed), np.inf)
        return {key: np.stack([gap.error, gap.total_error], 1) for key, gap in gaps.items() if key[0] in (LOSS, UPDATE)}

    def ulp_of(self, name: str) -> float:
        return max(epsilon(self.model.variables[name].dtype), epsilon(self.origin[name].dtype))

    def _moved(self, name: str, value: np.ndarray, ulps: int, random: np.random.RandomState) -> np.ndarray:
        # Float32 weights that are cast to 16 bits for the arithmetic are as coarse as that.
        ulp = max(self.ulp_of(name), self.model.coarsest)
        size = np.sign(ulps) * min(abs(ulps) * ulp, max(2 * ulp, _LARGEST_PERTURBATION))
        shift = size * random.uniform(-1, 1, value.shape) * np.where(value == 0, _FOR_ZERO, np.abs(finite(value)))
        moved = np.asarray(value + shift).astype(value.dtype).astype(self.model.variables[name].dtype)
        return moved.astype(value.dtype)
