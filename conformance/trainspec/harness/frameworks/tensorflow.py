from types import ModuleType

PRELOAD = ["tensorflow.compat.v1"]
# Without growth, the first worker takes all of the card's memory.
GPU_ENVIRONMENT = {"TF_DETERMINISTIC_OPS": "1", "TF_CUDNN_DETERMINISTIC": "1", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def sees_gpu(tf: ModuleType) -> bool:
    return bool(tf.config.experimental.list_physical_devices("GPU"))


def make_exact(tf: ModuleType) -> None:
    # Older versions lack these switches, and go by the environment alone.
    getattr(tf.config.experimental, "enable_tensor_float_32_execution", bool)(False)
    getattr(tf.config.experimental, "enable_op_determinism", bool)()
