"""The devices that a scenario can run on.

`CPU` and `GPU` are the values of `Scenario.device` and `Step.device`. `TENSORFLOW_NAMES` has TensorFlow's names.
"""

from trainspec.harness.devices import CPU, GPU, TENSORFLOW_NAMES, kind_of

__all__ = ["CPU", "GPU", "TENSORFLOW_NAMES", "kind_of"]
