"""How far a correct implementation may be from the oracle. Never widen one of these to get a pass."""

from __future__ import annotations

from typing import NamedTuple


class Tolerance(NamedTuple):
    """An entry agrees if it is within `absolute + relative * s`, where s is its array's largest magnitude.

    The array sets the scale, because an entry that passes through zero keeps the rounding error of its past.
    """

    relative: float
    absolute: float


TOLERANCES = {
    # Rounding of 6e-8 an operation builds up: 300-step losses differ by up to 2e-4 between TensorFlow versions.
    "float32": Tolerance(relative=5e-4, absolute=1e-6),
    # The arithmetic agrees to 1e-15, but frameworks hold learning rates and Adam's powers in float32 even for
    # float64 models, which puts an error of some 1e-7 on each update.
    "float64": Tolerance(relative=2e-6, absolute=1e-9),
    # For one step. bfloat16 keeps 8 bits, so a rounding is up to 2^-8, and a weight is rounded with its gradient's
    # forward and backward passes behind it: some four in all.
    "bfloat16": Tolerance(relative=2.0**-6, absolute=0.0),
    "mixed_bfloat16": Tolerance(relative=2.0**-6, absolute=0.0),
}
EXACT = Tolerance(0.0, 0.0)
# For two runs whose sums are taken in another order.
ROUNDING = TOLERANCES["float32"]
# One value from a few float32 operations, such as a decayed learning rate or a single update.
ONE_STEP = Tolerance(relative=1e-5, absolute=1e-12)
# What one step adds to a variable, in any float type. Adam's 1 - 0.999^t alone is off by up to 6e-5 in float32.
UPDATE = Tolerance(relative=TOLERANCES["float32"].relative, absolute=0.0)
# A gradient that is zero in theory, as that of an attention key's bias, is the rounding error of terms that cancel.
# So each update also gets this share of the model's largest: some hundred float32 roundings.
GRADIENT_NOISE = 1e-5
# Moving each weight by one ULP gives one sample of the rounding noise. Another may be this many times as large.
NOISE_MARGIN = 4
# Random samples are called too alike only if chance would make them so less than once in 2^30 runs.
COINCIDENCE_BITS = 30
