from types import ModuleType

PRELOAD = ["jax"]
GPU_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def sees_gpu(jax: ModuleType) -> bool:
    return bool(jax.default_backend() == "gpu")


def make_exact(jax: ModuleType) -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
