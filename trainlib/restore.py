"""Reading checkpoints: is one whole, does it fit the model, and warm starts."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib import _tf
from trainlib.arguments import as_path, graph_mode_only
from trainlib.files import readable_prefix

# These say nothing about the checkpoint itself, so they must not cause a fallback.
_NOT_DAMAGE = (
    tf.errors.DeadlineExceededError,
    tf.errors.PermissionDeniedError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnavailableError,
    MemoryError,
    OSError,
)


def damage_in(prefix: str) -> str | None:
    """Why a checkpoint cannot be read, or None. Reading each tensor verifies its checksum."""
    try:
        with readable_prefix(prefix) as readable:
            reader = tf.train.NewCheckpointReader(readable)
            for name, dtype in reader.get_variable_to_dtype_map().items():
                if dtype.is_numpy_compatible:
                    reader.get_tensor(name)
    except _NOT_DAMAGE:
        raise
    except Exception as error:  # The type depends on the damage and on the TensorFlow version.
        return str(error).strip().partition("\n")[0]
    return None


def check_fit(prefix: str, saver: Any) -> None:
    """Raise, naming the variables, unless the checkpoint holds all that `saver` restores.

    TensorFlow names only the first missing one, and lets a resource variable take on another shape.
    """
    with readable_prefix(prefix) as readable:
        reader = tf.train.NewCheckpointReader(readable)
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    variables = _tf.saved_variables(saver)
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in shapes and not any(each.graph.finalized for each in variables.values()):
        return  # Written by tf.train.Checkpoint. The saver translates its names, but needs new ops for that.
    missing = [f"{name} is missing" for name in variables if name not in shapes]
    different = [
        f"{name} is {dtypes[name].name}{shapes[name]} there, {variable.dtype.base_dtype.name}{variable.shape} here"
        for name, variable in variables.items()
        if name in shapes
        and not _tf.slice_of(variable)
        and not (
            dtypes[name] == variable.dtype.base_dtype
            and (variable.shape.is_compatible_with(shapes[name]) or _tf.reshapes(saver))
        )
    ]
    if missing or different:
        error = tf.errors.NotFoundError if missing else tf.errors.InvalidArgumentError
        raise error(
            None,
            None,
            f"The checkpoint {prefix} does not fit the model: {'; '.join(missing + different)}. Train in another "
            "logdir, and start from the variables that do fit with assign_from_checkpoint_fn.",
        )


@graph_mode_only
def assign_from_checkpoint_fn(
    model_path: Any,
    var_list: Iterable[_tf.Variable] | Mapping[str, Any],
    ignore_missing_vars: bool = False,
    reshape_variables: bool = False,
) -> Callable[..., None] | None:
    """Return a function that loads variables from a checkpoint into the session that it is given.

    It also takes (scaffold, session), so it can be a `Scaffold`'s `init_fn` as it is.

    Args:
        model_path: A checkpoint's path prefix, as `tf.train.latest_checkpoint` gives it.
        var_list: Variables, or a dict of them by their name in the checkpoint.
        ignore_missing_vars: Warn of variables that the checkpoint lacks, and load the rest. If it has none of
            them, the result is None.
        reshape_variables: Accept another shape with the same number of elements.
    """
    prefix = as_path(model_path)
    if not prefix:
        raise ValueError(f"model_path is {model_path!r}. Does the directory that it came from hold a checkpoint?")
    wanted = _by_checkpoint_name(var_list)
    if not wanted:
        raise ValueError("var_list is empty.")
    if ignore_missing_vars:
        with readable_prefix(prefix) as readable:
            stored = tf.train.NewCheckpointReader(readable).get_variable_to_shape_map()
        missing = sorted(set(wanted) - set(stored))
        if missing:
            warnings.warn(f"The checkpoint {prefix} lacks {', '.join(missing)}.", stacklevel=3)
        wanted = {name: variable for name, variable in wanted.items() if name in stored}
        if not wanted:
            return None
    reshaped = {
        name: item for name, item in wanted.items() if reshape_variables and isinstance(item, _tf.VARIABLE_TYPE)
    }
    exact = {name: item for name, item in wanted.items() if name not in reshaped}
    saver = tf.train.Saver(exact, allow_empty=True)

    def assign(*scaffold_and_session: Any) -> None:
        session = scaffold_and_session[-1]
        check_fit(prefix, saver)
        with readable_prefix(prefix) as readable:
            saver.restore(session, readable)
            # Saver(reshape=True) fails on resource variables.
            reader = tf.train.NewCheckpointReader(readable)
            for name, variable in reshaped.items():
                value, shape = reader.get_tensor(name), variable.shape.as_list()
                if np.size(value) != np.prod(shape):
                    raise ValueError(f"{name} has shape {np.shape(value)} in {prefix}, which cannot become {shape}.")
                session.run(variable.initializer, {variable.initializer.inputs[1]: np.reshape(value, shape)})

    return assign


def _by_checkpoint_name(var_list: Any) -> dict[str, Any]:
    if isinstance(var_list, Mapping):
        return {name: _tf.as_variable(variable) for name, variable in var_list.items()}
    named: dict[str, Any] = {}
    for variable in map(_tf.as_variable, var_list or []):
        if not isinstance(variable, _tf.VARIABLE_TYPE):
            named[variable.name] = list(variable)  # A partitioned variable.
        elif _tf.slice_of(variable):
            named.setdefault(_tf.slice_of(variable).full_name, []).append(variable)
        else:
            named[variable.op.name] = variable
    return named
