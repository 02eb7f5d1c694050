"""Reading a checkpoint into a session: whether it fits the model, resuming, and warm starts."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Fetches, Path, as_path, graph_mode_only
from trainlib.core.logdir.stored import check_is_prefix, contents_of, readable_prefix
from trainlib.graph.structure import as_operation


def check_fit(prefix: str, saver: tf.train.Saver) -> None:
    """Raise, naming the variables, unless the checkpoint holds all that `saver` restores.

    TensorFlow names only the first missing one, and lets a resource variable take on another shape.
    """
    shapes, dtypes = contents_of(prefix)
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


class Restorer:
    """Resumes from a checkpoint that fits, or from None. It takes the saver's place while a session is prepared.

    A saved iterator can be restored only once it is initialised, and starts again whenever it is initialised after
    that. So it is left out at first, and `resume_input` follows whatever may have initialised it. Inference goes
    without: training's place in its input means nothing there.
    """

    def __init__(self, saver: tf.train.Saver, checkpoint: str | None, with_input: bool) -> None:
        self.checkpoint, self._with_input = checkpoint, with_input
        self._saver = saver
        if checkpoint is not None:
            check_fit(checkpoint, saver)
        ops = _grouped_by(as_operation(saver.saver_def.restore_op_name)) if saver.saver_def else []
        self.iterators = [op for op in ops if op.type == "DeserializeIterator"]
        self._rest = [op for op in ops if op.type != "DeserializeIterator"]

    def restore(self, session: tf.Session, checkpoint: str) -> None:
        if self.iterators:
            session = _Substituting(session, self._saver.saver_def.restore_op_name, self._rest)
        with readable_prefix(checkpoint) as readable:
            self._saver.restore(session, readable)

    def resume_input(self, session: tf.Session, last_chance: bool = False) -> None:
        if not (self.checkpoint and self._with_input):
            return
        uninitialised = () if last_chance else (tf.errors.FailedPreconditionError,)
        for op in self.iterators:
            with readable_prefix(self.checkpoint) as readable, contextlib.suppress(*uninitialised):
                session.run(op, {self._saver.saver_def.filename_tensor_name: readable})


def _grouped_by(op: tf.Operation) -> list[tf.Operation]:
    return [leaf for inner in op.control_inputs for leaf in _grouped_by(inner)] if op.type == "NoOp" else [op]


class _Substituting:
    """A session that runs other ops in place of the one of a given name."""

    def __init__(self, session: tf.Session, name: str, ops: list[tf.Operation]) -> None:
        self._session, self._name, self._ops = session, name, ops

    def run(self, fetches: Fetches, *args: Any, **kwargs: Any) -> Any:
        replaced = isinstance(fetches, str) and fetches == self._name
        return self._session.run(self._ops if replaced else fetches, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)


@graph_mode_only
def assign_from_checkpoint_fn(
    model_path: Path,
    var_list: Iterable[tf.Variable] | Mapping[str, Any],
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
        check_is_prefix(prefix)
        stored, _ = contents_of(prefix)
        missing = sorted(set(wanted) - set(stored))
        if missing:
            warnings.warn(f"The checkpoint {prefix} lacks {', '.join(missing)}.", stacklevel=3)
        wanted = {name: variable for name, variable in wanted.items() if name in stored}
        if not wanted:
            return None
    whole = {name: item for name, item in wanted.items() if isinstance(item, _tf.VARIABLE_TYPE)}
    reshaped = whole if reshape_variables else {}
    exact = {name: item for name, item in wanted.items() if name not in reshaped}
    saver = tf.train.Saver(exact, allow_empty=True)

    def assign(*scaffold_and_session: Any) -> None:
        session = scaffold_and_session[-1]
        check_is_prefix(prefix)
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
