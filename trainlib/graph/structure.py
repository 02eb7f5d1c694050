"""Questions about the structure of a graph."""

from __future__ import annotations

import re
from typing import Any, Iterable

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Fetches
from trainlib.core.endings import OtherInputEnded

_MAY_READ = re.compile(r"^(Stateful)?PartitionedCall$|^(If|While|Case|PyFunc|EagerPyFunc)$")


def private_key(name: str) -> tuple[str, str]:
    """A collection key that stays out of exported meta graphs, which hold string keys only."""
    return ("trainlib", name)


def as_operation(element: Any) -> tf.Operation:
    element = getattr(element, "graph", tf.get_default_graph()).as_graph_element(element)
    return element if isinstance(element, tf.Operation) else element.op


def ancestors(elements: Iterable[Any]) -> set[tf.Operation]:
    """The ops that run when `elements` are fetched, themselves included."""
    found = {as_operation(element) for element in elements}
    pending = list(found)
    while pending:
        op = pending.pop()
        for parent in [tensor.op for tensor in op.inputs] + list(op.control_inputs):
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def check_input(
    error: Exception, train_ops: Fetches, fetches: Fetches, reader: str, feeds: bool, has_limit: bool
) -> None:
    """Raise unless it is the training input that ended. A reader that `feeds` the step has an input of its own."""
    is_ours = is_training_input(error, train_ops, fetches)
    if not is_ours:
        raise OtherInputEnded(reader, error, has_limit, is_sure=is_ours is not None and not feeds)


def is_training_input(error: Exception, train_ops: Fetches, fetches: Fetches = None) -> bool | None:
    """Whether what ran out is what a train op reads, or None if that cannot be told.

    `fetches` are those of the run that raised, if it was a training step.
    """
    upstream = ancestors(tensors_in([train_ops, tf.get_collection(tf.GraphKeys.TRAIN_OP)]))
    op, message = getattr(error, "op", None), getattr(error, "message", "")
    # An op inside a function is not in the graph, where another may have its name.
    in_a_function = "function_node" in message or ("[[" in message if op is None else _tf.may_be_misnamed(op))
    if fetches is not None and (in_a_function or op is None):
        readers = (op for op in ancestors(tensors_in(fetches)) - upstream if _MAY_READ.search(op.type))
        return None if any(readers) else True
    if in_a_function or op is None:
        return None if in_a_function else False
    handles = {tensor.op for tensor in op.inputs if tensor.dtype == tf.resource}
    if fetches is None and any("FromStringHandle" in handle.type for handle in handles):
        return None  # It reads whichever iterator it is fed.
    return op in upstream or bool(handles & upstream)


def done_or_skipped(update: Any) -> Any:
    """Something to wait for in place of an update op. One in a branch that is not taken never finishes."""
    op = update if isinstance(update, tf.Operation) else getattr(update, "op", None)
    if not isinstance(op, tf.Operation):
        return update
    contexts = _tf.contexts_around(op)
    inside_function = op.graph is not tf.get_default_graph() and op.graph.building_function
    if inside_function or any(context.IsWhileContext() for context in contexts):
        raise ValueError(
            f"The update op {op.name} was made inside a loop, a function or a TensorFlow 2 conditional, where the "
            "train op cannot run it. Make that code's result depend on it, and leave it out of the update ops."
        )
    if not contexts:
        return update
    with tf.control_dependencies([op]):
        done = tf.identity(contexts[0].pred)
    skipped = [tf.raw_ops.Switch(data=each.pred, pred=each.pred)[1 - each.branch] for each in contexts]
    return tf.raw_ops.Merge(inputs=[done, *skipped]).output


def tensors_in(fetches: Fetches) -> list[Any]:
    """The tensors, ops, variables and names in a structure of fetches, those inside sparse tensors too."""
    found = []
    for leaf in leaves(fetches):
        if isinstance(leaf, (tf.SparseTensor, tf.IndexedSlices)):
            found += [leaf.indices, leaf.values]
        elif isinstance(leaf, _tf.GRAPH_ELEMENTS):
            found.append(leaf)
    return found


def leaves(structure: Any) -> list[Any]:
    """Flatten nested lists, tuples and dicts. Unlike `tf.nest`, this never sorts keys, which may be tensors."""
    if isinstance(structure, dict):
        structure = structure.values()
    elif not isinstance(structure, (list, tuple)):
        return [structure]
    return [leaf for item in structure for leaf in leaves(item)]
