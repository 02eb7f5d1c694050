"""The faults that the graph runner proves by itself, from a graph's wiring or by rerunning it."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import GraphBuilt, Proven
from trainspec.watch.rules.modes import IN_A_GRAPH, UNDER_UPDATE_OPS
from trainspec.watch.rules.registry import Seen, rule
from trainspec.watch.rules.untrained import FREEZE
from trainspec.watch.run import Run


def _declare(kind: str, description: str, remedy: str, *example: str) -> None:
    def proven(run: Run) -> Iterator[Seen]:
        return (Seen(one.subject, one.problem) for one in run.all(Proven) if one.kind == kind)

    proven.__name__, proven.__doc__ = "in_the_graph", "\n".join([description, "Example:", *example])
    rule(kind, [GraphBuilt], remedy)(proven)


_declare(
    "untrained",
    "A trainable variable that nothing writes, or whose update stays zero: a zero learning rate or multiplier, dead "
    "ReLUs, or layers that hold each other at zero. Not: A warm-up. A gradient that cancels, as before batch norm.",
    f"Connect it to the loss and the optimizer, and check learning rates, multipliers and initial values. {FREEZE}",
    "- train_op = optimizer.minimize(loss, var_list=head_variables)",
    "+ train_op = optimizer.minimize(loss)",
)
_declare(
    "update-op",
    "An op in `UPDATE_OPS` that no step runs. Not: A second tower's, if another op updates the same variable.",
    f"After the whole model, build the train op with create_train_op, or {UNDER_UPDATE_OPS}.",
    "- train_op = optimizer.minimize(loss)",
    "+ train_op = trainlib.create_train_op(loss, optimizer)",
)
_declare(
    "dropout",
    "The same mask at each step, as with Keras 3 `Dropout` in a graph. Not: Seeded dropout. Fixed synthetic data.",
    f"Use a seed that changes each step, such as one made from the global step. {IN_A_GRAPH}",
    "- hidden = dropout(hidden, training=True)",
    "+ hidden = tf.function(lambda x: dropout(x, training=True))(hidden)",
)
_declare(
    "unsaved",
    "State that a checkpoint leaves out. Not: Metrics in local variables.",
    "Keep it in the GLOBAL_VARIABLES collection, and create the Saver after the train op.",
    "- saver = tf.train.Saver()",
    "  train_op = tf.train.AdamOptimizer().minimize(loss)",
    "+ saver = tf.train.Saver()",
)
_declare(
    "names",
    "A variable that a second build names differently. Not: Keras 3's seed variables, which cannot be named.",
    "Give each layer and variable a fixed name. A checkpoint goes by name, and Keras numbers layers that have none.",
    "- logits = keras.layers.Dense(10)(hidden)",
    '+ logits = keras.layers.Dense(10, name="logits")(hidden)',
)
_declare(
    "resume",
    "The resumed run diverges from the uninterrupted one. Not: An input pipeline or a random op that starts again.",
    "Keep all state in saved variables, schedule by the global step, and seed what is sampled to build the graph.",
    "- projection = tf.constant(np.random.randn(64, 8))",
    "+ projection = tf.constant(np.random.RandomState(0).randn(64, 8))",
)
