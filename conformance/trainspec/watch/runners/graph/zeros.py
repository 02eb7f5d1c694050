"""Proves that an update is zero for good.

A few steps without a change prove nothing: a learning rate may be warming up, and a bias before batch norm has a
gradient that cancels. So zeros are followed through the graph from places that will stay zero.
"""

from __future__ import annotations

import re

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.watch.events import Tensors
from trainspec.watch.recordings.recording import PARAMETER
from trainspec.watch.runners.graph.session import Session
from trainspec.watch.runners.graph.structure import ancestors, descendants

_ZERO_IF_ANY = re.compile(r"Mul|MulNoNan|(Batch)?MatMul(V\d)?|Einsum|Conv\dD.*|DepthwiseConv2dNative.*|Relu6?Grad")
_ZERO_IF_ALL = re.compile(
    r"Add(V2|N)?|Sub|BiasAdd(Grad)?|Sum|Mean|Neg|Cast|Identity|Snapshot|DeepCopy|CheckNumerics|ReadVariableOp|Reshape"
    r"|Squeeze|ExpandDims|Transpose|Tile|BroadcastTo|ConcatV2|Pack|Slice|StridedSlice(Grad)?|Pad|Fill|Select(V2)?"
    r"|(Resource)?Gather(V2)?|UnsortedSegmentSum|Tanh|Relu6?|LeakyRelu|Elu|Square"
)
_ZERO_IF_INPUT = {"RealDiv": 0, "DivNoNan": 0, "TanhGrad": 1, "SigmoidGrad": 1, "LeakyReluGrad": 0, "EluGrad": 0}
_FACTORS_OF_AN_UPDATE = ("lr", "alpha", "grad", "delta", "updates")


def stuck_variables(session: Session, still: Tensors) -> dict[str, str]:
    """Those of the unchanged trainable variables that cannot change later either, each with the origin of its zero."""
    model = session.model
    suspects = (model.variables[name] for name in still)
    writers = {v.name: v.writers & model.ops for v in suspects if v.trainable and v.written}
    upstream = ancestors([op for ops in writers.values() for op in ops], control=False)
    ops = [op for op in model.graph.get_operations() if op in upstream]
    lasting = _lasting_zeros(session, still, ops)
    stuck = dict.fromkeys(writers, "")
    while True:
        # Zero layers can hold each other at zero. Assume that all do, and drop those that the proof fails for.
        zeros = dict(lasting)
        for name, variable in model.variables.items():
            fixed = name in stuck or not variable.written
            if fixed and name in still and not still[name].any():
                zeros[variable.op.outputs[0]] = f"{name} is zero"
        for op in ops:
            origin = _origin(op, zeros)
            if origin:
                zeros.setdefault(op.outputs[0], origin)
        origins = {name: [_update_origin(op, zeros) for op in writers[name]] for name in stuck}
        proven = {name: found[0] for name, found in origins.items() if all(found)}
        if len(proven) == len(stuck):
            return proven
        stuck = proven


def _lasting_zeros(session: Session, still: Tensors, ops: list[tf.Operation]) -> dict[tf.Tensor, str]:
    model, zeros = session.model, {}
    fed = model.feeds(0)
    for op in ops:
        if op.type == "ZerosLike" or (op.type == "Const" and not tf.make_ndarray(op.get_attr("value")).any()):
            if op.outputs[0] not in fed:
                zeros[op.outputs[0]] = f"{op.name} is zero"
    if not callable(model.given_feeds):
        numbers = [tensor for tensor in fed if tensor.dtype.is_floating]
        zeros.update({tensor: f"{tensor.op.name} is fed zero" for tensor in numbers if not np.any(fed[tensor])})
    for op in _dead_relus(session, still, ops):
        zeros[op.outputs[0]] = f"no unit of {op.name} is ever active"
    return zeros


def _dead_relus(session: Session, still: Tensors, ops: list[tf.Operation]) -> list[tf.Operation]:
    """The ReLUs in the network that are off for every batch seen, and whose input no training can move."""
    model = session.model
    changed = [variable.op for name, variable in model.variables.items() if variable.is_traced and name not in still]
    moving = descendants(changed, model.ops, control=False)
    dead = [op.inputs[1].op for op in ops if op.type == "ReluGrad" and model.graph.is_fetchable(op.inputs[1].op)]
    dead = [op for op in dead if op not in moving]
    for finished, sampled in enumerate(session.samples):
        if dead:
            feeds = {model.graph.get_tensor_by_name(s.name): one for s, one in sampled.items() if s.kind != PARAMETER}
            values = session.session.run([op.outputs[0] for op in dead], {**model.feeds(finished), **feeds})
            dead = [op for op, value in zip(dead, values) if not value.any()]
    return dead


def _origin(op: tf.Operation, zeros: dict[tf.Tensor, str]) -> str:
    """Why the op's output is zero, or "" if it need not be."""
    if op.type in _ZERO_IF_INPUT:
        return zeros.get(op.inputs[_ZERO_IF_INPUT[op.type]], "")
    origins = [zeros.get(t, "") for t in op.inputs if t.dtype.is_floating or t.dtype == tf.resource]
    if _ZERO_IF_ANY.fullmatch(op.type):
        return next(filter(None, origins), "")
    return origins[0] if _ZERO_IF_ALL.fullmatch(op.type) and origins and all(origins) else ""


def _update_origin(writer: tf.Operation, zeros: dict[tf.Tensor, str]) -> str:
    if writer.type.startswith(("AssignAdd", "AssignSub")):
        return zeros.get(writer.inputs[1], "")
    inputs = zip(writer.op_def.input_arg, writer.inputs)
    return next((zeros[t] for argument, t in inputs if argument.name in _FACTORS_OF_AN_UPDATE and t in zeros), "")
