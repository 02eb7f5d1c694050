"""Where the work runs: finding a GPU, making its arithmetic exact and repeatable, and naming devices."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Iterable

from trainspec.errors import UsageError

CPU = "cpu"
GPU = "gpu"
# TensorFlow's name for each. To test placement without a GPU, a second logical CPU can stand in.
TENSORFLOW_NAMES = {CPU: "CPU:0", GPU: "GPU:0"}

# Frameworks read these as they start.
ENVIRONMENT = {
    CPU: {"CUDA_VISIBLE_DEVICES": "-1"},
    GPU: {
        # TF32 keeps 10 bits of a float32 product's inputs, which is outside the tolerance.
        "NVIDIA_TF32_OVERRIDE": "0",
        "TF_DETERMINISTIC_OPS": "1",
        "TF_CUDNN_DETERMINISTIC": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        # Otherwise the first worker takes all of the card's memory.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    },
}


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
    """Raise `UsageError` if the target has loaded TensorFlow or PyTorch, and neither can use a GPU."""
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if (torch and torch.cuda.is_available()) or (tf and tf.config.experimental.list_physical_devices("GPU")):
        return
    loaded = " or ".join(f"{module.__name__} {module.__version__}" for module in (tf, torch) if module)
    if loaded:
        raise UsageError(f"--device gpu needs a GPU, and {loaded} sees none. Install its build for CUDA.")


def make_gpu_exact() -> None:
    """Turn TF32 off and deterministic kernels on, in the frameworks that are loaded."""
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    # Older versions of TensorFlow lack these switches, and go by the environment alone.
    if tf and hasattr(tf.config.experimental, "enable_tensor_float_32_execution"):
        tf.config.experimental.enable_tensor_float_32_execution(False)
    if tf and hasattr(tf.config.experimental, "enable_op_determinism"):
        tf.config.experimental.enable_op_determinism()
    if torch:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.use_deterministic_algorithms(True)


def kind_of(devices: Iterable[object]) -> str:
    """`GPU` if there are devices and a framework's name for each means the GPU, or else `CPU`."""
    names = [str(device) for device in devices]
    on_gpu = [name.startswith("cuda") or name.endswith(TENSORFLOW_NAMES[GPU]) for name in names]
    return GPU if on_gpu and all(on_gpu) else CPU
