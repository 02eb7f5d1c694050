"""Gives seeds to the random ops that cannot be fed: those in a conditional, a loop or a function.

TensorFlow derives an op's seed from its place in the graph, which differs between versions. What an op samples from a
given seed does not. So the nth such op of each type gets the seed n, in the recording and in the comparison.
"""

from __future__ import annotations

import collections
import zlib
from typing import Callable

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.watch.recordings.recording import Stream
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.sources import is_pipeline

# For each type of op, the arguments of a few samples in a given dtype.
_SAMPLES: dict[str, Callable[[tf.DType], dict[str, object]]] = {
    "RandomUniform": lambda dtype: {"shape": [8], "dtype": dtype},
    "RandomStandardNormal": lambda dtype: {"shape": [8], "dtype": dtype},
    "TruncatedNormal": lambda dtype: {"shape": [8], "dtype": dtype},
    "RandomUniformInt": lambda dtype: {"shape": [8], "minval": tf.cast(0, dtype), "maxval": tf.cast(9, dtype)},
    "Multinomial": lambda dtype: {"logits": tf.zeros([2, 9], dtype), "num_samples": 4},
    "RandomShuffle": lambda _: {"value": tf.range(8)},
    "RandomGamma": lambda dtype: {"shape": [4], "alpha": tf.cast([0.5, 2], dtype)},
    "RandomPoissonV2": lambda dtype: {"shape": [4], "rate": [3.0, 30.0], "dtype": dtype},
}
# The attributes that name functions, in the order in which TensorFlow 1's control flow creates their ops.
_CALLS = ("cond", "body", "then_branch", "else_branch", "branches", "f")


def seed_hidden_sources(model: Model) -> list[Stream]:
    """Change the graph, before its first session. Returns those that could be seeded, which are hidden no longer."""
    if not model.hidden_sources:
        return []
    seeder, unreachable = _Seeder(model), set(model.hidden_sources)
    changes = []
    for op in model.graph.get_operations():
        if op in model.ops and op.type != "Const" and not is_pipeline(op.type):
            if op.name in unreachable or op.type not in _SAMPLES:
                changes.append((op, seeder.changes_to(op.node_def, op.name)))
    with model.graph.as_default():
        tf.import_graph_def(seeder.copies, name="")
    for op, attributes in changes:
        for name, value in attributes.items():
            op._set_attr(name, value)  # No public call changes an op, and the user's feeds and hooks hold this graph.
    model.hidden_sources = sorted(unreachable - {name for name, _, _ in seeder.seeded})
    samples = {kind: _sample(*kind) for kind in seeder.counts}
    return [Stream(name, op_type, dtype, samples[op_type, dtype]) for name, op_type, dtype in seeder.seeded]


class _Seeder:
    """Works out new attributes. A function is copied for each call, so that inlining it changes no sample."""

    def __init__(self, model: Model) -> None:
        self._functions = model.functions.by_name
        self.copies = tf.GraphDef(versions=model.graph.graph_def_versions)
        self.counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self.seeded: list[tuple[str, str, str]] = []

    def changes_to(self, node: tf.NodeDef, op_name: str, prefix: str = "") -> dict[str, tf.AttrValue]:
        changes = {}
        if node.op in _SAMPLES:
            dtype = tf.as_dtype(next(node.attr[key].type for key in ("dtype", "Tout", "T") if key in node.attr)).name
            self.counts[node.op, dtype] += 1
            self.seeded.append((prefix + node.name, node.op, dtype))
            seeds = {"seed": zlib.crc32(f"{node.op} {dtype}".encode()), "seed2": self.counts[node.op, dtype]}
            changes = {key: tf.AttrValue(i=seed) for key, seed in seeds.items()}
        if node.op.endswith(("Enter", "While")):
            # Iterations that overlap would sample in any order.
            changes["parallel_iterations"] = tf.AttrValue(i=1)
        for key in (key for key in _CALLS if key in node.attr):
            changes[key] = value = tf.AttrValue()
            value.CopyFrom(node.attr[key])
            for call in value.list.func or [value.func]:
                call.name = self._seeded_copy(call.name, op_name)
        return changes

    def _seeded_copy(self, name: str, op_name: str) -> str:
        before, copy = len(self.seeded), type(self._functions[name])()
        copy.CopyFrom(self._functions[name])
        for node in (node for node in copy.node_def if not is_pipeline(node.op)):
            for key, value in self.changes_to(node, op_name, f"{op_name}/").items():
                node.attr[key].CopyFrom(value)
        if len(self.seeded) == before:
            return name
        copy.signature.name = f"{name}_seeded_{len(self.copies.library.function)}"
        self.copies.library.function.extend([copy])
        return str(copy.signature.name)


def _sample(op_type: str, dtype: str) -> list[float]:
    """From two runs, since versions could also differ in how far a run advances the stream."""
    with tf.Graph().as_default(), tf.Session() as session:
        sample = getattr(tf.raw_ops, op_type)(seed=1, seed2=1, **_SAMPLES[op_type](tf.as_dtype(dtype)))
        numbers = tf.cast(sample, tf.float32)
        return [float(number) for _ in range(2) for number in np.ravel(session.run(numbers))]
