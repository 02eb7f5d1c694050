"""Where a step gets values from outside its variables: inputs and random samples. These are what is replayed."""

from __future__ import annotations

import re

import tensorflow.compat.v1 as tf

from trainspec.watch.recordings.recording import FEED, PARAMETER, PIPELINE, PYTHON, Source
from trainspec.watch.runners.graph.built import Built
from trainspec.watch.runners.graph.structure import descendants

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
_PATTERN = re.compile("|".join(f"(?P<k{index}>{pattern})" for index, pattern in enumerate(_KINDS.values())))


def _kind_of(op_type: str) -> str | None:
    match = _PATTERN.fullmatch(op_type)
    return list(_KINDS)[int(str(match.lastgroup)[1:])] if match else None


def _is_reachable(tensor: tf.Tensor) -> bool:
    graph = tensor.graph
    return graph.is_fetchable(tensor.op) and graph.is_feedable(tensor) and tensor.dtype not in (tf.variant, tf.resource)


def _used_outputs(op: tf.Operation, ops: set[tf.Operation]) -> list[tf.Tensor]:
    return [tensor for tensor in op.outputs if ops.intersection(tensor.consumers())]


def find_sources(model: Built) -> dict[Source, tuple[int | None, ...] | None]:
    """The sources that can be read and fed, by phase and then in the order of creation."""
    fed = set(model.feeds(0))
    weights = [variable.op for variable in model.variables.values() if variable.trainable]
    computed = descendants(weights, model.ops, control=False)
    found = {}
    for phase, ops in enumerate(model.phase_ops):
        for op in (op for op in model.graph.get_operations() if op in ops):
            kind = _kind_of(op.type)
            # Python code that works on the model's own values is part of the model.
            kind = None if kind == PYTHON and op in computed else kind
            outputs = _used_outputs(op, ops) if kind or fed.intersection(op.outputs) else []
            kinds = {tensor: FEED if tensor in fed else kind for tensor in outputs}
            if kind not in (None, PIPELINE, PYTHON) and outputs and all(map(_is_reachable, outputs)):
                given = (
                    t for argument, t in zip(op.op_def.input_arg, op.inputs) if _PARAMETERS.fullmatch(argument.name)
                )
                kinds.update({tensor: PARAMETER for tensor in given if tensor.dtype != tf.string})
            for tensor, own_kind in kinds.items():
                if own_kind and _is_reachable(tensor):
                    shape = None if tensor.shape.ndims is None else tuple(tensor.shape.as_list())
                    found[Source(tensor.name, own_kind, tensor.dtype.base_dtype.name, phase)] = shape
    return found


def is_pipeline(op_type: str) -> bool:
    """A pipeline is replayed from its end, whatever its functions sample."""
    return bool(re.search("Iterator|Dataset", op_type))


def hidden_sources(model: Built) -> list[str]:
    """The stateful sources that cannot be fed: those in a conditional, a loop or a function."""

    def is_stateful(op_type: str) -> bool:
        return _kind_of(op_type) not in (None, PYTHON) and not op_type.startswith(("Stateless", "Stateful"))

    found = []
    for op in model.ops:
        if is_stateful(op.type) and not all(map(_is_reachable, _used_outputs(op, model.ops))):
            found.append(op.name)
        elif not is_pipeline(op.type):
            found += [f"{op.name}/{node.name}" for node in model.functions.nodes_in(op) if is_stateful(node.op)]
    return sorted(set(found))
