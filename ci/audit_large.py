"""Audits a model of over 10 million parameters with Adam, and fails if that takes a minute or 2 GB."""

from __future__ import annotations

import resource
import subprocess
import sys
import time
from typing import Any

WIDTHS = (1024, 2048, 2048, 2048, 10)
MOST_SECONDS = 60
MOST_BYTES = 2e9


def build() -> Any:
    import tensorflow.compat.v1 as tf

    import trainlib

    x = tf.random_normal([64, WIDTHS[0]])
    labels = tf.argmax(x[:, : WIDTHS[-1]], 1)
    for index, shape in enumerate(zip(WIDTHS, WIDTHS[1:])):
        x = tf.nn.dropout(tf.nn.relu(x), rate=0.1) if index else x
        x = tf.matmul(x, tf.get_variable(f"kernel_{index}", shape)) + tf.get_variable(f"bias_{index}", shape[1:])
    return trainlib.create_train_op(tf.losses.sparse_softmax_cross_entropy(labels, x), tf.train.AdamOptimizer())


def main() -> int:
    started = time.monotonic()
    status = subprocess.call([sys.executable, "-m", "trainspec", "audit", f"{__file__}:build"])
    seconds, usage = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    parameters = sum((inputs + 1) * outputs for inputs, outputs in zip(WIDTHS, WIDTHS[1:]))
    print(
        f"{parameters:,} parameters: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU time, "
        f"{peak / 1e9:.2f} GB at the peak. The limits are {MOST_SECONDS} s and {MOST_BYTES / 1e9:g} GB."
    )
    return 0 if status == 0 and seconds < MOST_SECONDS and peak < MOST_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
