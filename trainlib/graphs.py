"""Questions about the structure of a graph."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow.compat.v1 as tf

from trainlib._tf import Operation


def private_key(name: str) -> tuple[str, str]:
    """A collection key that stays out of exported meta graphs, which hold string keys only."""
    return ("trainlib", name)


def as_operation(element: Any) -> Operation:
    element = getattr(element, "graph", tf.get_default_graph()).as_graph_element(element)
    return element if isinstance(element, tf.Operation) else element.op


def ancestors(elements: Iterable[Any]) -> set[Operation]:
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


def leaves(structure: Any) -> list[Any]:
    """Flatten nested lists, tuples and dicts. Unlike `tf.nest`, this never sorts keys, which may be tensors."""
    if isinstance(structure, dict):
        structure = structure.values()
    elif not isinstance(structure, (list, tuple)):
        return [structure]
    return [leaf for item in structure for leaf in leaves(item)]
