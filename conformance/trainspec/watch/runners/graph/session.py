"""Runs a model step by step in a session, reading or replaying its sources."""

from __future__ import annotations

import contextlib
import re
from typing import Callable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.harness.loading import describe_error
from trainspec.spec.errors import UsageError
from trainspec.watch.events import Tensors
from trainspec.watch.recordings.recording import PARAMETER, Samples, Source
from trainspec.watch.runners.graph.built import Built
from trainspec.watch.runners.graph.structure import Variable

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
        cause = (
            f"{unfed.group()}. Give feeds with `return train_op, feeds`."
            if unfed
            else message.rpartition("Node: ")[2][:500]
        )
        raise UsageError(f"{doing} failed with {type(error).__name__}: {cause}") from error
    except Exception as error:
        raise UsageError(f"{doing} failed: {describe_error(error)}") from error


class Session:
    """A session on a model, as a context manager. As in a training loop, the local initializers come after `resume`."""

    def __init__(
        self, model: Built, sources: list[Source], rewrite: bool, resume: Callable[[Session], None] | None
    ) -> None:
        self.model, self._sources, self._resume = model, sources, resume
        self.finished = 0
        config = tf.ConfigProto(allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = not rewrite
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
                self._start_iterators()
                for runner in self.model.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
                    runner.create_threads(self.session, self._coordinator, daemon=True, start=True)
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

    def _start_iterators(self) -> None:
        """Run the first initializer of each iterator that the step reads."""
        makers = [op for op in self.model.graph.get_operations() if op.type == "MakeIterator"]
        first = {op.inputs[1].op: op for op in reversed(makers) if op.inputs[1].op in self.model.ops}
        if first:
            self.session.run(list(first.values()), self.model.feeds(self.finished))

    def read(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self.session.run(self.model.readers).items()}

    def write(self, values: Tensors) -> None:
        new = [name for name in values if name not in self.model.setters]
        if new:
            with self.model.graph.as_default(), tf.name_scope("trainspec"):
                self.model.setters.update({name: _setter(self.model.variables[name]) for name in new})
        if values:
            placeholders, ops = zip(*(self.model.setters[name] for name in values))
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

    def step(self, replay: Samples | None = None, constants: Tensors | None = None) -> tuple[np.ndarray, Samples]:
        """Take a step, with these sources and constants replaced. Return the losses, and what each source held."""
        number, tensor = self.finished + 1, self.model.graph.get_tensor_by_name
        replay = {source: value for source, value in (replay or {}).items() if source.kind != PARAMETER}
        overrides = {tensor(f"{name}:0"): value for name, value in (constants or {}).items()}
        overrides = {key: value for key, value in overrides.items() if self.model.graph.is_feedable(key)}
        losses, samples = [], dict(replay)
        for index, phase in enumerate(self.model.phases):
            sources = [source for source in self._sources if source.phase == index]
            live = [source for source in sources if source not in replay]
            feeds = {**self.model.feeds(self.finished), **overrides}
            feeds.update({tensor(source.name): replay[source] for source in sources if source in replay})
            with _blaming_the_model(f"Step {number}"):
                loss, values = self._run([phase, [source.name for source in live]], feeds, number)
            samples.update(zip(live, map(np.array, values)))
            if isinstance(phase, tf.Tensor) and phase.dtype.is_floating:
                losses.append(np.mean(np.asarray(loss, np.float64)))
        self.finished = number
        return np.array(losses), samples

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
