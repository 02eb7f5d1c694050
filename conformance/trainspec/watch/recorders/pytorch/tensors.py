"""From tensors to arrays and summaries."""

from __future__ import annotations

import collections.abc
import copy
import functools
import types
from typing import Any, Callable, Iterable, Iterator, Mapping, Tuple, Union

import numpy as np
import torch

from trainspec.watch import summaries
from trainspec.watch.events import Tensors

Kinds = Union[type, Tuple[type, ...]]
# A model may be given arrays, and convert them itself.
INPUTS = (torch.Tensor, np.ndarray)
_MAPPINGS = (dict, collections.abc.Mapping)


def tensors_in(value: object, depth: int = 4, kinds: Kinds = torch.Tensor) -> Iterator[torch.Tensor]:
    if isinstance(value, kinds):
        yield value
    elif depth and isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item, depth - 1, kinds)
    elif depth and isinstance(value, _MAPPINGS):
        yield from tensors_in(list(value.values()), depth, kinds)
    elif depth and _is_record(value):
        yield from tensors_in(vars(value), depth, kinds)


def with_tensors(value: object, replace: Callable[..., object], depth: int = 4, kinds: Kinds = torch.Tensor) -> Any:
    """The same structure, with what `tensors_in` finds replaced."""
    if isinstance(value, kinds):
        return replace(value)
    if next(tensors_in(value, depth, kinds), None) is None:
        return value
    if isinstance(value, _MAPPINGS):
        items = {key: with_tensors(item, replace, depth - 1, kinds) for key, item in value.items()}
        # A tokenizer's output is also read by attribute.
        return type(value)(items) if isinstance(value, collections.UserDict) else items
    if isinstance(value, (tuple, list)):
        parts = [with_tensors(item, replace, depth - 1, kinds) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    record = copy.copy(value)
    vars(record).update(with_tensors(vars(value), replace, depth, kinds))
    return record


def _is_record(value: object) -> bool:
    is_record = hasattr(type(value), "__dataclass_fields__") or isinstance(value, types.SimpleNamespace)
    return is_record and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has values to read, which one inside a function transform has not."""
    return not (tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor, and not a shard, a sparse or a quantized one."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_ordinary and is_plain(tensor) and tensor.numel() > 0


def unobserved(function: Callable[..., None]) -> Callable[..., None]:
    """What the watch does with a tensor must not be taken for an operation of the script."""

    def wrapper(*args: object) -> None:
        with torch._C.DisableTorchFunction():
            function(*args)

    return wrapper


def is_in_function() -> bool:
    """Whether an `autograd.Function` is running, as in reentrant checkpointing and in fused losses."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_array(tensor: torch.Tensor) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor = dense(tensor).cpu()
    tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    # `numpy()` would forbid resizing the storage for good, and offloading frees parameters that way.
    is_shared = tensor.is_floating_point() and type(tensor) is torch.Tensor and hasattr(np, "from_dlpack")
    array: np.ndarray = np.from_dlpack(tensor) if is_shared else tensor.numpy()
    return array


@functools.lru_cache(maxsize=None)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(summaries.positions(size)).to(device)


def _sampled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).index_select(0, _positions(tensor.numel(), tensor.device))  # MPS has no `take`.


def totals(tensor: torch.Tensor) -> np.ndarray:
    """As `summaries.totals`. The columns are added up where the tensor is."""
    plain = dense(tensor)
    table = plain.reshape(-1, plain.shape[-1] if plain.ndim > 1 else 1).float()
    return summaries.folded(len(table), as_array(table.sum(0)), as_array(torch.linalg.vector_norm(table, dim=0)) ** 2)


def summarised(tensors: Mapping[str, torch.Tensor], with_sums: bool = True, from_sample: bool = False) -> Tensors:
    """As `summaries.summary`. The short form is made where the tensors are, and may take the sample's norm."""
    if with_sums or not tensors:
        return {name: summaries.summary(as_array(tensor), with_sums) for name, tensor in tensors.items()}
    plain = [dense(tensor) if tensor.numel() else torch.zeros(1) for tensor in tensors.values()]
    device = plain[0].device
    samples = torch.stack([_sampled(tensor).to(device) for tensor in plain])
    norms = _norm(samples, 1) if from_sample else torch.stack([_norm(tensor).to(device) for tensor in plain])
    return dict(zip(tensors, np.concatenate([as_array(norms)[:, None], as_array(samples)], 1)))


def _norm(tensor: torch.Tensor, axis: int | None = None) -> torch.Tensor:
    return torch.linalg.vector_norm(tensor, dim=axis, dtype=torch.promote_types(tensor.dtype, torch.float32))


def is_zero(tensor: torch.Tensor) -> bool:
    plain = dense(tensor)
    if not plain.numel():
        return True
    # Dead units can leave the sample empty. The extremes are found four times as fast as `any`.
    return not (_sampled(plain).any() or any(plain.aminmax()))


def sample(tensor: torch.Tensor) -> np.ndarray:
    return as_array(_sampled(dense(tensor))).astype(np.float64)


def sample_digest(tensors: Iterable[torch.Tensor]) -> int:
    return summaries.digest(np.array([sample(one) for one in tensors if one.is_floating_point() and is_whole(one)]))


def digest(tensor: torch.Tensor) -> int:
    return summaries.digest(as_array(tensor))
