"""Tools for the requirements that hold for `create_train_op` and `optimize_loss` alike."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from trainspec.suite.api.helpers import initialized_session, sgd, state_of

ENTRIES = ["create_train_op", "optimize_loss"]
# Long enough for the other side of a race to finish on a busy machine.
HEAD_START_SECS = 0.3


def train_op_by(api: Any, entry: str, loss: Any, optimizer: Any = None, variables: Any = None, **options: Any) -> Any:
    """A train op from either function. The default optimizer is SGD at learning rate 1."""
    step = tf.train.get_or_create_global_step()
    if entry == "create_train_op":
        return api.create_train_op(loss, optimizer or sgd(), variables_to_train=variables, **options)
    return api.optimize_loss(loss, step, None, optimizer or sgd(), variables=variables, **options)


def racing_session() -> Any:
    """A session with threads to spare, so that ops that may run side by side do."""
    return initialized_session(tf.ConfigProto(use_per_session_threads=True, inter_op_parallelism_threads=4))


def state_after(train_op: Any, steps: int = 1) -> dict[str, Any]:
    with initialized_session() as session:
        for _ in range(steps):
            session.run(train_op)
        return state_of(session)


class RecordingOptimizer(tf.train.GradientDescentOptimizer):
    """Remembers the options with which it was asked for gradients."""

    def compute_gradients(
        self,
        loss: Any,
        var_list: Any = None,
        gate_gradients: int = tf.train.Optimizer.GATE_OP,
        aggregation_method: Any = None,
        colocate_gradients_with_ops: bool = False,
        grad_loss: Any = None,
    ) -> Any:
        self.options = {
            "gate_gradients": gate_gradients,
            "aggregation_method": aggregation_method,
            "colocate_gradients_with_ops": colocate_gradients_with_ops,
        }
        return super().compute_gradients(loss, var_list, grad_loss=grad_loss, **self.options)
