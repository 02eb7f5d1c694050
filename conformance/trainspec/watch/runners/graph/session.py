"""Runs a model step by step in a session, reading or replaying its sources."""

from __future__ import annotations

import contextlib
import re
from typing import Callable, Iterable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.harness.loading import describe_error
from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.snapshots import LOSS, UPDATE, Snapshot
from trainspec.watch.events import Tensors
from trainspec.watch.recordings.recording import PARAMETER, Samples
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.structure import Variable
from trainspec.watch.summaries import wide_summaries

_PATIENCE_SECONDS = 300


class InputEnded(UsageError):
    """The input pipeline has no more batches."""


class NumericsError(UsageError):
    """One of the model's own numeric checks stopped the step."""

    def __init__(self, number: int, op_name: str, complaint: str) -> None:
        super().__init__(f"Step {number} stopped at {op_name}: {complaint}.")
        self.op_name = op_name


@contextlib.contextmanager
def _blaming_the_model(doing: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except tf.errors.OpError as error:
        message = " ".join(error.message.split("\n\nOriginal stack trace")[0].split())
        unfed = re.search(r"You must feed a value for placeholder tensor '[^']*'", message)
        # TensorFlow 2 puts a stack trace before the name of the node.
        cause = message.rpartition("Node: ")[2][:500]
        if unfed:
            cause = f"{unfed.group()}. Give feeds with `return train_op, feeds`."
        raise UsageError(f"{doing} failed with {type(error).__name__}: {cause}") from error
    except Exception as error:
        raise UsageError(f"{doing} failed: {describe_error(error)}") from error


class Session:
    """A session on a model, as a context manager. `trace` and `samples` have an entry for each step that it took.

    Args:
        optimised: Without it, reading a source and replaying it give the very same arithmetic.
        resume: Restores the model. As in a training loop, the local initializers come after it.
    """

    def __init__(self, model: Model, optimised: bool = False, resume: Callable[[Session], None] | None = None) -> None:
        self.model, self._resume = model, resume
        self.finished = 0
        self.trace: list[Snapshot] = []
        self.samples: list[Samples] = []
        config = tf.ConfigProto(allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = not optimised
        # On one thread, ops that the graph leaves unordered at least cannot interleave.
        self._options = tf.RunOptions(inter_op_thread_pool=-1, timeout_in_ms=1000 * _PATIENCE_SECONDS)
        self._coordinator = tf.train.Coordinator()
        with model.graph.as_default(), tf.name_scope("trainspec"):
            model.readers = model.readers or {name: _reader(v) for name, v in model.variables.items() if v.is_traced}
            self._local_init_op = model.scaffold.local_init_op
            if self._local_init_op is None:
                listed = tf.get_collection(tf.GraphKeys.LOCAL_INIT_OP)
                self._local_init_op = listed or tf.train.Scaffold.default_local_init_op()
        self.session = tf.Session(graph=model.graph, config=config)

    def __enter__(self) -> Session:
        try:
            with _blaming_the_model("Initializing the model"), self.model.graph.as_default():
                self._initialize()
                self._start_inputs()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._coordinator.request_stop()
        # A queue runner's error has already ended the input, and was reported then.
        with contextlib.suppress(Exception):
            self._coordinator.join(stop_grace_period_secs=5, ignore_live_threads=True)
        self.session.close()

    def _initialize(self) -> None:
        scaffold, variables = self.model.scaffold, self.model.variables.values()
        feeds = {**self.model.feeds(self.finished), **(scaffold.init_feed_dict or {})}
        self.session.run([v.initializer for v in variables if v.initializer and v.collection != "local"], feeds)
        if scaffold.init_op is not None:
            self.session.run(scaffold.init_op, feeds)
        if scaffold.init_fn is not None:
            scaffold.init_fn(self.session)
        if self._resume is not None:
            self._resume(self)
        self.session.run(self._local_init_op, feeds)

    def _start_inputs(self) -> None:
        """Run the first initializer of each iterator that the step reads, and start the queue runners."""
        makers = [op for op in self.model.graph.get_operations() if op.type == "MakeIterator"]
        first = {op.inputs[1].op: op for op in reversed(makers) if op.inputs[1].op in self.model.ops}
        if first:
            self.session.run(list(first.values()), self.model.feeds(self.finished))
        for runner in self.model.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
            runner.create_threads(self.session, self._coordinator, daemon=True, start=True)

    def read(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self.session.run(self.model.readers).items()}

    def write(self, values: Tensors) -> None:
        setters = self.model.setters
        with self.model.graph.as_default(), tf.name_scope("trainspec"):
            setters.update({name: _setter(self.model.variables[name]) for name in values if name not in setters})
        if values:
            placeholders, ops = zip(*(setters[name] for name in values))
            self.session.run(ops, dict(zip(placeholders, values.values())))

    def save(self, prefix: str) -> str:
        with _blaming_the_model("Saving a checkpoint"), self.model.graph.as_default():
            return str(self.model.saver().save(self.session, prefix, write_meta_graph=False, write_state=False))

    def restore(self, checkpoint: str) -> None:
        with _blaming_the_model("Restoring a checkpoint"), self.model.graph.as_default():
            self.model.saver().restore(self.session, checkpoint)

    def reset_local_variables(self) -> None:
        local = [v.initializer for v in self.model.variables.values() if v.collection == "local"]
        self.session.run(local, self.model.feeds(self.finished))

    def step(self, traced: Iterable[str], replay: Samples | None = None, constants: Tensors | None = None) -> Tensors:
        """Take a step, with these sources and constants replaced, and trace some variables. Return all of them."""
        number, graph = self.finished + 1, self.model.graph
        replay = {source: value for source, value in (replay or {}).items() if source.kind != PARAMETER}
        overrides = {graph.get_tensor_by_name(f"{name}:0"): value for name, value in (constants or {}).items()}
        overrides = {key: value for key, value in overrides.items() if graph.is_feedable(key)}
        losses, samples = [], dict(replay)
        for index, phase in enumerate(self.model.phases):
            sources = [source for source in self.model.sources if source.phase == index]
            live = [source for source in sources if source not in replay]
            feeds = {**self.model.feeds(self.finished), **overrides}
            feeds.update({graph.get_tensor_by_name(one.name): replay[one] for one in sources if one in replay})
            with _blaming_the_model(f"Step {number}"):
                loss, sampled = self._run([phase, [source.name for source in live]], feeds, number)
            samples.update(zip(live, map(np.array, sampled)))
            if isinstance(phase, tf.Tensor) and phase.dtype.is_floating:
                losses.append(np.mean(np.asarray(loss, np.float64)))
        self.finished = number
        values = self.read()
        after = wide_summaries({name: values[name] for name in traced if values[name].size})
        self.trace.append(Snapshot("", number, {UPDATE: after, LOSS: {"loss": np.array(losses)} if losses else {}}))
        self.samples.append(samples)
        return values

    def _run(self, fetches: object, feeds: object, number: int) -> list[np.ndarray]:
        try:
            return self.session.run(fetches, feeds, options=self._options)
        except tf.errors.OutOfRangeError as error:
            self._coordinator.raise_requested_exception()
            raise InputEnded(f"The input ends after {number - 1} steps. Repeat it, or lower --steps.") from error
        except tf.errors.InvalidArgumentError as error:
            complaint = re.search(r"[^\n]*Tensor had [^\n]*values", error.message)
            if complaint is None:
                raise
            raise NumericsError(number, error.op.name if error.op else "CheckNumerics", complaint.group()) from error


def _reader(variable: Variable) -> tf.Tensor:
    handle, dtype = variable.op.outputs[0], variable.op.get_attr("dtype")
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) if handle.dtype == tf.resource else handle
    return tf.cast(value, tf.float32) if dtype == tf.bfloat16 else value


def _setter(variable: Variable) -> tuple[tf.Tensor, tf.Operation]:
    handle, placeholder = variable.op.outputs[0], tf.placeholder(variable.op.get_attr("dtype"))
    # A copy, or the variable could take over the caller's array and train it in place.
    value = tf.raw_ops.DeepCopy(x=placeholder)
    if handle.dtype == tf.resource:
        return placeholder, tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return placeholder, tf.assign(handle, value).op
