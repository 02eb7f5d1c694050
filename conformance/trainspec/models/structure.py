"""What a graph's wiring says: which ops a step runs, and which of them write to a variable."""

from __future__ import annotations

import re
from typing import Any, Iterable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

Operation = Any
Tensor = Any

_VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_WRITES = re.compile(r"Assign|Apply|Scatter|CountUpTo|RngReadAndSkip|^Stateful(Uniform|Standard|Truncated|Random)")
_FORWARDS = re.compile(r"(Ref)?(Identity|Switch|Enter)")


class Variable(NamedTuple):
    """A variable, found by its op, because one that is in no collection has no Python object within reach.

    Attributes:
        collection: "global", "local", or "" for neither.
        writers: The ops that can change it, its initializer aside.
    """

    op: Operation
    trainable: bool
    collection: str
    initializer: Operation | None
    writers: frozenset[Operation]

    @property
    def name(self) -> str:
        return str(self.op.name)

    @property
    def dtype(self) -> Any:
        return self.op.get_attr("dtype")

    @property
    def is_numeric(self) -> bool:
        """Whether it is an array of numbers with a fixed shape, which is what can be traced."""
        numbers = self.dtype.is_floating or self.dtype.is_integer or self.dtype.is_complex or self.dtype.is_bool
        return bool(numbers and tf.TensorShape(self.op.get_attr("shape")).is_fully_defined())


def ancestors(ops: Iterable[Operation], control: bool = True) -> set[Operation]:
    """The ops that run when `ops` do, themselves included. Without `control`, only those whose values they use."""
    found = set(ops)
    pending = list(found)
    while pending:
        op = pending.pop()
        for parent in [tensor.op for tensor in op.inputs] + (list(op.control_inputs) if control else []):
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def is_variable(op: Operation) -> bool:
    return op.type in _VARIABLE_OPS


class Functions:
    """Looks into the bodies of `tf.function` calls, and of TensorFlow 2's conditionals and loops."""

    def __init__(self, graph: Any) -> None:
        self._by_name = {function.signature.name: function for function in graph.as_graph_def().library.function}

    def _called_by(self, node: Any) -> list[Any]:
        names = [node.op, *(f.name for value in node.attr.values() for f in [value.func, *value.list.func])]
        return [self._by_name[name] for name in names if name in self._by_name]

    def _nodes_in(self, node: Any) -> Iterator[Any]:
        for function in self._called_by(node):
            for inner in function.node_def:
                yield inner
                yield from self._nodes_in(inner)

    def nodes_in(self, op: Operation) -> list[Any]:
        return list(self._nodes_in(op.node_def)) if self._by_name and op.type != "Const" else []

    def writes(self, node: Any, from_end: int) -> bool:
        """Whether a node writes to its input `from_end`, a negative index: inputs and arguments align at the end."""
        functions = self._called_by(node)
        if not functions:
            return bool(_WRITES.search(node.op))
        arguments = [(f, f.signature.input_arg) for f in functions]
        return any(len(args) >= -from_end and self._body_writes(f, args[from_end].name) for f, args in arguments)

    def _body_writes(self, function: Any, handle: str) -> bool:
        for node in function.node_def:
            inputs = [name.partition(":")[0] for name in node.input if not name.startswith("^")]
            for index in (index for index, name in enumerate(inputs) if name == handle):
                if self.writes(node, index - len(inputs)):
                    return True
                if node.op == "Identity" and self._body_writes(function, node.name):
                    return True
        return False


def _writers(handle: Tensor, functions: Functions) -> Iterator[Operation]:
    for op in handle.consumers():
        if _FORWARDS.fullmatch(op.type):
            for output in filter(_is_handle, op.outputs):
                yield from _writers(output, functions)
            continue
        places = [index - len(op.inputs) for index, tensor in enumerate(op.inputs) if tensor is handle]
        # A ref variable is also an input of the ops that only read it, as the value to assign for instance.
        if handle.dtype != tf.resource and op.type.startswith("Assign"):
            places = [place for place in places if place == -len(op.inputs)]
        if any(functions.writes(op.node_def, place) for place in places):
            yield op


def _is_handle(tensor: Tensor) -> bool:
    return bool(tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype)


def find_variables(graph: Any, functions: Functions) -> dict[str, Variable]:
    """Every variable of the graph, in the order of creation."""
    keys = tf.GraphKeys
    trainable, local, shared = (
        {variable.op: variable for variable in graph.get_collection(key)}
        for key in (keys.TRAINABLE_VARIABLES, keys.LOCAL_VARIABLES, keys.GLOBAL_VARIABLES)
    )
    known = {**trainable, **local, **shared}
    found = {}
    for op in filter(is_variable, graph.get_operations()):
        writers = set(_writers(op.outputs[0], functions))
        by_name = next((writer for writer in writers if writer.name == f"{op.name}/Assign"), None)
        initializer = known[op].initializer if op in known else by_name
        collection = "global" if op in shared else "local" if op in local else ""
        found[op.name] = Variable(op, op in trainable, collection, initializer, frozenset(writers - {initializer}))
    return found
