"""Every version difference and every private TensorFlow name that trainlib uses.

Those of Keras' layers and optimizers are in `eager/`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import unittest.mock
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

import tensorflow
import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import timeline
from tensorflow.python.training import checkpoint_state_pb2, checkpoint_utils, evaluation
from tensorflow.python.training.saving import saveable_object_util

if TYPE_CHECKING:
    from tensorflow.data import Dataset
    from tensorflow.types.experimental import ConcreteFunction

Tensor = Any
Operation = Any
Variable = Any
Session = Any
Hook = Any

CheckpointState = checkpoint_state_pb2.CheckpointState
# What tf.contrib.training was made of, and TensorFlow keeps without exporting.
StopAfterNEvalsHook = evaluation._StopAfterNEvalsHook
evaluate_once = evaluation._evaluate_once
get_or_create_eval_step = evaluation._get_or_create_eval_step
wait_for_new_checkpoint = checkpoint_utils.wait_for_new_checkpoint
# Resource variables are not instances of tf.compat.v1.Variable.
VARIABLE_TYPE = tensorflow.compat.v2.Variable
GRAPH_ELEMENTS = (tf.Tensor, tf.Operation, VARIABLE_TYPE, str)
# TensorFlow 1 blocks inside a run until a dead server is back. Later versions raise UnavailableError.
RUNS_WAIT_FOR_DEAD_SERVERS = tf.__version__.startswith("1.")
# There, an error inside a function is blamed on the graph's own op of that name.
_CONFUSES_NAMESAKES = tf.__version__.startswith("1.15")
# A protocol buffer holds less than 2**31. The rest is room for the graph's ops.
_MOST_GRAPH_BYTES = 2 * 10**9
# For the whole process, as TensorFlow's record of its collectives is. By group, and then by device.
_NEXT_COLLECTIVE_KEYS: dict[tuple[object, ...], dict[str, int]] = {}


def chrome_trace(run_metadata: Any) -> str:
    return str(timeline.Timeline(run_metadata.step_stats).generate_chrome_trace_format())


def config_of(session: Session) -> Any:
    return session._config


def as_variable(variable: Any) -> Variable:
    """Unwrap a Keras 3 variable, or a `Variable.ref()`, to the TensorFlow variable inside."""
    if hasattr(variable, "deref"):
        return variable.deref()
    inner = getattr(variable, "value", None)
    return inner if isinstance(inner, VARIABLE_TYPE) else variable


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function as `tf.function` would convert it. Converting trainlib's own would only cost time."""
    from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status

    return tensorflow.__internal__.autograph.tf_convert(function, ControlStatusCtx(Status.ENABLED))


@contextlib.contextmanager
def outside_any_strategy() -> Iterator[None]:
    """Leave the scope of a `tf.distribute` strategy, if there is one."""
    graph = tf.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


def share_collective_keys(strategy: tensorflow.distribute.MirroredStrategy) -> None:
    """Each strategy numbers its collectives from the same start, and a number that comes with two shapes is fatal."""
    tables = strategy.extended._collective_keys._instance_key_table
    for group, own in tables.items():
        shared = tables[group] = _NEXT_COLLECTIVE_KEYS.setdefault((group, *own), own)
        shared.update({device: max(key, shared[device]) for device, key in own.items()})


@contextlib.contextmanager
def keras_losses_undivided() -> Iterator[None]:
    """Under a strategy, later releases of Keras 3 divide the mean that a `Loss` gives by the number of replicas."""
    module = sys.modules[tensorflow.keras.losses.Loss.__module__]
    with unittest.mock.patch.object(module, "scale_loss_for_distribution", lambda loss: loss, create=True):
        yield


@contextlib.contextmanager
def functions_traced_afresh() -> Iterator[None]:
    """A `tf.function` that is called in here shares no trace with calls outside, so it sees its layers as they are."""
    from tensorflow.python.eager.polymorphic_function import function_context

    make, this_block = function_context.make_function_context, object()

    def marked(*args: object) -> object:
        key = make(*args)
        return key._replace(context=(key.context, this_block))

    with unittest.mock.patch.object(function_context, "make_function_context", marked):
        yield


@contextlib.contextmanager
def seeds_differing_by_replica() -> Iterator[None]:
    """Add an offset of the replica's to each seed as it is used. The RNG state stays the same on all replicas."""
    from tensorflow.python.framework import random_seed

    keras_rng, tf_rng = tensorflow.keras.random.SeedGenerator, tensorflow.random.Generator
    next_seed, key_for, op_seeds = keras_rng.next, tf_rng._preprocess_key, random_seed.get_seed

    def offset() -> int:
        context = tensorflow.distribute.get_replica_context()
        return _spread(int(tf.get_static_value(context.replica_id_in_sync_group))) if context else 0

    def own_seed(rng: object, *args: object, **kwargs: object) -> Tensor:
        seed = next_seed(rng, *args, **kwargs)
        return tf.cast(tf.cast(seed, tf.int64) + [offset(), 0], seed.dtype)  # noqa: RUF005

    def own_key(rng: tensorflow.random.Generator, key: Tensor) -> Tensor:
        # One that was made in the strategy's scope has a stream for each replica already.
        return key_for(rng, key) if rng._distribution_strategy else key + offset()

    def own_op_seeds(op_seed: int | None) -> tuple[int | None, int | None]:
        first, second = op_seeds(op_seed)
        return first, None if second is None else second + offset()

    patch = unittest.mock.patch.object
    with patch(keras_rng, "next", own_seed), patch(tf_rng, "_preprocess_key", own_key):
        with patch(random_seed, "get_seed", own_op_seeds):
            yield


def _spread(number: int) -> int:
    """An offset for seeds: 0 for 0, and otherwise far from the small steps between the seeds that users pick."""
    return number * 0x2545F491 % 2**30


def written_by(ops: Iterable[Operation], variables: Iterable[Variable]) -> list[Variable]:
    """Those that these ops of a function's graph may change, in the order in which they first do."""
    from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

    ops = list(ops)
    writes = [
        id(handle)
        for op in ops
        for handle in op.inputs
        if handle.dtype == tf.resource and handle in get_read_write_resource_inputs(op)[1]
    ]
    places = {handle: place for place, handle in reversed(list(enumerate(writes)))}
    found: dict[int, tuple[int, Variable]] = {}
    for variable in variables if writes else ():
        for copy_ in copies_of(variable):
            place = places.get(id(_captured(ops[0].graph, copy_.handle)))
            if place is not None:
                found.setdefault(id(variable), (place, variable))
    return [variable for _, variable in sorted(found.values(), key=lambda pair: pair[0])]


def _captured(graph: Any, handle: Tensor) -> Tensor:
    """What stands for a variable's handle in a function's graph, which may lie inside others, or None."""
    outer = _captured(graph.outer_graph, handle) if hasattr(graph.outer_graph, "outer_graph") else handle
    captures = graph.function_captures.by_val_internal
    return captures.get(id(outer), captures.get(id(handle)))


def copies_of(variable: Variable) -> Sequence[Variable]:
    """One for each local replica."""
    return variable.values if isinstance(variable, tensorflow.distribute.DistributedValues) else [variable]


@contextlib.contextmanager
def values_before_writes(variables: Sequence[Variable]) -> Iterator[list[tuple[Tensor, Variable]]]:
    """Yield a list that, after the block, holds the variables that it may have changed, each after its old value."""
    before, graph = {id(variable): variable.read_value() for variable in variables}, tf.get_default_graph()
    written: list[tuple[Tensor, Variable]] = []
    first = len(graph.get_operations())
    yield written
    changed = variables if tf.executing_eagerly() else written_by(graph.get_operations()[first:], variables)
    written += [(before[id(variable)], variable) for variable in changed]


def may_be_a_namesake(op: Operation) -> bool:
    """Whether the op that an error names may only share its name with the one that raised."""
    functions = op.graph.as_graph_def().library.function if _CONFUSES_NAMESAKES else ()
    return any(node.name == op.name for function in functions for node in function.node_def)


def _nodes_in(graph: Any) -> list[Any]:
    """Those of its functions too."""
    whole = graph.as_graph_def()
    return [*whole.node, *(node for function in whole.library.function for node in function.node_def)]


def stateful_draws_in(graph: Any) -> list[str]:
    """The kinds of op whose random state lies in the kernel."""
    # cuDNN's recurrent ops have a seed for their own dropout, which Keras leaves off.
    kinds = {node.op for node in _nodes_in(graph) if not node.op.startswith("CudnnRNN") or node.attr["dropout"].f}
    definitions = (op_def(graph, kind) for kind in kinds if hasattr(tf.raw_ops, kind))
    return sorted(each.name for each in definitions if each.is_stateful and "seed2" in [a.name for a in each.attr])


def calls_only_loops(graph: Any) -> bool:
    """Whether `on_this_thread` is safe. Any other op that calls a function blocks a pool thread, and can deadlock."""
    calling = (node for node in _nodes_in(graph) if any(a.HasField("func") or a.list.func for a in node.attr.values()))
    return all(node.op in ("While", "StatelessWhile") for node in calling)


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """Run functions op after op. The public switch for that fails on one that was traced without it."""
    from tensorflow.python.eager import context

    config, before = context.context().config, context.context().function_call_options
    config.experimental.executor_type, config.allow_soft_placement = "SINGLE_THREADED_EXECUTOR", True
    context.context().function_call_options = context.FunctionCallOptions(config.experimental.executor_type, config)
    try:
        yield
    finally:
        context.context().function_call_options = before


def parts_of(dataset: Any) -> list[Any]:
    """A dataset, and each that it is made from."""
    found, waiting = {}, [dataset]
    while waiting:
        part = waiting.pop()
        waiting += [] if id(part) in found else part._inputs()
        found[id(part)] = part
    return list(found.values())


def seeded_parts(dataset: Any) -> list[Any]:
    return [part for part in parts_of(dataset) if hasattr(part, "_seed2")]


def repeats(dataset: Dataset) -> bool:
    return any(type(part).__name__.endswith("RepeatDataset") for part in parts_of(dataset))


def _caches_in(dataset: Dataset) -> list[Dataset]:
    return [part for part in parts_of(dataset) if type(part).__name__ == "CacheDataset"]


def cached_parts(dataset: Dataset) -> list[Dataset]:
    """Those that a cache stands in for, once it is full."""
    return [inner for cache in _caches_in(dataset) for inner in parts_of(cache)]


def file_caches_in(dataset: Dataset) -> dict[str, Dataset]:
    """The caches that write to disk, by their path prefix."""
    return {cache._filename.numpy().decode(): cache for cache in _caches_in(dataset) if cache._filename.numpy()}


def _functions_of(parts: Iterable[Dataset]) -> list[ConcreteFunction]:
    return [wrapper.function for part in parts for wrapper in part._functions()]


def unsaveable_ops_in(dataset: Dataset) -> list[str]:
    """The kinds of op in a dataset's functions that call Python or draw random numbers."""
    graphs = [function.graph for function in _functions_of(parts_of(dataset))]
    calls = {node.op for graph in graphs for node in _nodes_in(graph) if node.op.endswith("PyFunc")}
    return sorted(calls.union(*map(stateful_draws_in, graphs)))


def variables_written_by(part: Dataset) -> list[Variable]:
    """Those that this one stage changes, such as the RNG state of a Keras layer in `map`."""
    graphs = [function.graph for function in _functions_of([part])]
    return [variable for graph in graphs for variable in written_by(graph.get_operations(), graph.variables)]


class ReseededDataset:
    """Copies of a dataset that differ in the seeds of the random ops inside its functions.

    Such an op starts again from its seed with each iterator (TensorFlow #35682), and the seed is fixed in the
    function. So a copy is made from the dataset's graph. It shares the original's shuffles, caches and variables.

    Attributes:
        has_seeds: Whether there is any such op, other than before a cache, which must be filled the same each time.
    """

    def __init__(self, dataset: Dataset) -> None:
        dataset, self._device = _before_prefetch_to_device(dataset)
        self._dataset, self._offset = dataset, 0
        self._graph: tf.GraphDef = None
        parts, cached = parts_of(dataset), {id(part): part for part in cached_parts(dataset)}
        self._cached = set(_bodies_in(_functions_of(cached.values())))
        later = _bodies_in(_functions_of(part for part in parts if id(part) not in cached))
        self._is_shared = any(_add_to_seeds(nodes, 0) for name, nodes in later.items() if name in self._cached)
        captured = [tensor for function in _functions_of(parts) for tensor in function.captured_inputs]
        self._held = [*captured, *(tensor for part in parts for tensor in getattr(part, "_tensors", ()))]
        self.has_seeds = self._is_shared or self._add(later, 0)
        # The functions of a dataset that is held as a tensor, as one that `interleave` reads, show only in the graph.
        specs = [spec for part in parts if not part._inputs() for spec in tf.nest.flatten(part.element_spec)]
        holds_datasets = any(isinstance(spec, tensorflow.data.DatasetSpec) for spec in specs)
        if not self.has_seeds and (holds_datasets or any(tensor.dtype == tf.variant for tensor in captured)):
            with contextlib.suppress(ValueError, tf.errors.OpError):
                self.has_seeds = self._add(_bodies_of(self._serialized()), 0)

    def _add(self, bodies: dict[str, Sequence[tf.NodeDef]], offset: int) -> bool:
        return sum(_add_to_seeds(nodes, offset) for name, nodes in bodies.items() if name not in self._cached) > 0

    def _serialized(self) -> tf.GraphDef:
        if sum(map(_bytes_in, self._held)) > _MOST_GRAPH_BYTES:
            raise ValueError("it holds over 2 GB in memory")
        text = tf.raw_ops.DatasetToGraphV2(input_dataset=self._dataset._variant_tensor, external_state_policy=1)
        try:
            graph = tf.GraphDef.FromString(text.numpy())
        except DecodeError as error:  # The size of ragged tensors and of inner datasets shows only now.
            raise ValueError("its graph is too large") from error
        nodes = {node.name: node for node in graph.node}
        # The graph makes a copy of each variable. Give it the variable's own handle instead.
        for part in parts_of(self._dataset):
            functions = _functions_of([part])
            names = {function.name.decode() for function in functions}
            variables = {id(c.handle) for f in functions for variable in f.graph.variables for c in copies_of(variable)}
            handles = [each for function in functions for each in function.captured_inputs if id(each) in variables]
            for stage in (node for node in nodes.values() if names & {attr.func.name for attr in node.attr.values()}):
                reads = [nodes[name] for name in stage.input if name in nodes and nodes[name].op == "Identity"]
                for read, handle in zip([one for one in reads if nodes[one.input[0]].op == "VarHandleOp"], handles):
                    read.CopyFrom(tf.NodeDef(name=read.name, op="Const"))
                    read.attr["dtype"].type = tf.resource.as_datatype_enum
                    read.attr["value"].tensor.ParseFromString(tf.io.serialize_tensor(handle).numpy())
        return graph

    def copy(self, number: int) -> Dataset:
        """The same number gives the same draws, and 0 gives the original's. Raises if there can be no graph."""
        if self._is_shared:
            raise ValueError("one tf.function draws both before and after a cache")
        if self._graph is None:
            self._graph = self._serialized()
        self._add(_bodies_of(self._graph), _spread(number) - self._offset)
        self._offset = _spread(number)
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=self._graph.SerializeToString())
            copy_ = tensorflow.data.experimental.from_variant(variant, self._dataset.element_spec)
        return copy_.apply(tensorflow.data.experimental.prefetch_to_device(self._device)) if self._device else copy_


def _before_prefetch_to_device(dataset: Dataset) -> tuple[Dataset, str]:
    """That last stage has no graph. Return its input and its device, or the dataset and "" if it has none."""
    part = dataset
    while type(part).__name__.endswith(("OptionsDataset", "PrefetchDataset")):
        part = part._input_dataset
    return (part._input_dataset, part._target_device) if hasattr(part, "_target_device") else (dataset, "")


def _bodies_of(graph: tf.GraphDef) -> dict[str, Sequence[tf.NodeDef]]:
    return {function.signature.name: function.node_def for function in graph.library.function}


def _bodies_in(functions: Iterable[ConcreteFunction]) -> dict[str, Sequence[tf.NodeDef]]:
    """The ops of these functions and of those that they call, by the function's name."""
    bodies = {}
    for function in functions:
        graph = function.graph.as_graph_def()
        bodies.update({function.name.decode(): graph.node, **_bodies_of(graph)})
    return bodies


def _add_to_seeds(nodes: Sequence[tf.NodeDef], offset: int) -> bool:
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


def _reshuffles(node: tf.NodeDef) -> bool:
    return "reshuffle_each_iteration" not in node.attr or node.attr["reshuffle_each_iteration"].b


def _bytes_in(tensor: Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64) + 4))
    return int(tensor.shape.num_elements() * tensor.dtype.size) if tensor.dtype.is_numpy_compatible else 0


def iterator_state(iterator: Any) -> Tensor:
    """Raises if the iterator depends on state outside itself."""
    return tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=2)


def set_iterator_state(iterator: Any, state: Tensor) -> None:
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


def prepare_callable(
    session: Session, fetches: Sequence[Tensor], targets: Sequence[Operation], feeds: Sequence[Tensor], inline: bool
) -> Callable[..., list[Any]]:
    """Prepare one run in the C++ runtime. `inline` executes it on the caller's thread."""
    options = config_pb2.CallableOptions(
        fetch=[tensor.name for tensor in fetches],
        target=[op.name for op in targets],
        feed=[tensor.name for tensor in feeds],
    )
    if inline:
        options.run_options.inter_op_thread_pool = -1
    # This wrapper gives an error its op and that op's traceback, as in Session.run.
    return functools.partial(session._do_call, session._make_callable_from_options(options))


def run_after(op: Operation, predecessors: Iterable[Operation]) -> None:
    op._add_control_inputs(list(predecessors))


def stop_waiting(op: Operation, predecessor: Operation) -> None:
    others = [other for other in op.control_inputs if other is not predecessor]
    op._remove_all_control_inputs()
    run_after(op, others)


def optimizers_in(optimizer: Any) -> list[Any]:
    """An optimizer and those that it wraps, outermost first."""
    inner = getattr(optimizer, "_opt", None) or getattr(optimizer, "_optimizer", None)
    return [optimizer, *(optimizers_in(inner) if inner is not None else [])]


def skips_overflows(optimizer: Any) -> bool:
    """Whether it drops a step whose gradients are not finite, as a dynamic loss scale does and a fixed one does not."""
    layers = optimizers_in(optimizer)
    scales = [getattr(layer, "_loss_scale", None) for layer in layers]
    return any(hasattr(layer, "_loss_scale_manager") for layer in layers) or any(
        hasattr(scale, "update") and not isinstance(scale, tf.train.experimental.FixedLossScale) for scale in scales
    )


def contexts_around(op: Operation) -> list[Any]:
    """The branches and loops of TensorFlow 1's control flow that hold `op`, and not the ops being made now."""

    def outwards(context: Any) -> list[Any]:
        return [] if context is None else [context, *outwards(context.outer_context)]

    shared = outwards(tf.get_default_graph()._get_control_flow_context())
    return [context for context in outwards(op._get_control_flow_context()) if context not in shared]


def op_def(graph: Any, op_type: str) -> Any:
    return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type)


def function_def(graph: Any, name: str) -> Any:
    function = graph._get_function(name)
    return getattr(function, "cached_definition", None) or function.definition


@contextlib.contextmanager
def graph_left_open() -> Iterator[None]:
    """Undo the finalizing of the default graph that happens inside."""
    graph = tf.get_default_graph()
    was_open, had_local_init = not graph.finalized, bool(graph.get_collection(tf.GraphKeys.LOCAL_INIT_OP))
    try:
        yield
    finally:
        if was_open:
            graph._unsafe_unfinalize()
            if not had_local_init:  # A scaffold's default would leave a later run's new metrics uninitialised.
                graph.clear_collection(tf.GraphKeys.LOCAL_INIT_OP)


def last_step_of(hook: Hook) -> int:
    """The step at which a `StopAtStepHook` stops. Known once it has seen a session."""
    return int(hook._last_step)


def destination_of(hook: Hook) -> tuple[str, Any]:
    """The path prefix that a `CheckpointSaverHook` writes to, and its saver."""
    return str(hook._save_path), hook._get_saver()


def saved_variables(saver: Any) -> dict[str, Variable]:
    """The whole variables that a saver restores, by their name in the checkpoint."""
    saved = saver._var_list or {}
    if not isinstance(saved, dict):
        saved = saveable_object_util.op_list_to_dict(saved, convert_variable_to_tensor=False)
    return {name: item for name, item in saved.items() if isinstance(item, VARIABLE_TYPE)}


def saved_objects(saver: Any) -> list[Any]:
    """What a saver was given as a list. It files these under their own names."""
    return [] if isinstance(saver._var_list, dict) else list(saver._var_list or [])


def saver_without_iterators(saver: Any) -> Any:
    """One that saves all else. The graph may be final."""

    def is_kept(item: Any) -> bool:
        return "specs" not in dir(item) or all(spec.dtype != tf.variant for spec in item.specs)

    given, graph = saver._var_list or [], tf.get_default_graph()
    kept = {k: v for k, v in given.items() if is_kept(v)} if isinstance(given, dict) else list(filter(is_kept, given))
    if len(kept) == len(given):
        return saver
    graph._unsafe_unfinalize()
    try:
        return tf.train.Saver(kept, sharded=saver.saver_def.sharded, max_to_keep=None, allow_empty=True)
    finally:
        graph.finalize()


def reshapes(saver: Any) -> bool:
    return bool(saver._reshape)


def slice_of(variable: Variable) -> Any:
    """Where a partition sits in its whole variable; None for a whole variable."""
    return variable._save_slice_info


def local_init_arguments(scaffold: Any) -> dict[str, Any]:
    """`local_init_feed_dict` for a SessionManager, where this TensorFlow has it."""
    feeds = getattr(scaffold, "local_init_feed_dict", None)
    return {"local_init_feed_dict": feeds} if feeds else {}


def forget_event_writer(logdir: str) -> None:
    """Drop a broken writer from TensorFlow's cache, which would hand it out for ever."""
    writer = tf.summary.FileWriterCache._cache.pop(logdir, None)
    if writer is not None:
        with contextlib.suppress(Exception):
            writer.close()


def replica_counts(optimizer: Any) -> tuple[int, int]:
    """How many gradients a `SyncReplicasOptimizer` averages, and how many workers it has."""
    return optimizer._replicas_to_aggregate, optimizer._total_num_replicas


def private_token_queue(optimizer: Any, name: str) -> Any:
    """Rename a sync optimizer's token queue: by default all of them share one, and take each other's tokens."""
    queue = optimizer._sync_token_queue
    queue.queue_ref.op._set_attr("shared_name", tf.AttrValue(s=name.encode()))
    return queue


def unused_sync_optimizer(optimizer: Any) -> Any:
    """A sync optimizer serves one train op. Return it, or a twin around the same inner optimizer."""
    if not optimizer._gradients_applied:
        return optimizer
    twin = copy.copy(optimizer)
    twin._accumulator_list = []
    return twin
