"""One train op for each network."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Fetches, graph_mode_only
from trainlib.gan.scopes import split_by_owner
from trainlib.gan.tuples import CycleGANModel, GANTrainOps
from trainlib.graph.sync import is_sync
from trainlib.graph.train_op import create_train_op


@graph_mode_only
def gan_train_ops(
    model: Any,
    loss: Any,
    generator_optimizer: tf.train.Optimizer,
    discriminator_optimizer: tf.train.Optimizer,
    check_for_unused_update_ops: bool = True,
    is_chief: bool = True,
    **kwargs: Any,
) -> GANTrainOps:
    """Return train ops that each change one network, run its update ops, and leave the global step alone.

    Args:
        model: A model tuple of any kind. For a CycleGAN, each train op is a pair: x to y, then y to x.
        loss: Its `GANLoss` or `CycleGANLoss`.
        generator_optimizer: An optimizer. The hook of a `SyncReplicasOptimizer` goes into `train_hooks`.
        discriminator_optimizer: Likewise.
        check_for_unused_update_ops: Raise if an update op belongs to no network, and so would never run.
        is_chief: Whether this worker is the chief, for the synchronous optimizers' hooks.
        **kwargs: Passed on to `create_train_op`. `update_ops` is first split between the networks.
    """
    if isinstance(model, CycleGANModel):
        halves = [
            ("cyclegan_x2y_train", model.model_x2y, loss.loss_x2y),
            ("cyclegan_y2x_train", model.model_y2x, loss.loss_y2x),
        ]
    else:
        halves = [("", model, loss)]
    scopes = [scope for _, half, _ in halves for scope in (half.generator_scope, half.discriminator_scope)]
    update_ops = iter(_split_update_ops(kwargs.pop("update_ops", None), scopes, check_for_unused_update_ops))
    global_step = tf.train.get_or_create_global_step()

    train_ops: dict[str, list[tf.Tensor]] = {"generator": [], "discriminator": []}
    sync_optimizers = []
    for prefix, half, half_loss in halves:
        for role, optimizer in [("generator", generator_optimizer), ("discriminator", discriminator_optimizer)]:
            counter = None
            if is_sync(optimizer):
                optimizer = _tf.unused_sync_optimizer(optimizer)
                sync_optimizers.append(optimizer)
                # The optimizer tells stale gradients by this count of its own updates, so it is never reset.
                name = "/".join(filter(None, [prefix, f"dummy_global_step_{role}"]))
                counter = tf.get_variable(
                    name, [], global_step.dtype.base_dtype, tf.zeros_initializer(), trainable=False
                )
            # Optimizers name variables after this scope, so checkpoints depend on it.
            with tf.name_scope("/".join(filter(None, [prefix, f"{role}_train"]))):
                train_op = create_train_op(
                    getattr(half_loss, f"{role}_loss"),
                    optimizer,
                    global_step=counter,
                    update_ops=next(update_ops),
                    variables_to_train=getattr(half, f"{role}_variables"),
                    **kwargs,
                )
            train_ops[role].append(train_op)

    counts = [_tf.replica_counts(optimizer) for optimizer in sync_optimizers]
    hooks = [
        optimizer.make_session_run_hook(is_chief, num_tokens=max(0, aggregated - workers))
        for optimizer, (aggregated, workers) in zip(sync_optimizers, counts)
    ]
    shared = any(workers > 1 for _, workers in counts)
    increment = _shared_increment(global_step) if shared else tf.assign_add(global_step, 1)
    generator_op, discriminator_op = (ops[0] if len(ops) == 1 else tuple(ops) for ops in train_ops.values())
    return GANTrainOps(generator_op, discriminator_op, increment, hooks)


def _split_update_ops(update_ops: Iterable[Fetches] | None, scopes: list[Any], check: bool) -> list[list[Any]]:
    owned, unused = split_by_owner(
        tf.get_collection(tf.GraphKeys.UPDATE_OPS) if update_ops is None else update_ops, scopes
    )
    if check and unused:
        raise ValueError(
            f"There are unused update ops: {[op.name for op in unused]}. Create them in a network's scope, "
            "or pass check_for_unused_update_ops=False to leave them out."
        )
    return owned


def _shared_increment(global_step: tf.Variable) -> tf.Tensor:
    """Advance the step by one an iteration, however many workers run this: each writes the same number."""
    start = global_step.read_value()
    with tf.device(tf.no_op().device):  # On this worker, not on the parameter server.
        finished = tf.Variable(start, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES], name="gan_iteration")
    return tf.assign(global_step, tf.assign(finished, tf.maximum(finished + 1, global_step)))
