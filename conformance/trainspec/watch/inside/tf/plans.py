"""What one set of fetches does in a session's graph, as far as training goes."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from trainspec.watch.inside.events import Value
from trainspec.watch.inside.ledger import Entry, ledger
from trainspec.watch.inside.tf import wiring

MODEL = "the model"
_PIPELINES = ("IteratorGetNext", "QueueDequeue")
_WRITERS = ("Assign", "Apply", "ResourceApply", "SparseApply", "ResourceSparseApply", "Scatter", "ResourceScatter")
_CARRIERS = ("Switch", "RefSwitch", "Enter", "RefEnter")


class Taken(NamedTuple):
    """A call of tf.gradients, with the gradient of each variable's op."""

    loss: Any
    gradients: dict[Any, Any]
    where: str


class Applied(NamedTuple):
    """A call of an optimizer's apply_gradients, on these variables' ops."""

    name: str
    where: str
    variables: list[Any]
    rate: Any
    op: Any
    hyperparameters: Mapping[str, Value] = {}


class Switch(NamedTuple):
    """A dropout or a batch norm, which is on unless all of `tensor` equals `off`. Without a tensor it is always on."""

    name: str
    tensor: Any = None
    off: bool = False
    is_by_mode: bool = False


def entry_of(variable: Any) -> Entry:
    op = wiring.variable_op(variable)
    element: Any = getattr(variable, "_value", None) if hasattr(variable, "path") else variable
    entry = ledger.entry(op, op.name, element._as_graph_element() if hasattr(element, "_as_graph_element") else element)
    entry.model, entry.where = MODEL, entry.where or wiring.place_of(op)
    return entry


def entry_at(op: Any) -> Entry:
    return ledger.entries[id(op)]


class Plan:
    """Attributes:
    ops: All that the run runs.
    written: The ops of the variables that it writes.
    taken: The gradients that it takes.
    inputs: The batch, in the order of creation.
    """

    def __init__(self, graph: Any, fetched: list[Any], fed: list[Any], taken: list[Taken]) -> None:
        self._graph, self._fed = graph, {tensor.name for tensor in fed}
        self.ops = self._needed([getattr(one, "op", one) for one in fetched])
        self.variables = {wiring.variable_op(one): one for one in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
        self.trainable = {wiring.variable_op(one) for one in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
        self.trainable.update(op for one in taken for op in one.gradients)
        for variable in self.variables.values():
            entry_of(variable)
        self.written = {variable for op in self.ops for variable in self._writes(op)}
        self.taken = [
            one for one in taken if any(_values(g).op in self.ops for g in one.gradients.values() if g is not None)
        ]
        piped = [tensor for op in self.ops if op.type.startswith(_PIPELINES) for tensor in op.outputs]
        inputs = [
            tensor
            for tensor in [*fed, *piped]
            if tensor.op in self.ops and tensor.shape.ndims != 0 and tensor.dtype != tf.string
        ]
        self.inputs = sorted(inputs, key=lambda tensor: (tensor.op._id, tensor.value_index))
        self.runs_model = bool(self.inputs and self.trainable & self.ops and not self.written & self.trainable) or bool(
            self.taken
        )
        self.switches = [one for op in sorted(self.ops, key=lambda op: op._id) for one in self._switches(op)]

    def _needed(self, ops: list[Any]) -> set[Any]:
        needed = set(ops)
        for op in ops:
            needed.update(tensor.op for tensor in op.inputs if tensor.name in self._fed)
            before = [*(tensor.op for tensor in op.inputs if tensor.name not in self._fed), *op.control_inputs]
            ops += [one for one in dict.fromkeys(before) if one not in needed]
            needed.update(before)
        return needed

    def comes_free(self, tensor: Any) -> bool:
        """Whether fetching it too has no side effect, and needs no further feed."""
        if not isinstance(tensor, tf.Tensor) or tensor.graph is not self._graph or tensor.op._control_flow_context:
            return False
        more = wiring.upstream([tensor.op], lambda op: op in self.ops)
        is_harmless = (
            op in self.ops or not (op.op_def.is_stateful or op.type == "Placeholder") or op.type in wiring.READS
            for op in more
        )
        return self._graph.is_fetchable(tensor) and all(is_harmless)

    def _writes(self, op: Any) -> Iterator[Any]:
        if op.type.startswith(_WRITERS):
            tensor = op.inputs[0]
            while tensor.op.type in _CARRIERS:
                tensor = tensor.op.inputs[0]
            yield tensor.op
        elif op.type in ("If", "StatefulPartitionedCall"):
            for function in self._functions(op):
                # A branch gets the op's inputs after the condition.
                given = dict(
                    zip((arg.name for arg in function.signature.input_arg), list(op.inputs)[op.type == "If" :])
                )
                for node in function.node_def:
                    if node.op.startswith(_WRITERS) or node.op in ("If", "StatefulPartitionedCall"):
                        names = node.input[:1] if node.op.startswith(_WRITERS) else node.input
                        yield from (
                            given[name].op for name in names if name in given and given[name].dtype == tf.resource
                        )

    def _functions(self, op: Any) -> list[Any]:
        names = [op.get_attr(key).name for key in ("f", "then_branch", "else_branch") if key in op.node_def.attr]
        functions = [self._graph._functions[name] for name in names]
        return [getattr(function, "cached_definition", None) or function.definition for function in functions]

    def _switches(self, op: Any) -> Iterator[Switch]:
        name = op.name.rpartition("/")[0] or op.name
        mask = (
            next((user for user in op.outputs[0].consumers() if user.type == "GreaterEqual"), None)
            if op.type == "RandomUniform"
            else None
        )
        context = op._control_flow_context
        if op.type in ("If", "StatelessIf") and any(map(_trains, self._functions(op)[0].node_def)):
            yield Switch(name, op.inputs[0], is_by_mode=True)
        elif context and hasattr(context, "branch") and _trains(op.node_def):
            yield Switch(name, context.pred, off=not context.branch, is_by_mode=True)
        elif mask and "dropout" in op.name.lower():
            yield Switch(mask.name.rpartition("/")[0], mask.outputs[0], off=True)
        elif op.type != "RandomUniform" and _trains(op.node_def) and not context:
            yield Switch(name)


def _trains(node: Any) -> bool:
    is_norm = node.op.startswith("FusedBatchNorm") and "Grad" not in node.op and node.attr["is_training"].b
    return is_norm or (node.op == "RandomUniform" and "dropout" in node.name.lower())


def _values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
