"""Where a step gets values from outside its variables: inputs and random samples. These are what is replayed."""

from __future__ import annotations

import functools
import re
from typing import Iterable

import tensorflow.compat.v1 as tf

from trainspec.watch.recordings.recording import FEED, PARAMETER, PIPELINE, PYTHON, Source
from trainspec.watch.runners.graph.structure import Functions, Variable, descendants

# Stateful and stateless ops that sample from one distribution are of one kind, and can stand in for each other.
_KINDS = {
    PIPELINE: r"IteratorGetNext.*|QueueDequeue.*|ReaderRead(UpTo)?(V2)?|(Ordered)?(Map)?Unstage.*",
    PYTHON: r"PyFunc|EagerPyFunc",
    "uniform": r"(Stateless)?RandomUniform(V2)?|StatefulUniform",
    "integer": r"(StatelessRandom|Random|Stateful)Uniform(Full)?Int(V2)?",
    "normal": r"(Random|Stateful)StandardNormal(V2)?|StatelessRandomNormal(V2)?",
    "truncated normal": r"(Stateless|Stateful)?(Parameterized)?TruncatedNormal(V2)?",
    "categorical": r"(Stateless)?Multinomial",
    "shuffle": r"(Random|Stateless)Shuffle",
    "random": r"(Stateless|Stateful)?Random(Gamma|Poisson|Binomial|Crop)(V\d)?|.*CandidateSampler"
    r"|(Stateless)?SampleDistortedBoundingBox(V2)?",
}
# The arguments of random ops that shape what they sample.
_PARAMETERS = re.compile(r"(min|max)vals?|alpha|rate|lam|logits|value|means|stdd?evs|counts|probs")


@functools.lru_cache(maxsize=None)
def _kind_of(op_type: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, op_type)), None)


def _is_reachable(tensor: tf.Tensor) -> bool:
    graph = tensor.graph
    return graph.is_fetchable(tensor.op) and graph.is_feedable(tensor) and tensor.dtype not in (tf.variant, tf.resource)


def _used_outputs(op: tf.Operation, ops: set[tf.Operation]) -> list[tf.Tensor]:
    return [tensor for tensor in op.outputs if ops.intersection(tensor.consumers())]


def find_sources(
    graph: tf.Graph, phases: list[set[tf.Operation]], fed: set[tf.Tensor], variables: Iterable[Variable]
) -> list[Source]:
    """The sources that can be read and fed, by phase and then in the order of creation."""
    computed = descendants([one.op for one in variables if one.trainable], set().union(*phases), control=False)
    found = []
    for phase, ops in enumerate(phases):
        for op in (op for op in graph.get_operations() if op in ops):
            kind = _kind_of(op.type)
            # Python code that works on the model's own values is part of the model.
            kind = None if kind == PYTHON and op in computed else kind
            outputs = _used_outputs(op, ops) if kind or fed.intersection(op.outputs) else []
            kinds = {tensor: FEED if tensor in fed else kind for tensor in outputs}
            if kind not in (None, PIPELINE, PYTHON) and outputs and all(map(_is_reachable, outputs)):
                for argument, tensor in zip(op.op_def.input_arg, op.inputs):
                    if _PARAMETERS.fullmatch(argument.name) and tensor.dtype != tf.string:
                        kinds[tensor] = PARAMETER
            for tensor, own_kind in kinds.items():
                if own_kind and _is_reachable(tensor):
                    found.append(Source(tensor.name, own_kind, tensor.dtype.base_dtype.name, phase))
    return list(dict.fromkeys(found))


def is_pipeline(op_type: str) -> bool:
    """A pipeline is replayed from its end, whatever its functions sample."""
    return bool(re.search("Iterator|Dataset", op_type))


def hidden_sources(ops: set[tf.Operation], functions: Functions) -> list[str]:
    """The stateful sources that cannot be fed: those in a conditional, a loop or a function."""

    def is_stateful(op_type: str) -> bool:
        return _kind_of(op_type) not in (None, PYTHON) and not op_type.startswith(("Stateless", "Stateful"))

    found = []
    for op in ops:
        if is_stateful(op.type) and not all(map(_is_reachable, _used_outputs(op, ops))):
            found.append(op.name)
        elif functions.by_name and op.type != "Const" and not is_pipeline(op.type):
            found += [f"{op.name}/{node.name}" for node in functions.nodes_in(op.node_def) if is_stateful(node.op)]
    return sorted(set(found))
