"""What a prepared callable is known to run exactly as `Session.run` does.

The callable compiles a second copy of the step. The two copies share the kernels of the graph's own stateful ops, and
nothing else: any other kernel that remembers something would start again.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.graph.structure import ancestors

# These say where ops run and on how many threads, which holds for the whole session.
_PLACEMENT_SETTINGS = re.compile(
    r"device_count|(gpu|pluggable_device)_options|allow_soft_placement|use_per_session_threads|int\w+_parallelism_threads"
)
_CALLS = re.compile(r"(Stateful)?PartitionedCall|(Stateless)?(If|While|Case)")
# Marked as stateful only so that they are not optimised away.
_STATELESS = {"Assert", "CheckNumerics", "DeepCopy", "PrintV2"}
_ON_A_VARIABLE = re.compile(r"VarHandleOp|Variable(V2|Shape)?|\w+VariableOp|Resource(Apply|Sparse|Scatter|Gather)\w*")
_RANDOM_OPS = re.compile(r"Random\w+|TruncatedNormal|Multinomial")


class Preparable:
    """The questions about one run. Its fetches and feeds are tensors and ops of the session's graph."""

    def __init__(self, session: tf.Session, fetches: Sequence[Any], feeds: Sequence[tf.Tensor]) -> None:
        self._session, self._graph = session, session.graph
        self._fetches, self._feeds = fetches, feeds
        self._ops = ancestors(fetches)
        self._definition = functools.lru_cache(maxsize=None)(functools.partial(_tf.op_def, self._graph))
        self._function_is_stateless = functools.lru_cache(maxsize=None)(self._body_is_stateless)

    @property
    def is_same(self) -> bool:
        fetched = {fetch.name: fetch.dtype for fetch in self._fetches if not isinstance(fetch, tf.Operation)}
        fed = {feed.name: feed.dtype for feed in self._feeds}
        settings = [field for field, value in _tf.config_of(self._session).ListFields() if str(value)]
        return bool(
            self._fetches
            and all(_PLACEMENT_SETTINGS.fullmatch(field.name) for field in settings)
            and all(_is_number(dtype) or dtype.base_dtype == tf.string for dtype in fetched.values())
            and all(map(_is_number, fed.values()))
            and len(fed) == len(self._feeds)
            and fed.keys().isdisjoint(fetched)
            and all(self._is_shared(op) or self._is_stateless(op.type, lambda op=op: op.node_def) for op in self._ops)
        )

    @property
    def needs_no_threads(self) -> bool:
        """Whether no op waits for another thread, as Python ops, queues and datasets may."""
        return all(
            not self._definition(kind).is_stateful
            or kind in _STATELESS
            or _ON_A_VARIABLE.fullmatch(kind)
            or _RANDOM_OPS.fullmatch(kind)
            for kind in {op.type for op in self._ops}
        )

    def _is_shared(self, op: tf.Operation) -> bool:
        # A handle to a tensor is kept by the run that made it, not by a kernel.
        if not hasattr(tf.raw_ops, op.type) or _CALLS.fullmatch(op.type) or "Session" in op.type:
            return False
        definition = self._definition(op.type)
        calls = any("func" in attr.type for attr in definition.attr)
        return bool(definition.is_stateful and (not calls or op.type == "OneShotIterator"))

    def _is_stateless(self, kind: str, node: Any) -> bool:
        """Whether it is one of TensorFlow's own ops, and keeps nothing in its kernel. `node()` gives its NodeDef."""
        if not hasattr(tf.raw_ops, kind) or "Dataset" in kind:
            return False
        definition = self._definition(kind)
        if _CALLS.fullmatch(kind):
            called = [each.name for value in node().attr.values() for each in [value.func, *value.list.func]]
            return all(map(self._function_is_stateless, filter(None, called)))
        if any(attr.name == "seed" for attr in definition.attr):
            return bool(_RANDOM_OPS.fullmatch(kind)) and not (node().attr["seed"].i or node().attr["seed2"].i)
        if any("func" in attr.type for attr in definition.attr):
            return False
        # The state of an op that is given a resource is in that resource.
        given_state = any(argument.type == tf.resource.as_datatype_enum for argument in definition.input_arg)
        return not definition.is_stateful or given_state or kind in _STATELESS

    def _body_is_stateless(self, function: str) -> bool:
        nodes = _tf.function_def(self._graph, function).node_def
        return all(self._is_stateless(node.op, lambda node=node: node) for node in nodes)


def _is_number(dtype: tf.DType) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool)
