"""The one place where an update is assembled and guarded."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, NamedTuple

import tensorflow.compat.v1 as tf

from trainlib.core import _tf, gradients
from trainlib.core._tf import as_variable
from trainlib.core.arguments import Fetches, Gradient, distinct, graph_mode_only
from trainlib.core.gradients import Pairs, Transform
from trainlib.graph import keras_checks
from trainlib.graph.structure import ancestors, done_or_skipped, private_key
from trainlib.graph.sync import Replica, is_sync

_GRAPH_STEP: Any = object()
_UPDATES = private_key("updates")
_CHECK_DIRECTLY_UP_TO = 2048


class Update(NamedTuple):
    """What the loop knows about a train op.

    Fetching `handover` does all the work before the optimizer's. Running `train_op` with those values fed does
    the rest. `replica` is set for a synchronous optimizer.
    """

    train_op: tf.Tensor
    handover: list[tf.Tensor]
    replica: Replica | None


def update_behind(train_op: Fetches) -> Update | None:
    return next((update for update in tf.get_collection(_UPDATES) if update.train_op is train_op), None)


@graph_mode_only
def create_train_op(
    total_loss: tf.Tensor,
    optimizer: tf.train.Optimizer,
    global_step: tf.Variable = _GRAPH_STEP,
    update_ops: Iterable[Fetches] | None = None,
    variables_to_train: Iterable[tf.Variable] | None = None,
    transform_grads_fn: Transform | None = None,
    summarize_gradients: bool = False,
    gate_gradients: int = tf.train.Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    check_numerics: bool = True,
) -> tf.Tensor:
    """Return a tensor that applies one update when it runs, and evaluates to the loss before that update.

    Example:
        train_op = create_train_op(loss, tf.compat.v1.train.AdamOptimizer(1e-3))

    Args:
        total_loss: The loss to minimise.
        optimizer: A `tf.compat.v1.train.Optimizer`.
        global_step: The variable to add one to. The graph's by default; None counts nothing.
        update_ops: Ops to finish before any variable is trained. None means the UPDATE_OPS collection.
        variables_to_train: The trainable variables to change. None means all.
        transform_grads_fn: Maps the list of (gradient, variable) pairs to the list to apply.
        summarize_gradients: Add summaries of the gradients, as applied.
        gate_gradients: Passed to `optimizer.compute_gradients`, as are the next two.
        aggregation_method: How gradient terms are summed.
        colocate_gradients_with_ops: Place each gradient with its forward op.
        check_numerics: Raise `InvalidArgumentError`, with weights, optimizer state and step untouched, if the loss
            or a gradient is not finite.
    """
    check_optimizer(optimizer)
    if global_step is _GRAPH_STEP:
        global_step = tf.train.get_or_create_global_step()
    variables = distinct_variables(variables_to_train)
    listed = {id(variable) for variable in tf.trainable_variables()}
    frozen = [variable.name for variable in variables if not (variable.trainable or id(variable) in listed)]
    if frozen:
        raise ValueError(f"variables_to_train holds variables that are not trainable: {frozen}.")

    pairs = optimizer.compute_gradients(
        total_loss,
        variables,
        gate_gradients=gate_gradients,
        aggregation_method=aggregation_method,
        colocate_gradients_with_ops=colocate_gradients_with_ops,
    )
    if transform_grads_fn is not None:
        pairs = gradients.as_pairs(transform_grads_fn(pairs))
    if summarize_gradients:
        with tf.name_scope("summarize_grads"):
            gradients.add_gradients_summaries(pairs)

    train_op = assemble_update(total_loss, pairs, optimizer, global_step, update_ops, check_numerics)
    tf.add_to_collection(tf.GraphKeys.TRAIN_OP, train_op)
    return train_op


def check_optimizer(optimizer: tf.train.Optimizer) -> None:
    keras_checks.refuse_keras_optimizer(optimizer)
    if isinstance(optimizer, type) or not hasattr(optimizer, "compute_gradients"):
        raise TypeError(f"optimizer must be an instance of tf.compat.v1.train.Optimizer, not {optimizer!r}.")


def distinct_variables(variables: Iterable[tf.Variable] | None) -> list[tf.Variable]:
    """The given variables, or all trainable ones, each once."""
    if variables is None:
        variables = tf.trainable_variables()
    elif isinstance(as_variable(variables), _tf.VARIABLE_TYPE):
        variables = [variables]
    found = distinct(map(as_variable, tf.nest.flatten(list(variables))))
    if not found:
        raise ValueError("There are no variables to train.")
    for variable in found:
        if not isinstance(variable, _tf.VARIABLE_TYPE):
            raise TypeError(f"Only variables can be trained, not {variable!r}.")
    return found


def assemble_update(
    loss: tf.Tensor,
    pairs: Pairs,
    optimizer: tf.train.Optimizer,
    global_step: tf.Variable,
    update_ops: Iterable[Fetches] | None,
    check_numerics: bool,
    name: str | None = None,
) -> tf.Tensor:
    """Order one step: update ops, loss and gradients; then the checks; then the optimizer."""
    update_ops = list(tf.get_collection(tf.GraphKeys.UPDATE_OPS) if update_ops is None else update_ops)
    keras_checks.warn_of_lost_layer_updates([loss, *update_ops])

    with tf.name_scope("train_op") as scope:
        with tf.control_dependencies([done_or_skipped(op) for op in update_ops]):
            # A copy, because a loss can share its buffer with a ref variable that is about to change.
            loss = tf.raw_ops.DeepCopy(x=loss)
        if check_numerics:
            loss = tf.check_numerics(loss, "LossTensor is inf or nan")
        check_gradients = check_numerics and not _tf.skips_overflows(optimizer)
        with tf.control_dependencies([loss]):
            pairs = [(_check(g, variable) if check_gradients else _forward(g), variable) for g, variable in pairs]
        handover = [tensor for gradient, _ in pairs for tensor in _parts(gradient)]
        with tf.control_dependencies(handover):
            checked_loss = tf.identity(loss)
        # A fed op still runs for its control edges, so those hang on a copy. Grappler would bypass an identity.
        gate = tf.raw_ops.DeepCopy(x=checked_loss)

    replica = None
    synchronous = next(filter(is_sync, _tf.optimizers_in(optimizer)), None)
    if synchronous:
        # The chief's half of this optimizer runs in another thread, which must not compute the loss.
        with tf.control_dependencies([gate]):
            pairs = [(_forward(gradient), variable) for gradient, variable in pairs]
        applied = optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        replica = Replica(synchronous, global_step)
    else:
        known = {id(variable) for variable in tf.global_variables() + tf.local_variables()}
        # Gating the gradients alone is not enough: sparse Adam decays its moments without them.
        with tf.control_dependencies([gate]):
            applied = optimizer.apply_gradients(pairs, global_step=global_step, name=name)
        # An optimizer may make variables as it goes, and their initial values must not wait for a loss.
        created = [variable for variable in tf.global_variables() + tf.local_variables() if id(variable) not in known]
        for op in ancestors(variable.initializer for variable in created):
            if gate.op in op.control_inputs:
                _tf.stop_waiting(op, gate.op)

    with tf.name_scope(scope), tf.control_dependencies([applied]):
        train_op = tf.identity(gate, name="control_dependency")
    tf.add_to_collection(_UPDATES, Update(train_op, [checked_loss, *handover], replica))
    return train_op


def _parts(gradient: Gradient) -> list[tf.Tensor]:
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return [] if gradient is None else [gradient]


def _forward(gradient: Gradient, through: Callable[[tf.Tensor], tf.Tensor] = tf.identity) -> Any:
    """The gradient in tensors of its own, on its own device."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_forward(gradient.values, through), _forward(gradient.indices), gradient.dense_shape)
    if gradient is None:
        return None
    device = getattr(gradient, "device", "")
    with tf.device(device) if device else contextlib.nullcontext():
        return through(tf.convert_to_tensor(gradient))


def _check(gradient: Gradient, variable: tf.Variable) -> Any:
    """As `_forward`, but it raises if an entry is not finite."""
    message = f"The gradient of {variable.op.name} is inf or nan"

    def checked(values: tf.Tensor) -> tf.Tensor:
        if (values.shape.num_elements() or 0) <= _CHECK_DIRECTLY_UP_TO:
            return tf.check_numerics(values, message)
        # A finite sum clears every entry, far sooner than check_numerics would. Then none is left to check.
        entries = tf.reshape(values, [-1])
        suspects = entries[: tf.where(tf.is_finite(tf.reduce_sum(entries)), 0, tf.size(entries))]
        with tf.control_dependencies([tf.check_numerics(suspects, message)]):
            return tf.identity(values)

    return _forward(gradient, checked)
