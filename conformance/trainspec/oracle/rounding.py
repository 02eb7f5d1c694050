"""Makes the oracle's updates with noise of the size of rounding errors, to show what those can do to a run."""

from __future__ import annotations

import numpy as np

from trainspec.oracle.training import Cycle, Update
from trainspec_fixtures.problems import Arrays

# Even for float64 models, frameworks hold learning rates and Adam's powers in float32.
_ULP = {"float64": 2.0**-28}
_FLOAT32_ULP = 2.0**-23
# A gradient has a forward and a backward pass of roundings behind it.
_ULPS_OF_A_GRADIENT = 8


class Noisy:
    """A `Rule` that moves each weight by about one ULP before each update, and each gradient by several."""

    def __init__(self, seed: int, dtype: str) -> None:
        self._random, self._ulp = np.random.RandomState(seed), _ULP.get(dtype, _FLOAT32_ULP)

    def __call__(self, cycle: Cycle) -> Update:
        return self.perturb(cycle.update(), cycle.variables)

    def perturb(self, update: Update, variables: Arrays) -> Update:
        # By the largest of all, since a small gradient may be what is left of large terms that cancel.
        largest = max((np.abs(gradient).max() for gradient in update.gradients.values()), default=0.0)
        gradients = {
            name: gradient + _ULPS_OF_A_GRADIENT * largest * np.not_equal(gradient, 0) * self._noise(np.shape(gradient))
            for name, gradient in update.gradients.items()
        }
        moved = {
            name: each * (1 + self._noise(each.shape)) for name, each in {**variables, **update.statistics}.items()
        }
        return update._replace(gradients=gradients, statistics=moved)

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._ulp * self._random.standard_normal(shape)
