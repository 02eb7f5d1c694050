"""What TensorFlow keeps private of a dataset: its stages, their functions, and the seeds inside those."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Dict, Iterable, Sequence

import tensorflow as tf
from google.protobuf.message import DecodeError

from trainlib.core import _tf

if TYPE_CHECKING:
    from tensorflow.data import Dataset

# The ops of each function, by its name.
Bodies = Dict[str, Sequence[tf.compat.v1.NodeDef]]
# A protocol buffer holds less than 2**31. The rest is room for the graph's ops.
_MOST_GRAPH_BYTES = 2 * 10**9


def stages_of(dataset: Dataset) -> list[Dataset]:
    """A dataset, and each that it is made from. Checkpoints depend on their order."""
    found, waiting = {}, [dataset]
    while waiting:
        stage = waiting.pop()
        if id(stage) not in found:
            found[id(stage)] = stage
            waiting += stage._inputs()
    return list(found.values())


def stages_of_type(dataset: Dataset, suffix: str) -> list[Dataset]:
    return [stage for stage in stages_of(dataset) if type(stage).__name__.endswith(suffix)]


def seeded_stages(dataset: Dataset) -> list[Dataset]:
    return [stage for stage in stages_of(dataset) if hasattr(stage, "_seed2")]


def cached_stages(dataset: Dataset) -> list[Dataset]:
    """Those that no longer run once a cache is full."""
    return [stage for cache in stages_of_type(dataset, "CacheDataset") for stage in stages_of(cache)]


def file_caches_in(dataset: Dataset) -> dict[str, Dataset]:
    """The caches that write to disk, by their path prefix."""
    caches = stages_of_type(dataset, "CacheDataset")
    return {cache._filename.numpy().decode(): cache for cache in caches if cache._filename.numpy()}


def _functions_of(stages: Iterable[Dataset]) -> list[tf.types.experimental.ConcreteFunction]:
    return [wrapper.function for stage in stages for wrapper in stage._functions()]


def unsaveable_ops_in(dataset: Dataset) -> list[str]:
    """The kinds of op in a dataset's functions that call Python or sample random numbers."""
    graphs = [function.graph for function in _functions_of(stages_of(dataset))]
    calls = {node.op for graph in graphs for node in _tf.nodes_in(graph) if node.op.endswith("PyFunc")}
    return sorted(calls.union(*map(_tf.stateful_random_ops_in, graphs)))


def variables_written_by(stage: Dataset) -> list[tf.Variable]:
    """Those that this one stage changes, such as the RNG state of a Keras layer in `map`."""
    graphs = [function.graph for function in _functions_of([stage])]
    return [variable for graph in graphs for variable in _tf.written_by(graph.get_operations(), graph.variables)]


def iterator_state(iterator: tf.data.Iterator) -> tf.Tensor:
    """Raises if the iterator depends on state outside itself."""
    return tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=2)


def set_iterator_state(iterator: tf.data.Iterator, state: tf.Tensor) -> None:
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


class ReseededDataset:
    """Copies of a dataset that differ in the seeds of the random ops inside its functions.

    Such an op starts again from its seed with each iterator (TensorFlow #35682), and the seed is fixed in the
    function. So a copy is made from the dataset's graph. It shares the original's shuffles, caches and variables.

    Attributes:
        has_seeds: Whether there is any such op, other than before a cache, which must be filled the same each time.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._device = _before_prefetch_to_device(dataset)
        self._stages, cached = stages_of(self._dataset), cached_stages(self._dataset)
        self._captured = [tensor for function in _functions_of(self._stages) for tensor in function.captured_inputs]
        self._graph: tf.compat.v1.GraphDef = None
        self._offset = 0
        self._cached_functions = set(_bodies_in(cached))
        seeded = _seeded_in(_bodies_in(stage for stage in self._stages if stage not in cached))
        self._straddles_a_cache = bool(seeded & self._cached_functions)
        self.has_seeds = bool(seeded) or self._inner_datasets_have_seeds()

    def _inner_datasets_have_seeds(self) -> bool:
        """The functions of a dataset that is held as a tensor, as `interleave` reads one, show only in the graph."""
        specs = [spec for stage in self._stages if not stage._inputs() for spec in tf.nest.flatten(stage.element_spec)]
        yields_datasets = any(isinstance(spec, tf.data.DatasetSpec) for spec in specs)
        if yields_datasets or any(tensor.dtype == tf.variant for tensor in self._captured):
            with contextlib.suppress(ValueError, tf.errors.OpError):
                return bool(_seeded_in(_bodies_of(self._serialized())) - self._cached_functions)
        return False

    def _serialized(self) -> tf.compat.v1.GraphDef:
        arrays = [tensor for stage in self._stages for tensor in getattr(stage, "_tensors", ())]
        if sum(map(_bytes_in, self._captured + arrays)) > _MOST_GRAPH_BYTES:
            raise ValueError("it holds over 2 GB in memory")
        text = tf.raw_ops.DatasetToGraphV2(input_dataset=self._dataset._variant_tensor, external_state_policy=1)
        try:
            graph = tf.compat.v1.GraphDef.FromString(text.numpy())
        except DecodeError as error:  # The size of ragged tensors and of inner datasets shows only now.
            raise ValueError("its graph is too large") from error
        nodes = {node.name: node for node in graph.node}
        # The graph makes a copy of each variable. Give it the variable's own handle instead.
        for functions in (_functions_of([stage]) for stage in self._stages):
            names = {function.name.decode() for function in functions}
            variables = {id(c.handle) for f in functions for v in f.graph.variables for c in _tf.copies_of(v)}
            handles = [each for function in functions for each in function.captured_inputs if id(each) in variables]
            for caller in (node for node in nodes.values() if names & {attr.func.name for attr in node.attr.values()}):
                reads = [nodes[name] for name in caller.input if name in nodes and nodes[name].op == "Identity"]
                for read, handle in zip([one for one in reads if nodes[one.input[0]].op == "VarHandleOp"], handles):
                    read.CopyFrom(tf.compat.v1.NodeDef(name=read.name, op="Const"))
                    read.attr["dtype"].type = tf.resource.as_datatype_enum
                    read.attr["value"].tensor.ParseFromString(tf.io.serialize_tensor(handle).numpy())
        return graph

    def copy(self, number: int) -> Dataset:
        """The same number gives the same samples, and 0 gives the original's. Raises if there can be no graph."""
        if self._straddles_a_cache:
            raise ValueError("one tf.function samples both before and after a cache")
        if self._graph is None:
            self._graph = self._serialized()
        for name, nodes in _bodies_of(self._graph).items():
            if name not in self._cached_functions:
                _add_to_seeds(nodes, _tf.seed_offset(number) - self._offset)
        self._offset = _tf.seed_offset(number)
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=self._graph.SerializeToString())
            copy = tf.data.experimental.from_variant(variant, self._dataset.element_spec)
        return copy.apply(tf.data.experimental.prefetch_to_device(self._device)) if self._device else copy


def _before_prefetch_to_device(dataset: Dataset) -> tuple[Dataset, str]:
    """That last stage has no graph. Return its input and its device, or the dataset and "" if it has none."""
    stage = dataset
    while type(stage).__name__.endswith(("OptionsDataset", "PrefetchDataset")):
        stage = stage._input_dataset
    return (stage._input_dataset, stage._target_device) if hasattr(stage, "_target_device") else (dataset, "")


def _bodies_of(graph: tf.compat.v1.GraphDef) -> Bodies:
    return {function.signature.name: function.node_def for function in graph.library.function}


def _bodies_in(stages: Iterable[Dataset]) -> Bodies:
    """Of these stages' functions, and of those that they call."""
    bodies = {}
    for function in _functions_of(stages):
        graph = function.graph.as_graph_def()
        bodies.update({function.name.decode(): graph.node, **_bodies_of(graph)})
    return bodies


def _seeded_in(bodies: Bodies) -> set[str]:
    return {name for name, nodes in bodies.items() if _add_to_seeds(nodes, 0)}


def _add_to_seeds(nodes: Sequence[tf.compat.v1.NodeDef], offset: int) -> bool:
    """Return whether any of these ops has a seed. One with two zeros has none, and is new each time as it is."""
    by_name, found = {node.name: node for node in nodes}, False
    for node in nodes:
        if "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i += offset
            found = True
        elif node.op == "ShuffleDatasetV3" and _reshuffles(node):
            seed, seed2 = (by_name.get(name.partition(":")[0]) for name in node.input[2:4])
            if seed2 and seed2.op == "SelectV2":  # As `shuffle` builds it, round the constant that was given.
                seed2 = by_name.get(seed2.input[2].partition(":")[0])
            values = [each.attr["value"].tensor.int64_val for each in (seed, seed2) if each and each.op == "Const"]
            if len(values) == 2 and any(map(any, values)):
                values[0][:] = [sum(values[0]) + offset]
                found = True
    return found


def _reshuffles(node: tf.compat.v1.NodeDef) -> bool:
    return "reshuffle_each_iteration" not in node.attr or node.attr["reshuffle_each_iteration"].b


def _bytes_in(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64) + 4))
    return int(tensor.shape.num_elements() * tensor.dtype.size) if tensor.dtype.is_numpy_compatible else 0
