"""What a graph's wiring says: which ops a step runs, and which of them write to a variable."""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import Iterable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from trainspec.watch.traversal import Node, reached, reached_back

_WRITES = re.compile(r"Assign|Apply|Scatter|CountUpTo|RngReadAndSkip|^Stateful(Uniform|Standard|Truncated|Random)")
_FORWARDS = re.compile(r"(Ref)?(Identity|Switch|Enter)")


@dataclasses.dataclass
class Variable:
    """Found by its op, because one that is in no collection has no Python object within reach.

    Attributes:
        collection: "global", "local" or "".
        used, written: What a step does with it.
        writers: The ops that can change it, its initializer aside.
        is_traced: Whether it is an array of numbers with a fixed shape.
    """

    name: str
    dtype: np.dtype
    trainable: bool
    collection: str
    used: bool
    written: bool
    op: tf.Operation
    initializer: tf.Operation
    writers: set[tf.Operation]
    is_traced: bool


def parents(op: tf.Operation, control: bool = True) -> list[tf.Operation]:
    return [tensor.op for tensor in op.inputs] + (list(op.control_inputs) if control else [])


def ancestors(ops: Iterable[tf.Operation], control: bool = True) -> set[tf.Operation]:
    """The ops that run when `ops` do, themselves included. Without `control`, only those whose values they use."""
    return set(reached(ops, lambda op: parents(op, control)))


def descendants(ops: Iterable[tf.Operation], among: Iterable[tf.Operation], control: bool = True) -> set[tf.Operation]:
    return reached_back(ops, among, lambda op: parents(op, control))


def is_variable(op: tf.Operation) -> bool:
    return op.type in ("VarHandleOp", "VariableV2", "Variable")


class Functions:
    """Looks into the bodies of `tf.function` calls, and of TensorFlow 2's conditionals and loops."""

    def __init__(self, graph: tf.Graph) -> None:
        self._written: dict[str, set[str]] = {}
        self.by_name = {function.signature.name: function for function in graph.as_graph_def().library.function}

    def _called_by(self, node: tf.NodeDef) -> list[FunctionDef]:
        names = [node.op, *(f.name for value in node.attr.values() for f in [value.func, *value.list.func])]
        return [self.by_name[name] for name in names if name in self.by_name]

    def nodes_in(self, node: tf.NodeDef) -> Iterator[tf.NodeDef]:
        for function in self._called_by(node):
            for inner in function.node_def:
                yield inner
                yield from self.nodes_in(inner)

    def written_inputs(self, node: tf.NodeDef, inputs: Sequence[Node]) -> Sequence[Node]:
        """Those of a node's inputs that it writes to. Inputs and a function's arguments align at the end."""
        functions = self._called_by(node)
        if not functions:
            return inputs if _WRITES.search(node.op) else []
        found = []
        for function in functions:
            written = self._written_in(function)
            pairs = zip(reversed(inputs), reversed(function.signature.input_arg))
            found += [given for given, argument in pairs if argument.name in written]
        return found

    def _written_in(self, function: FunctionDef) -> set[str]:
        if function.signature.name not in self._written:
            written: list[str] = []
            forwarded = {}
            for node in function.node_def:
                inputs = [name.partition(":")[0] for name in node.input if not name.startswith("^")]
                written += self.written_inputs(node, inputs)
                if node.op == "Identity":
                    forwarded[node.name] = inputs
            self._written[function.signature.name] = set(reached(written, lambda name: forwarded.get(name, ())))
        return self._written[function.signature.name]


def _writers_by_handle(graph: tf.Graph, functions: Functions) -> dict[str, list[tf.Operation]]:
    writers = collections.defaultdict(list)
    for op in graph.get_operations():
        inputs = list(op.inputs)
        if any(map(_is_handle, inputs)):
            for tensor in functions.written_inputs(op.node_def, inputs):
                # A ref variable is also an input of the ops that only read it, as the value to assign for instance.
                if tensor.dtype == tf.resource or tensor is inputs[0] or not op.type.startswith("Assign"):
                    writers[tensor.name].append(op)
    return writers


def _forwarded(handle: tf.Tensor) -> list[tf.Tensor]:
    return [t for op in handle.consumers() if _FORWARDS.fullmatch(op.type) for t in op.outputs if _is_handle(t)]


def _is_handle(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype)


def find_variables(graph: tf.Graph, functions: Functions, step: set[tf.Operation]) -> dict[str, Variable]:
    """Every variable of the graph, in the order of creation."""
    keys = tf.GraphKeys
    trainable, local, shared = (
        {variable.op: variable for variable in graph.get_collection(key)}
        for key in (keys.TRAINABLE_VARIABLES, keys.LOCAL_VARIABLES, keys.GLOBAL_VARIABLES)
    )
    known = {**trainable, **local, **shared}
    by_handle = _writers_by_handle(graph, functions)
    found = {}
    for op in filter(is_variable, graph.get_operations()):
        writers = {writer for handle in reached(op.outputs, _forwarded) for writer in by_handle[handle.name]}
        by_name = next((writer for writer in writers if writer.name == f"{op.name}/Assign"), None)
        initializer = known[op].initializer if op in known else by_name
        collection = "global" if op in shared else "local" if op in local else ""
        dtype, writers = op.get_attr("dtype"), writers - {initializer}
        numeric = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
        kind = np.dtype(dtype.as_numpy_dtype if numeric else object)
        is_traced = numeric and tf.TensorShape(op.get_attr("shape")).is_fully_defined()
        use = op in trainable, collection, op in step, bool(writers & step)
        found[op.name] = Variable(op.name, kind, *use, op, initializer, writers, is_traced)
    return found
