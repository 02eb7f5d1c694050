"""The types of what callers pass in, and the checks on it."""

from __future__ import annotations

import functools
import numbers
import os
from typing import Any, Callable, Iterable, Mapping, TypeVar, Union, cast

import numpy as np
import tensorflow.compat.v1 as tf

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
Path = Union[str, bytes, os.PathLike, None]
Scalar = Union[float, tf.Tensor, tf.Variable]
Gradient = Union[tf.Tensor, tf.IndexedSlices, None]
# Tensors and ops in any nesting, as `Session.run` takes them, and the tensors of a dataset's element likewise.
Fetches = Any
Batch = Any
Feeds = Mapping[tf.Tensor, Any]


class EagerModeError(RuntimeError, ValueError):
    """A graph function was called eagerly. TensorFlow raises one base class for that, TF-GAN the other."""


def graph_mode_only(function: Function) -> Function:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            raise EagerModeError(
                f"{function.__qualname__} works on a graph, but TensorFlow is executing eagerly. "
                "Build the model and make this call inside `with tf.Graph().as_default():`, "
                "or begin the program with `tf.compat.v1.disable_v2_behavior()`."
            )
        return function(*args, **kwargs)

    return cast(Function, checked)


def eager_mode_only(function: Function) -> Function:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16):
            raise RuntimeError(f"{function.__name__} needs TensorFlow 2.16 or later, not {tf.__version__}.")
        if not tf.executing_eagerly():
            raise RuntimeError(f"{function.__name__} must be called eagerly, outside any graph or tf.function.")
        return function(*args, **kwargs)

    return cast(Function, checked)


def is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_non_negative(name: str, value: Any) -> None:
    """Accept a number that is at least 0, or a scalar tensor, whose value is not known yet."""
    if tf.is_tensor(value):
        if not value.shape.is_compatible_with([]):
            raise ValueError(f"{name} must be a scalar, but has shape {value.shape}.")
    elif not is_number(value) or not value >= 0:
        raise ValueError(f"{name} must be a non-negative number or a scalar tensor, not {value!r}.")


def check_clip_limit(name: str, value: Any) -> None:
    check_non_negative(name, value)
    if not tf.is_tensor(value) and value == 0:
        raise ValueError(f"{name} is 0, which would make every gradient zero. To turn clipping off, leave it out.")


def check_count(name: str, value: Any, minimum: int = 0) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_counts(**counts: int) -> None:
    for name, value in counts.items():
        check_count(name, value)


def distinct(items: Iterable[Item]) -> list[Item]:
    """Each object once. Tensors and variables cannot be hashed in TensorFlow 2 mode."""
    return list({id(item): item for item in items}.values())


def as_dtype(value: Any, dtype: tf.DType) -> Any:
    """Like `tf.cast`, without rounding a Python float to float32 on the way."""
    if tf.is_tensor(value):
        return tf.cast(value, dtype)
    return tf.constant(np.asarray(value, dtype.as_numpy_dtype))


def as_path(path: Path) -> str:
    return "" if path is None else os.fsdecode(path)
