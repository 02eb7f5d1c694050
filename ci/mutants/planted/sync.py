"""Faults in synchronous training."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from mutants.registry import mutant, wrap
from trainlib.gan import train_ops
from trainlib.graph import sync


@mutant("SYNC-004", "tensorflow/tensorflow#22410")
def uneven_ratio_hangs() -> None:
    """Each optimizer's count is reset to the global step, so an iteration's second gradient is dropped as stale."""

    @wrap(train_ops, "create_train_op")
    def _(create: Any, loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        counter = kwargs.get("global_step")
        if sync.is_sync(optimizer) and counter is not None and "dummy" in counter.name:
            kwargs["update_ops"] = [*kwargs["update_ops"], tf.assign(counter, tf.train.get_global_step())]
        return create(loss, optimizer, *args, **kwargs)


@mutant("SYNC-002", "tensorflow/models#2343")
def only_the_chief_gets_sync_hooks() -> None:
    """Only the chief gets the sync hook."""

    @wrap(train_ops, "gan_train_ops")
    def _(build: Any, *args: Any, **kwargs: Any) -> Any:
        ops = build(*args, **kwargs)
        return ops if kwargs.get("is_chief", True) else ops._replace(train_hooks=[])


@mutant("CLUSTER-001", "reproduced in tf.contrib 1.14")
def fast_worker_runs_ahead() -> None:
    """Workers go by the optimizer's tokens alone, so a fast one supplies more than its share of the gradients."""

    @wrap(sync.Replica, "__init__")
    def _(initialize: Any, replica: Any, *args: Any) -> None:
        initialize(replica, *args)
        replica.in_lockstep = False
