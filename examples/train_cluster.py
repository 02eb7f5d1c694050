"""Train a digit classifier with synchronous workers and a parameter server.

Run it once for each task of the cluster, with that task in TF_CONFIG:

    TF_CONFIG='{"cluster": {"ps": ["a:2222"], "worker": ["b:2222", "c:2222"]}, "task": {"type": "ps", "index": 0}}' \\
        python examples/train_cluster.py runs/cluster --trusted-network

Without TF_CONFIG it trains the same model in one process, with the same result. The logdir must be the same folder
for the chief and the parameter servers. TensorFlow's servers listen on every interface, with no authentication, so
none starts until you say that the network is trusted.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import tensorflow.compat.v1 as tf

import trainlib
from trainspec_fixtures.digits import load_digits

BATCH_SIZE = 120  # For all workers together.
RATE = 0.5


def build(optimizer: Any = None, worker_index: int = 0, num_workers: int = 1) -> Any:
    """The train op for one worker's share of each batch."""
    if BATCH_SIZE % num_workers:
        raise ValueError(f"{num_workers} workers cannot share a batch of {BATCH_SIZE} equally.")
    digits = load_digits()[0]
    # The step picks the batch, so a worker that restarts finds its place in the data.
    first = tf.train.get_or_create_global_step() * BATCH_SIZE
    indices = (first + tf.range(worker_index, BATCH_SIZE, num_workers, dtype=tf.int64)) % len(digits["labels"])
    inputs, labels = tf.gather(digits["inputs"], indices), tf.gather(digits["labels"], indices)

    kernel = tf.get_variable("kernel", [inputs.shape[1], 10], inputs.dtype, tf.zeros_initializer())
    bias = tf.get_variable("bias", [10], inputs.dtype, tf.zeros_initializer())
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.matmul(inputs, kernel) + bias)
    return trainlib.create_train_op(loss, optimizer or tf.train.GradientDescentOptimizer(RATE))


def work(cluster: trainlib.Cluster, logdir: str, hooks: list[Any]) -> Any:
    with cluster.working(), tf.Graph().as_default():
        optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(RATE), cluster.num_workers)
        with tf.device(cluster.device):
            train_op = build(optimizer, cluster.worker_index, cluster.num_workers)
        hooks = [optimizer.make_session_run_hook(cluster.is_chief), *hooks]
        return trainlib.train(train_op, logdir, cluster.master, cluster.is_chief, hooks=hooks, config=cluster.config)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logdir", help="where the chief writes checkpoints")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--trusted-network", action="store_true", help="only those you trust can reach this machine")
    options = parser.parse_args(arguments)

    hooks = [tf.train.StopAtStepHook(last_step=options.steps), trainlib.ProgressHook()]
    if "TF_CONFIG" in os.environ:
        cluster = trainlib.Cluster.from_tf_config(trusted_network=options.trusted_network)
        if cluster.is_parameter_server:
            cluster.serve()
            return
        loss = work(cluster, options.logdir, hooks)
    else:
        with tf.Graph().as_default():
            loss = trainlib.train(build(), options.logdir, hooks=hooks)
    print("The run was already finished." if loss is None else f"Last loss: {loss:.4f}")


if __name__ == "__main__":
    main()
