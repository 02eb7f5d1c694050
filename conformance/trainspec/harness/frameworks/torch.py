import contextlib
import datetime
import os
import socket
from types import ModuleType
from typing import Iterator

# The first optimizer imports the second, which takes seconds.
PRELOAD = ["torch", "torch._dynamo"]
GPU_ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


def sees_gpu(torch: ModuleType) -> bool:
    return bool(torch.cuda.is_available())


def make_exact(torch: ModuleType) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.use_deterministic_algorithms(True)


@contextlib.contextmanager
def single_threaded(torch: ModuleType) -> Iterator[None]:
    """The variable is for new processes, whose arithmetic must be the same as this one's."""
    if "OMP_NUM_THREADS" in os.environ:
        yield
        return
    before, os.environ["OMP_NUM_THREADS"] = torch.get_num_threads(), "1"
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        os.environ.pop("OMP_NUM_THREADS", None)


@contextlib.contextmanager
def joined(torch: ModuleType, rank: int, count: int, folder: str) -> Iterator[None]:
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    patience = datetime.timedelta(seconds=30)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", patience, world_size=count, rank=rank)
    yield
    # Or the first to end would close its sockets under the others.
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
