"""`slim.learning`, on trainlib's train op and loop. Here 0 and None mean "off"."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterable, Iterator, Mapping

import tensorflow.compat.v1 as tf

from trainlib.core.arguments import (
    Feeds,
    Fetches,
    Path,
    as_path,
    check_count,
    check_non_negative,
    graph_mode_only,
    is_number,
)
from trainlib.core.gradients import Pair, Pairs, clip_gradient_norms, gradient_summaries, multiply_gradients
from trainlib.graph import train_op as train_ops
from trainlib.graph.sync import is_sync
from trainlib.slim.supervised import Supervised, train_step

__all__ = [
    "add_gradients_summaries",
    "clip_gradient_norms",
    "create_train_op",
    "multiply_gradients",
    "train",
    "train_step",
]

# The originals' marker, which wrappers of theirs pass on as a number.
USE_DEFAULT: Any = 0


def is_default(value: Any) -> bool:
    return is_number(value) and value == USE_DEFAULT


@graph_mode_only
def add_gradients_summaries(grads_and_vars: Iterable[Pair]) -> list[tf.Tensor]:
    """Add the summaries NAME/gradient and NAME/gradient_norm for each gradient, and return them."""
    return gradient_summaries(grads_and_vars, "/")


@graph_mode_only
def create_train_op(
    total_loss: tf.Tensor,
    optimizer: tf.train.Optimizer,
    global_step: Any = USE_DEFAULT,
    update_ops: Iterable[Fetches] | None = None,
    variables_to_train: Iterable[Any] | None = None,
    clip_gradient_norm: float | tf.Tensor | None = 0,
    summarize_gradients: bool = False,
    gate_gradients: int = tf.train.Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    gradient_multipliers: Mapping[Any, Any] | None = None,
    check_numerics: bool = True,
) -> tf.Tensor:
    """As `trainlib.create_train_op`. Gradients are multiplied, and then each is clipped, if the limit is above 0."""

    def transform(pairs: Pairs) -> Pairs:
        pairs = multiply_gradients(pairs, gradient_multipliers) if gradient_multipliers else pairs
        is_off = clip_gradient_norm is None or (is_number(clip_gradient_norm) and clip_gradient_norm <= 0)
        return pairs if is_off else clip_gradient_norms(pairs, clip_gradient_norm)

    step = tf.train.get_or_create_global_step() if is_default(global_step) else global_step
    options = summarize_gradients, gate_gradients, aggregation_method, colocate_gradients_with_ops, check_numerics
    return train_ops.create_train_op(total_loss, optimizer, step, update_ops, variables_to_train, transform, *options)


def train(
    train_op: Fetches,
    logdir: Path,
    train_step_fn: Callable[..., tuple[Any, Any]] = train_step,
    train_step_kwargs: Any = USE_DEFAULT,
    log_every_n_steps: int | None = 1,
    graph: tf.Graph | None = None,
    master: str = "",
    is_chief: bool = True,
    global_step: Any = None,
    number_of_steps: int | None = None,
    init_op: Fetches = USE_DEFAULT,
    init_feed_dict: Feeds | None = None,
    local_init_op: Fetches = USE_DEFAULT,
    init_fn: Callable[[tf.Session], Any] | None = None,
    ready_op: Fetches = USE_DEFAULT,
    summary_op: Fetches = USE_DEFAULT,
    save_summaries_secs: float | None = 600,
    summary_writer: Any = USE_DEFAULT,
    startup_delay_steps: int | None = 0,
    saver: tf.train.Saver | None = None,
    save_interval_secs: float | None = 600,
    sync_optimizer: Any = None,
    session_config: tf.ConfigProto | None = None,
    session_wrapper: Callable[[tf.Session], Any] | None = None,
    trace_every_n_steps: int | None = None,
    ignore_live_threads: bool = False,
) -> Any:
    """Run `train_op` in the loop of `trainlib.train`. Return its last value, or None if it never ran.

    Args:
        train_op: What to run at every step.
        logdir: Where checkpoints and summaries go. None writes nothing.
        train_step_fn: Takes a step, given what `train_step` is, and returns the loss and whether to stop.
        train_step_kwargs: Its last argument. By default, the tensors that say when to stop, to log and to trace.
        log_every_n_steps: How often to log the loss, at TensorFlow's INFO level.
        graph: The default one by default.
        master: The TensorFlow server to run on.
        is_chief: Whether this worker initialises the model and writes to `logdir`.
        global_step: The variable that counts steps. The graph's by default.
        number_of_steps: The global step at which to stop. None goes on until the input ends.
        init_op: Initialises the model if there is no checkpoint.
        init_feed_dict: For `init_op`.
        local_init_op: Runs at every start. By default, it initialises local variables and tables.
        init_fn: Is called with the session after `init_op`.
        ready_op: Gives the names of what is not initialised yet.
        summary_op: All summaries by default.
        save_summaries_secs: The time between summaries.
        summary_writer: What to write them with, in place of the logdir's own writer.
        startup_delay_steps: The global step that a worker other than the chief waits for.
        saver: One of all variables by default.
        save_interval_secs: The time between checkpoints. The first and the last are saved whatever it is.
        sync_optimizer: The `SyncReplicasOptimizer`, or a list of them.
        session_config: The session's `ConfigProto`.
        session_wrapper: Maps the session to what `train_step_fn` gets, such as a debugger's.
        trace_every_n_steps: How often to write a timeline to `logdir`.
        ignore_live_threads: Has no effect: a thread that does not stop is always left behind.
    """
    if train_op is None:
        raise ValueError("train_op is None.")
    written = {"summary_op": None if is_default(summary_op) else summary_op, "saver": saver}
    for name, value in {**written, "trace_every_n_steps": trace_every_n_steps or None}.items():
        if logdir is None and value is not None:
            raise ValueError(f"{name} is given, but there is no logdir to write to.")
    if number_of_steps is not None and not (is_number(number_of_steps) and number_of_steps > 0):
        raise ValueError(f"number_of_steps must be positive, or None for no limit, not {number_of_steps!r}.")
    check_count("trace_every_n_steps", trace_every_n_steps or 0)
    check_non_negative("save_summaries_secs", save_summaries_secs or 0)
    check_non_negative("save_interval_secs", save_interval_secs or 0)
    synchronous = [] if sync_optimizer is None else tf.nest.flatten(sync_optimizer)
    if not all(map(is_sync, synchronous)):
        raise ValueError(f"sync_optimizer must be a SyncReplicasOptimizer or a list of them, not {sync_optimizer!r}.")
    if synchronous and startup_delay_steps:
        raise ValueError("startup_delay_steps must be 0 with a sync_optimizer, whose updates wait for every worker.")

    with _counting_with(graph, global_step) as step:
        log_every = max(log_every_n_steps or 0, 0)
        is_plain = train_step_fn is train_step and not (session_wrapper or trace_every_n_steps)
        if is_default(train_step_kwargs) and not is_plain:
            train_step_kwargs = _signals(step, number_of_steps, log_every, is_chief and trace_every_n_steps, logdir)
        elif not is_default(train_step_kwargs):
            number_of_steps = None  # The caller's own `should_stop` decides.
            train_step_kwargs = {} if train_step_kwargs is None else train_step_kwargs
        scaffold = tf.train.Scaffold(
            init_op=_for_scaffold(init_op, tf.no_op),
            init_feed_dict=init_feed_dict,
            init_fn=(lambda _, session: init_fn(session)) if init_fn else None,
            ready_op=_for_scaffold(ready_op, _nothing_missing),
            # Otherwise the scaffold demands that all global variables are set before `local_init_op`.
            ready_for_local_init_op=_nothing_missing() if is_chief and not synchronous else None,
            local_init_op=_for_scaffold(local_init_op, tf.no_op),
            summary_op=written["summary_op"],
            saver=saver,
        )
        loop = Supervised(
            train_op,
            [optimizer.make_session_run_hook(is_chief) for optimizer in synchronous],
            own_step=None if is_default(train_step_kwargs) else (train_step_fn, train_step_kwargs, session_wrapper),
            last_step=number_of_steps,
            first_step=0 if is_chief else startup_delay_steps or 0,
            log_every=log_every,
            writes_events=summary_writer is not None,
            summary_secs=0 if summary_op is None else save_summaries_secs or 0,
            summary_writer=None if is_default(summary_writer) else summary_writer,
            scaffold=scaffold,
            connection={"master": master, "is_chief": is_chief, "config": session_config, "max_wait_secs": 7200},
            model_dir=logdir if is_chief else None,
            save_secs=save_interval_secs or 0,
        )
        return loop.run()


@contextlib.contextmanager
def _counting_with(graph: tf.Graph, step: Any) -> Iterator[Any]:
    """Make the graph the default, and the variable its global step."""
    with graph.as_default() if graph else contextlib.nullcontext():
        step = graph_mode_only(tf.train.get_or_create_global_step)() if step is None else step
        registered = tf.get_collection_ref(tf.GraphKeys.GLOBAL_STEP)
        before, registered[:] = registered[:], [step]
        try:
            yield step
        finally:
            registered[:] = before


def _for_scaffold(op: Any, nothing: Callable[[], Any]) -> Any:
    """A scaffold takes None for its default."""
    return None if is_default(op) else nothing() if op is None else op


def _nothing_missing() -> tf.Tensor:
    return tf.constant([], tf.string)


def _signals(step: Any, last_step: int | None, log_every: int, trace_every: int | None, logdir: Path) -> dict[str, Any]:
    signals = {"should_stop": tf.cast(step, tf.float64) >= (last_step or float("inf"))}
    if log_every:
        signals["should_log"] = tf.equal(step % log_every, 0)
    if trace_every:
        signals.update(should_trace=tf.equal(step % trace_every, 0), logdir=as_path(logdir))
    return signals
