"""The compiled calls of `fit`: many steps in one, and a whole round of validation."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from trainlib.core import _tf
from trainlib.core.arguments import Batch
from trainlib.eager.outcomes import END_OF_INPUT, Outcome
from trainlib.eager.replicas import batch_size_of, times
from trainlib.eager.source import Source
from trainlib.eager.step import TrainStep

MetricsFn = Callable[[Batch], Mapping[str, Any]]


class Training:
    """Takes batches up to a limit, the end of the input or a fault. Where it stops changes no result.

    Attributes:
        others: Variables outside the model that a step changes, such as a `tf.random.Generator`'s.
    """

    def __init__(self, step: TrainStep, element_spec: Any, may_end: bool) -> None:
        """`may_end` says that the input's length is not known, so that no limit can keep within it."""

        def train_until(iterator: tf.data.Iterator, most_batches: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            def next_outcome() -> Outcome:
                if not may_end:
                    return step.advance(iterator.get_next())[0]
                found, ended = iterator.get_next_as_optional(), step.no_update(END_OF_INPUT)
                return step.when(found.has_value(), lambda: step.advance(found.get_value())[0], ended)

            def take(_: tf.Tensor, records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                fault, record = next_outcome()
                return fault, tf.raw_ops.TensorListPushBack(input_handle=records, tensor=record)

            fault, record = step.no_update()
            form = {"element_shape": record.shape, "element_dtype": record.dtype}
            start = fault, tf.raw_ops.EmptyTensorList(max_num_elements=-1, **form)
            fault, records = tf.while_loop(
                lambda fault, _: fault == 0, take, start, parallel_iterations=1, maximum_iterations=most_batches
            )
            return fault, tf.raw_ops.TensorListStack(input_handle=records, **form)

        self.compiled = Compiled(step, train_until, tf.data.IteratorSpec(element_spec), tf.TensorSpec([], tf.int32))
        self.others = _without(self.compiled.written, step.variables.values())

    def __call__(self, iterator: tf.data.Iterator, most_batches: int) -> tuple[int, np.ndarray]:
        """Return the fault that stopped it, or 0, and the record of each batch before that."""
        fault, records = self.compiled(iterator, tf.constant(min(most_batches, tf.int32.max)))
        return int(fault), records.numpy()[: -1 if fault else None]


class Validation:
    """Gives the mean of each loss and metric over a dataset, in inference mode, and changes nothing."""

    def __init__(self, step: TrainStep, dataset: tf.data.Dataset, metrics_fn: MetricsFn | None) -> None:
        self.source, self.names = Source(dataset), [objective.name for objective in step.objectives]
        self.metrics: dict[str, tf.keras.metrics.Metric] = {}
        measure, losses = metrics_fn and _tf.with_autograph(metrics_fn), list(self.names)
        ops_of_metrics: list[tf.Operation] = []
        if any(objective.model.lacks_layers and not objective.takes_mode for objective in step.objectives):
            warnings.warn(
                "The step has Keras variables without their layers, so validation cannot put those in inference mode. "
                "Give the step the model, or give loss_fn a parameter `training`.",
                stacklevel=5,
            )

        def metrics(batch: Batch) -> tuple[list[tf.Tensor], tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            first, found = len(graph.get_operations()), measure(batch)  # type: ignore[misc]
            if not isinstance(found, Mapping) or not set(found).isdisjoint(losses):
                raise ValueError(f"metrics_fn must return a dict of other scores than the loss, not {found!r:.200}.")
            self.metrics = {name: each for name, each in found.items() if isinstance(each, tf.keras.metrics.Metric)}
            ops_of_metrics.extend(graph.get_operations()[first:])
            self.names = losses + [name for name in found if name not in self.metrics]
            means = [tf.reduce_mean(tf.cast(found[name], tf.float64)) for name in self.names[len(losses) :]]
            return means, tf.cast(batch_size_of(batch), tf.float64)

        def sums_for(batch: Batch) -> tf.Tensor:
            found = [objective.held_out_loss(step.replicas, batch) for objective in step.objectives]
            if measure:  # On the whole batch, since a Keras metric cannot be told a share's weight.
                found.append(metrics(batch))
            return tf.stack([[times(tf.cast(mean, tf.float64), w), w] for means, w in found for mean in means])

        def whole_round(iterator: tf.data.Iterator) -> tf.Tensor:
            def take(batch: Batch, sums: Any) -> tuple[Any, Any]:
                sums = sums + sums_for(batch.get_value())
                return iterator.get_next_as_optional(), sums

            start = iterator.get_next_as_optional(), tf.zeros([1, 2], tf.float64)
            shapes = tf.type_spec_from_value(start[0]), tf.TensorShape([None, 2])
            with _tf.outside_any_strategy(), step.model.in_inference():
                return tf.while_loop(lambda batch, _: batch.has_value(), take, start, shapes, parallel_iterations=1)[1]

        self.compiled = Compiled(step, whole_round, tf.data.IteratorSpec(dataset.element_spec))
        states = [_tf.as_variable(variable) for metric in self.metrics.values() for variable in metric.variables]
        updated = _tf.written_by(ops_of_metrics, self.compiled.graph.variables)
        if any(each.aggregation == tf.VariableAggregation.SUM for each in _without(updated, states)):
            raise ValueError("metrics_fn updates a Keras metric. Return the metric itself, not its running result.")

    def __call__(self) -> dict[str, float]:
        # What is not Keras' may know no inference mode.
        before = [variable.read_value() for variable in self.compiled.written]
        for metric in self.metrics.values():
            metric.reset_state()
        sums = self.compiled(iter(self.source.dataset)).numpy()
        results = {name: metric.result() for name, metric in self.metrics.items()}
        for variable, value in zip(self.compiled.written, before):
            variable.assign(value)
        if not sums[:, 1].any():
            raise ValueError("validation is empty. A generator must start again each time that it is called.")
        return {**{name: total / weight for name, (total, weight) in zip(self.names, sums)}, **results}


class Compiled:
    """Traced at once, so that a mistake in the user's functions shows before anything is written."""

    def __init__(self, step: TrainStep, function: Callable[..., Any], *specs: Any) -> None:
        self._step, self._python_function, self._specs = step, function, specs
        self._trace()

    def _trace(self) -> None:
        self._function = tf.function(self._python_function, autograph=False).get_concrete_function(*self._specs)
        self.graph, self._loads = self._function.graph, self._step.model.loads
        self.written: list[tf.Variable] = _tf.written_by(self.graph.get_operations(), self.graph.variables)
        self._is_inline = self._step.is_small and _tf.calls_only_loops(self.graph)

    def warn_of_global_rng(self, what: str) -> None:
        random_ops = _tf.stateful_random_ops_in(self.graph)
        if random_ops:
            warnings.warn(
                f"{what} draws from TensorFlow's global random state ({', '.join(random_ops)}), which no checkpoint "
                "can hold. For an exact resume, use a keras.random.SeedGenerator or a tf.random.Generator.",
                stacklevel=2,
            )

    def __call__(self, *args: Any) -> Any:
        if self._loads != self._step.model.loads:
            self._trace()
        try:
            with _tf.on_this_thread() if self._is_inline else contextlib.nullcontext():
                return self._function(*args)
        except tf.errors.OutOfRangeError as error:  # The outline would save a step that is half done.
            cause = "The dataset is empty, or has fewer batches than it says, or other input in the step has run out"
            raise RuntimeError(f"{cause}: {error.message}") from error


def _without(variables: Iterable[tf.Variable], known: Iterable[tf.Variable]) -> list[tf.Variable]:
    ids = {id(copy) for variable in known for copy in [variable, *_tf.copies_of(variable)]}
    return [variable for variable in variables if id(variable) not in ids]
