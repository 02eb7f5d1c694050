"""Every version difference and every private TensorFlow name that trainlib uses.

Those of datasets and of Keras' layers and optimizers are in `eager/`.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import sys
from typing import Any, Callable, Iterable, Iterator, Sequence
from unittest.mock import patch

import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import timeline
from tensorflow.python.training import checkpoint_utils, evaluation
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState as CheckpointState
from tensorflow.python.training.saving import saveable_object_util

from trainlib.core.arguments import distinct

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
_CONFUSES_OP_NAMES = tf.__version__.startswith("1.15")
# For the whole process, as TensorFlow's record of its collectives is. By group, and then by device.
_NEXT_COLLECTIVE_KEYS: dict[tuple[object, ...], dict[str, int]] = {}


def chrome_trace(run_metadata: tf.RunMetadata) -> str:
    return str(timeline.Timeline(run_metadata.step_stats).generate_chrome_trace_format())


def config_of(session: tf.Session) -> Any:
    return session._config


def as_variable(variable: tf.Variable) -> tf.Variable:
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
    with patch.object(module, "scale_loss_for_distribution", lambda loss: loss, create=True):
        yield


@contextlib.contextmanager
def functions_traced_afresh() -> Iterator[None]:
    """A `tf.function` that is called in here shares no trace with calls outside, so it sees its layers as they are."""
    from tensorflow.python.eager.polymorphic_function import function_context

    make, this_block = function_context.make_function_context, object()

    def marked(*args: object) -> object:
        key = make(*args)
        return key._replace(context=(key.context, this_block))

    with patch.object(function_context, "make_function_context", marked):
        yield


@contextlib.contextmanager
def seeds_differing_by_replica() -> Iterator[None]:
    """Add an offset of the replica's to each seed as it is used. The RNG state stays the same on all replicas."""
    from tensorflow.python.framework import random_seed

    keras_rng, tf_rng = tensorflow.keras.random.SeedGenerator, tensorflow.random.Generator
    next_seed, key_for, op_seeds = keras_rng.next, tf_rng._preprocess_key, random_seed.get_seed

    def offset() -> int:
        context = tensorflow.distribute.get_replica_context()
        return seed_offset(int(tf.get_static_value(context.replica_id_in_sync_group))) if context else 0

    def own_seed(rng: object, *args: object, **kwargs: object) -> tf.Tensor:
        seed = next_seed(rng, *args, **kwargs)
        return tf.cast(tf.cast(seed, tf.int64) + [offset(), 0], seed.dtype)  # noqa: RUF005

    def own_key(rng: tensorflow.random.Generator, key: tf.Tensor) -> tf.Tensor:
        # One that was made in the strategy's scope has a stream for each replica already.
        return key_for(rng, key) if rng._distribution_strategy else key + offset()

    def own_op_seeds(op_seed: int | None) -> tuple[int | None, int | None]:
        first, second = op_seeds(op_seed)
        return first, None if second is None else second + offset()

    with patch.object(keras_rng, "next", own_seed), patch.object(tf_rng, "_preprocess_key", own_key):
        with patch.object(random_seed, "get_seed", own_op_seeds):
            yield


def seed_offset(number: int) -> int:
    """An offset for seeds: 0 for 0, and otherwise far from the small steps between the seeds that users pick."""
    return number * 0x2545F491 % 2**30


def written_by(ops: Iterable[tf.Operation], variables: Iterable[tf.Variable]) -> list[tf.Variable]:
    """Those that these ops of a function's graph may change, in the order in which they first do."""
    from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

    writes = []
    for op in ops:
        handles = [handle for handle in op.inputs if handle.dtype == tf.resource]
        written = get_read_write_resource_inputs(op)[1] if handles else ()
        writes += [handle for handle in handles if handle in written]
    if not writes:
        return []
    owners = collections.defaultdict(list)
    for variable in variables:
        for copy_ in copies_of(variable):
            owners[id(_captured(writes[0].graph, copy_.handle))].append(variable)
    return distinct(variable for handle in writes for variable in owners[id(handle)])


def _captured(graph: tf.Graph, handle: tf.Tensor) -> tf.Tensor:
    """What stands for a variable's handle in a function's graph, which may lie inside others, or None."""
    outer = _captured(graph.outer_graph, handle) if hasattr(graph.outer_graph, "outer_graph") else handle
    captures = graph.function_captures.by_val_internal
    return captures.get(id(outer), captures.get(id(handle)))


def copies_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """One for each local replica."""
    return variable.values if isinstance(variable, tensorflow.distribute.DistributedValues) else [variable]


@contextlib.contextmanager
def values_before_writes(variables: Sequence[tf.Variable]) -> Iterator[list[tuple[tf.Tensor, tf.Variable]]]:
    """Yield a list that, after the block, holds (old value, variable) for each one that it may have changed."""
    before, graph = {id(variable): variable.read_value() for variable in variables}, tf.get_default_graph()
    written: list[tuple[tf.Tensor, tf.Variable]] = []
    first = len(graph.get_operations())
    yield written
    changed = variables if tf.executing_eagerly() else written_by(graph.get_operations()[first:], variables)
    written += [(before[id(variable)], variable) for variable in changed]


def may_be_misnamed(op: tf.Operation) -> bool:
    """Whether the op that an error names may only share its name with the one that raised."""
    if not _CONFUSES_OP_NAMES:
        return False
    functions = op.graph.as_graph_def().library.function
    return any(node.name == op.name for function in functions for node in function.node_def)


def nodes_in(graph: tf.Graph) -> list[Any]:
    """Those of its functions too."""
    whole = graph.as_graph_def()
    return [*whole.node, *(node for function in whole.library.function for node in function.node_def)]


def stateful_random_ops_in(graph: tf.Graph) -> list[str]:
    """The kinds of op whose random state lies in the kernel."""
    # cuDNN's recurrent ops have a seed for their own dropout, which Keras leaves off.
    kinds = {node.op for node in nodes_in(graph) if not node.op.startswith("CudnnRNN") or node.attr["dropout"].f}
    definitions = (op_def(graph, kind) for kind in kinds if hasattr(tf.raw_ops, kind))
    return sorted(each.name for each in definitions if each.is_stateful and "seed2" in [a.name for a in each.attr])


def calls_only_loops(graph: tf.Graph) -> bool:
    """Whether `on_this_thread` is safe. Any other op that calls a function blocks a pool thread, and can deadlock."""
    calling = (node for node in nodes_in(graph) if any(a.HasField("func") or a.list.func for a in node.attr.values()))
    return all(node.op in ("While", "StatelessWhile") for node in calling)


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """Run functions op after op. The public switch for that fails on one that was traced without it."""
    from tensorflow.python.eager import context

    config, before = context.context().config, context.context().function_call_options
    config.experimental.executor_type, config.allow_soft_placement = "SINGLE_THREADED_EXECUTOR", True
    # Loops stay functions here, and Grappler would copy their bodies many times without optimizing them.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    context.context().function_call_options = context.FunctionCallOptions(config.experimental.executor_type, config)
    try:
        yield
    finally:
        context.context().function_call_options = before


def prepare_callable(
    session: tf.Session,
    fetches: Sequence[tf.Tensor],
    targets: Sequence[tf.Operation],
    feeds: Sequence[tf.Tensor],
    inline: bool,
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


def run_after(op: tf.Operation, predecessors: Iterable[tf.Operation]) -> None:
    op._add_control_inputs(list(predecessors))


def stop_waiting(op: tf.Operation, predecessor: tf.Operation) -> None:
    others = [other for other in op.control_inputs if other is not predecessor]
    op._remove_all_control_inputs()
    run_after(op, others)


def optimizers_in(optimizer: tf.train.Optimizer) -> list[Any]:
    """An optimizer and those that it wraps, outermost first."""
    inner = getattr(optimizer, "_opt", None) or getattr(optimizer, "_optimizer", None)
    return [optimizer] if inner is None else [optimizer, *optimizers_in(inner)]


def skips_overflows(optimizer: tf.train.Optimizer) -> bool:
    """Whether it drops a step whose gradients are not finite, as a dynamic loss scale does and a fixed one does not."""
    layers = optimizers_in(optimizer)
    scales = [getattr(layer, "_loss_scale", None) for layer in layers]
    return any(hasattr(layer, "_loss_scale_manager") for layer in layers) or any(
        hasattr(scale, "update") and not isinstance(scale, tf.train.experimental.FixedLossScale) for scale in scales
    )


def contexts_around(op: tf.Operation) -> list[Any]:
    """The branches and loops of TensorFlow 1's control flow that hold `op`, and not the ops being made now."""

    def outwards(context: Any) -> list[Any]:
        return [] if context is None else [context, *outwards(context.outer_context)]

    shared = outwards(tf.get_default_graph()._get_control_flow_context())
    return [context for context in outwards(op._get_control_flow_context()) if context not in shared]


def op_def(graph: tf.Graph, op_type: str) -> Any:
    return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type)


def function_def(graph: tf.Graph, name: str) -> Any:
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


def last_step_of(hook: tf.train.SessionRunHook) -> int:
    """The step at which a `StopAtStepHook` stops. Known once it has seen a session."""
    return int(hook._last_step)


def destination_of(hook: tf.train.SessionRunHook) -> tuple[str, Any]:
    """The path prefix that a `CheckpointSaverHook` writes to, and its saver."""
    return str(hook._save_path), hook._get_saver()


def saved_variables(saver: tf.train.Saver) -> dict[str, tf.Variable]:
    """The whole variables that a saver restores, by their name in the checkpoint."""
    saved = saver._var_list or {}
    if not isinstance(saved, dict):
        saved = saveable_object_util.op_list_to_dict(saved, convert_variable_to_tensor=False)
    return {name: item for name, item in saved.items() if isinstance(item, VARIABLE_TYPE)}


def saved_objects(saver: tf.train.Saver) -> list[Any]:
    """What a saver was given as a list. It files these under their own names."""
    return [] if isinstance(saver._var_list, dict) else list(saver._var_list or [])


def saver_without_iterators(saver: tf.train.Saver) -> Any:
    """A saver of everything else that this one saves, for a graph that is final."""
    saved = saver._var_list or []
    if isinstance(saved, dict):
        kept: Any = {name: item for name, item in saved.items() if not _is_iterator(item)}
    else:
        kept = [item for item in saved if not _is_iterator(item)]
    if len(kept) == len(saved):
        return saver
    tf.get_default_graph()._unsafe_unfinalize()
    try:
        return tf.train.Saver(kept, sharded=saver.saver_def.sharded, max_to_keep=None, allow_empty=True)
    finally:
        tf.get_default_graph().finalize()


def _is_iterator(saveable: Any) -> bool:
    # Not hasattr, which a mirrored variable builds an op to answer.
    return "specs" in dir(saveable) and any(spec.dtype == tf.variant for spec in saveable.specs)


def reshapes(saver: tf.train.Saver) -> bool:
    return bool(saver._reshape)


def slice_of(variable: tf.Variable) -> Any:
    """Where a partition sits in its whole variable; None for a whole variable."""
    return variable._save_slice_info


def local_init_arguments(scaffold: tf.train.Scaffold) -> dict[str, Any]:
    """`local_init_feed_dict` for a SessionManager, where this TensorFlow has it."""
    feeds = getattr(scaffold, "local_init_feed_dict", None)
    return {"local_init_feed_dict": feeds} if feeds else {}


def forget_event_writer(logdir: str) -> None:
    """Drop a broken writer from TensorFlow's cache, which would hand it out for ever."""
    writer = tf.summary.FileWriterCache._cache.pop(logdir, None)
    if writer is not None:
        with contextlib.suppress(Exception):
            writer.close()


def replica_counts(optimizer: tf.train.Optimizer) -> tuple[int, int]:
    """How many gradients a `SyncReplicasOptimizer` averages, and how many workers it has."""
    return optimizer._replicas_to_aggregate, optimizer._total_num_replicas


def private_token_queue(optimizer: tf.train.Optimizer, name: str) -> Any:
    """Rename a sync optimizer's token queue: by default all of them share one, and take each other's tokens."""
    queue = optimizer._sync_token_queue
    queue.queue_ref.op._set_attr("shared_name", tf.AttrValue(s=name.encode()))
    return queue


def unused_sync_optimizer(optimizer: tf.train.Optimizer) -> Any:
    """A sync optimizer serves one train op. Return it, or a twin around the same inner optimizer."""
    if not optimizer._gradients_applied:
        return optimizer
    twin = copy.copy(optimizer)
    twin._accumulator_list = []
    return twin
