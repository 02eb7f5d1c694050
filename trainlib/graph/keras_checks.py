"""Keras objects that misbehave in a graph."""

from __future__ import annotations

import re
import warnings
from pathlib import PurePath
from typing import Any, Iterable

import tensorflow.compat.v1 as tf

from trainlib.graph.structure import ancestors

_LAYER_STATE = re.compile(r"(.*/)?(moving_mean|moving_variance|seed_generator_state)(_\d+)?")


def refuse_keras_optimizer(optimizer: Any) -> None:
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    if any("keras" in base.__module__ and "Optimizer" in base.__name__ for base in kind.__mro__):
        raise TypeError(
            f"{kind.__name__} is a Keras optimizer, which cannot build a graph-mode train op. "
            "Use one from tf.compat.v1.train, such as tf.compat.v1.train.AdamOptimizer."
        )


def _made_by_a_keras_layer(op: Any) -> bool:
    """Restores assign to these variables too, and so may the user's own batch norm, in a step that others run."""
    return any(frame[2] == "__call__" and "keras" in PurePath(frame[0]).parts for frame in op.traceback)


def warn_of_lost_layer_updates(will_run: Iterable[Any]) -> None:
    """Keras 3 layers advance their state by an assignment that nothing in a graph depends on."""
    advances = [
        (variable, op)
        for variable in tf.global_variables()
        if _LAYER_STATE.fullmatch(variable.op.name)
        for op in variable.op.outputs[0].consumers()
        if op.type == "AssignVariableOp" and op is not variable.initializer and _made_by_a_keras_layer(op)
    ]
    if not advances:
        return
    running = ancestors([*will_run, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)])
    lost = sorted({variable.op.name for variable, op in advances if op not in running})
    if lost:
        warnings.warn(
            f"Nothing updates {', '.join(lost)}. In a graph, a Keras 3 BatchNormalization layer never moves its "
            "statistics, and a Dropout layer repeats one mask. Call the layer through tf.function, "
            "as in `tf.function(lambda x: layer(x, training=True))(inputs)`.",
            stacklevel=2,
        )
