"""Writes down the ops that run eagerly under a tape, in the shape of a graph, so that `wiring` can read them."""

from __future__ import annotations

import os
from typing import NamedTuple, Sequence

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from trainspec.watch.recorders.places import user_line


class Op:
    def __init__(self, kind: str, inputs: Sequence[Value] = ()) -> None:
        self.type, self.inputs, self.place = kind, inputs, user_line() or "?"


class Value(NamedTuple):
    op: Op
    shape: tf.TensorShape
    tensor: tf.Tensor


class EagerOps:
    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        self._is_on = False

    def __bool__(self) -> bool:
        return bool(self._values)

    def switch(self, on: bool) -> None:
        if on != self._is_on:
            (op_callbacks.add_op_callback if on else op_callbacks.remove_op_callback)(self._see)
            self._is_on = on

    def value(self, tensor: tf.Tensor) -> Value:
        if id(tensor) not in self._values:
            shape = tensor.shape if isinstance(tensor, tf.Tensor) else tf.TensorShape(None)
            is_variable = isinstance(tensor, tf.Variable)
            op = Op("ReadVariableOp", [self.value(tensor.handle)]) if is_variable else Op("Const")
            self._values[id(tensor)] = Value(op, shape, tensor)
        return self._values[id(tensor)]

    def _see(
        self,
        kind: str,
        inputs: Sequence[tf.Tensor],
        attrs: object,
        outputs: Sequence[tf.Tensor],
        op_name: object = None,
        graph: object = None,
    ) -> None:
        if graph is None:
            op = Op(os.fsdecode(kind), [self.value(tensor) for tensor in inputs])
            self._values.update((id(tensor), Value(op, tensor.shape, tensor)) for tensor in outputs or ())
