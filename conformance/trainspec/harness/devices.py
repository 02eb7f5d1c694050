"""Where the work runs: finding a GPU, making its arithmetic exact and repeatable, and naming devices."""

from __future__ import annotations

import ctypes
import os
from typing import Iterable

from trainspec.harness import frameworks
from trainspec.spec.errors import UsageError
from trainspec.spec.scenario import CPU, GPU

# TensorFlow's name for each. To test placement without a GPU, a second logical CPU can stand in.
TENSORFLOW_NAMES = {CPU: "CPU:0", GPU: "GPU:0"}
# Each worker holds a CUDA context of several hundred megabytes on the one card.
MOST_WORKERS_ON_A_GPU = 4


def environment(device: str) -> dict[str, str]:
    """What frameworks read as they start."""
    settings = {name: value for ours in frameworks.known().values() for name, value in ours.GPU_ENVIRONMENT.items()}
    # TF32 keeps 10 bits of a float32 product's inputs, which is outside the tolerance.
    return {"NVIDIA_TF32_OVERRIDE": "0", **settings} if device == GPU else {"CUDA_VISIBLE_DEVICES": "-1"}


def require_driver_gpu() -> None:
    """Raise `UsageError` if NVIDIA's driver sees no GPU. This needs no framework, so it answers at once."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise UsageError("--device gpu needs an NVIDIA GPU, and this machine has no CUDA driver.") from None
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        hidden = " Check CUDA_VISIBLE_DEVICES." if "CUDA_VISIBLE_DEVICES" in os.environ else ""
        raise UsageError(f"--device gpu needs an NVIDIA GPU, and the CUDA driver finds none (status {status}).{hidden}")


def require_framework_gpu() -> None:
    """Raise `UsageError` if the target has loaded frameworks, and none can use a GPU."""
    loaded = " or ".join(f"{module.__name__} {module.__version__}" for _, module in frameworks.loaded())
    if loaded and not any(ours.sees_gpu(module) for ours, module in frameworks.loaded()):
        raise UsageError(f"--device gpu needs a GPU, and {loaded} sees none. Install its build for CUDA.")


def make_gpu_exact() -> None:
    for ours, module in frameworks.loaded():
        ours.make_exact(module)


def kind_of(devices: Iterable[object]) -> str:
    """Give the `Step.device` for a framework's devices: `GPU` if there are any and each is a GPU, or else `CPU`.

    >>> kind_of(["cuda:0", "/device:GPU:0"]), kind_of(["cuda:0", "cpu"])
    ('gpu', 'cpu')
    """
    names = [str(device) for device in devices]
    on_gpu = [name.startswith("cuda") or name.endswith(TENSORFLOW_NAMES[GPU]) for name in names]
    return GPU if on_gpu and all(on_gpu) else CPU
