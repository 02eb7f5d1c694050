"""From the user's function to a built graph and the ops of one step."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Iterator, Mapping
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import gradients_util

from trainspec.harness.loading import describe_error
from trainspec.spec.errors import UsageError
from trainspec.watch.runners.graph.sources import find_sources, hidden_sources
from trainspec.watch.runners.graph.structure import Functions, Variable, ancestors, find_variables
from trainspec.watch.runners.job import Build

_GAN_FIELDS = ("generator_train_op", "discriminator_train_op", "global_step_inc_op")
_FORMS = "Return a train op or GANTrainOps, alone or as in `return train_op, feeds`."


class Model:
    """One build of the user's function, in a graph of its own.

    Attributes:
        phases: What a step runs, one session run each. A GAN has several.
        ops: Every op that a step runs.
        differentiated: Each loss whose gradient the function takes, with what it is taken of.
        sources: The inputs and random ops that can be read and replayed. `hidden_sources` names the others.
        constants: The numeric ones that a step uses, in the order of creation.
        coarsest: The size of an ULP in the 16-bit type that a step computes in, or 0.
        readers, setters: The ops that runs have added to get at the variables. Later runs use them again.
    """

    def __init__(self, build: Build, seed: int = 1) -> None:
        self.build, self.name = build, getattr(build, "__name__", "the function")
        self.graph = tf.Graph()
        self.graph.seed = seed
        self.scaffold = tf.train.Scaffold()
        self.readers: dict[str, tf.Tensor] = {}
        self.setters: dict[str, tuple[tf.Tensor, tf.Operation]] = {}
        self._saver = None
        self.given_feeds: Any = {}
        self._feeds_by_step: dict[int, dict[tf.Tensor, np.ndarray]] = {}
        watching = mock.patch.object(gradients_util, "_GradientsHelper", wraps=gradients_util._GradientsHelper)
        with self.graph.as_default(), watching as gradients:
            self.phases = self._unpack(self._call(build))
            self.global_step = tf.train.get_global_step()
        self.differentiated = [[tf.nest.flatten(part) for part in args[:2]] for args, _ in gradients.call_args_list]
        phase_ops = [ancestors([getattr(phase, "op", phase)]) for phase in self.phases]
        self.ops: set[tf.Operation] = set().union(*phase_ops)
        self.functions = Functions(self.graph)
        self.variables: Mapping[str, Variable] = find_variables(self.graph, self.functions, self.ops)
        self._check_trains()
        self.sources = find_sources(self.graph, phase_ops, set(self.feeds(0)), self.variables.values())
        self.hidden_sources = hidden_sources(self.ops, self.functions)
        dtypes = {tensor.dtype.base_dtype.name for op in self.ops for tensor in op.outputs}
        self.coarsest = max(map(epsilon, dtypes & {"float16", "bfloat16"}), default=0.0)
        constants = (op for op in self.graph.get_operations() if op.type == "Const" and op in self.ops)
        numeric = (op for op in constants if op.outputs[0].dtype.is_floating or op.outputs[0].dtype.is_integer)
        self.constants = {op.name: tf.make_ndarray(op.get_attr("value")) for op in numeric}

    def _call(self, build: Build) -> object:
        try:
            inspect.signature(build).bind()
        except TypeError as error:
            raise UsageError(f"{self.name} must take no arguments: {error}.") from error
        try:
            return build()
        except (Exception, SystemExit) as error:
            raise UsageError(f"{self.name} raised {describe_error(error)}") from error

    def _unpack(self, result: Any) -> list[tf.Tensor | tf.Operation]:
        has_extras = isinstance(result, (tuple, list)) and result and not _is_gan(result)
        train_op, *extras = result if has_extras else [result]
        ops = tf.nest.flatten([getattr(train_op, field) for field in _GAN_FIELDS]) if _is_gan(train_op) else [train_op]
        phases = [self._as_phase(op) for op in ops]
        for extra in extras:
            if isinstance(extra, tf.train.Scaffold):
                self.scaffold = extra
            elif isinstance(extra, tf.train.Saver):
                self.scaffold = tf.train.Scaffold(saver=extra, copy_from_scaffold=self.scaffold)
            elif isinstance(extra, Mapping) or callable(extra):
                self.given_feeds = extra
            elif extra is not None:
                raise UsageError(
                    f"{self.name} returned {_kind(extra)} after the train op. Only feeds (a dict, or a function of "
                    "the step), a Saver or a Scaffold can follow it. Join several train ops with tf.group."
                )
        return phases

    def _as_phase(self, op: tf.Operation) -> tf.Tensor | tf.Operation:
        # An assignment to a resource variable comes as a variable, whose op is the assignment.
        if tf.is_tensor(op) and hasattr(op, "initializer"):
            op = op.op
        if not isinstance(op, (tf.Tensor, tf.Operation)):
            raise UsageError(f"{self.name} returned {_kind(op)}, which is no train op. {_FORMS}")
        if getattr(op, "graph", None) is not self.graph:
            raise UsageError(f"{self.name} must build its model in the default graph, anew at each call.")
        return op

    def _check_trains(self) -> None:
        if self.graph.finalized:
            raise UsageError(f"{self.name} finalized the graph. It must only build the model, and start no session.")
        if any("AccumulatorApplyGradient" in op.type for op in self.ops):
            raise UsageError(
                f"{self.name} uses a SyncReplicasOptimizer, which waits for other workers. "
                "Build the model with the optimizer that it wraps."
            )
        jobs = {tf.DeviceSpec.from_string(device).job for device in {op.device for op in self.ops}}
        jobs -= {None, "localhost"}
        if jobs:
            raise UsageError(f"{self.name} places ops on the job {min(jobs)!r}. Build the model for a single process.")
        if not any(variable.written for variable in self.variables.values()):
            raise UsageError(
                f"{self.name} returned {self.phases[0].name}, which writes to no variable. Is it the loss? {_FORMS}"
            )

    def saver(self) -> tf.train.Saver:
        """The one that a training loop would use, or None if there is nothing to save."""
        with self.graph.as_default():
            given = self.scaffold.saver or next(iter(tf.get_collection(tf.GraphKeys.SAVERS)), None)
            self._saver = self._saver or given or (tf.train.Saver() if tf.global_variables() else None)
        return self._saver

    def saved(self) -> set[str]:
        """The variables that a checkpoint holds. It also sees a saver that was made after the model was built."""
        definition = getattr(self.saver(), "saver_def", None)
        restoring = ancestors([self.graph.get_operation_by_name(definition.restore_op_name)] if definition else [])
        return {name for name, variable in self.variables.items() if variable.op in restoring}

    def feeds(self, finished_steps: int) -> dict[tf.Tensor, np.ndarray]:
        """The feeds of the next step. The user's function is asked once for each step, since it may keep state."""
        if finished_steps not in self._feeds_by_step:
            try:
                feeds = self.given_feeds(finished_steps) if callable(self.given_feeds) else self.given_feeds
                if not isinstance(feeds, Mapping):
                    raise TypeError(f"expected a dict, got {_kind(feeds)}")
                pairs = [pair for key, value in feeds.items() for pair in self._plain_feeds(key, value)]
            except Exception as error:
                raise UsageError(f"The feeds of step {finished_steps + 1} failed: {describe_error(error)}") from error
            self._feeds_by_step[finished_steps] = dict(pairs)
        return self._feeds_by_step[finished_steps]

    def _plain_feeds(self, key: Any, value: Any) -> Iterator[tuple[tf.Tensor, np.ndarray]]:
        if isinstance(key, tf.SparseTensor):
            key = (key.indices, key.values, key.dense_shape)
        if isinstance(key, tuple):
            for part in zip(key, value):
                yield from self._plain_feeds(*part)
        else:
            # A copy, since the function may fill the same buffer again.
            yield self.graph.as_graph_element(key, allow_operation=False), copy.copy(value)


def epsilon(dtype: np.dtype | str) -> float:
    """The relative size of one ULP."""
    if str(dtype) == "bfloat16":
        return 2.0**-7
    return float(np.finfo(dtype).eps) if np.dtype(dtype).kind in "fc" else 0.0


def _is_gan(value: object) -> bool:
    return all(hasattr(value, field) for field in _GAN_FIELDS)


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"
