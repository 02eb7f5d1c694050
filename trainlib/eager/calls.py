"""The compiled calls of `fit`: many steps in one, and a whole round of validation."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Mapping, NamedTuple

import tensorflow as tf

from trainlib.core import _tf
from trainlib.core._tf import Tensor, Variable
from trainlib.eager.replicas import rows_in, times
from trainlib.eager.source import Source
from trainlib.eager.step import Outcome, TrainStep


class Stretch(NamedTuple):
    """What one call did. In `outcome`, updates and losses are sums."""

    batches: Any
    has_ended: Any
    outcome: Outcome


class Training:
    """Takes batches up to either limit, the end of the input or a fault. Where it stops changes no result.

    Attributes:
        others: Variables outside the model that a step changes, such as a `tf.random.Generator`'s.
    """

    def __init__(self, step: TrainStep, element_spec: Any, may_end: bool) -> None:
        """`may_end` says that the input's length is not known, so that no limit can keep within it."""

        def stretch(iterator: Any, most_updates: Tensor, most_batches: Tensor) -> Stretch:
            def goes_on(done: Stretch) -> Tensor:
                is_short = (done.outcome.updates < most_updates) & (done.batches < most_batches)
                return is_short & ~done.has_ended & (done.outcome.fault == 0)

            def take(done: Stretch) -> list[Stretch]:
                def train(batch: Any) -> Stretch:
                    return Stretch(done.batches + 1, False, done.outcome.then(step._advance(batch)[0]))

                if not may_end:
                    return [train(iterator.get_next())]
                found = iterator.get_next_as_optional()
                return [step._when(found.has_value(), lambda: train(found.get_value()), done._replace(has_ended=True))]

            start = Stretch(tf.constant(0, tf.int64), tf.constant(False), step._outcome())
            return tf.while_loop(goes_on, take, [start], parallel_iterations=1)[0]

        count = tf.TensorSpec([], tf.int64)
        self._call = _Compiled(step, stretch, tf.data.IteratorSpec(element_spec), count, count)
        known = {id(copy) for variable in step._variables.values() for copy in [variable, *_tf.copies_of(variable)]}
        self.others = [variable for variable in self._call.written if id(variable) not in known]

    def __call__(self, iterator: Any, most_updates: int, most_batches: int) -> Stretch:
        done = self._call(iterator, *(tf.constant(limit, tf.int64) for limit in (most_updates, most_batches)))
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), done)

    def warn_of_unsaved_draws(self) -> None:
        self._call.warn_of_unsaved_draws("The step")


class Validation:
    """Gives the mean of each loss and metric over a dataset, in inference mode, and changes nothing."""

    def __init__(self, step: TrainStep, dataset: Any, metrics_fn: Callable[[Any], Mapping[str, Any]] | None) -> None:
        self.source, self.names = Source(dataset), [objective.name for objective in step._objectives]
        self.metrics: dict[str, Any] = {}
        measure, losses = metrics_fn and _tf.with_autograph(metrics_fn), list(self.names)
        ops_of_metrics: list[Any] = []
        if any(objective.model.lacks_layers and not objective.takes_mode for objective in step._objectives):
            warnings.warn(
                "The step has Keras variables without their layers, so validation cannot put those in inference mode. "
                "Give the step the model, or give loss_fn a parameter `training`.",
                stacklevel=4,
            )

        def metrics(batch: Any) -> tuple[list[Tensor], Tensor]:
            graph = tf.compat.v1.get_default_graph()
            first, found = len(graph.get_operations()), measure(batch)  # type: ignore[misc]
            if not isinstance(found, Mapping) or not set(found).isdisjoint(losses):
                raise ValueError(f"metrics_fn must return a dict of other scores than the loss, not {found!r:.200}.")
            self.metrics = {name: each for name, each in found.items() if isinstance(each, tf.keras.metrics.Metric)}
            ops_of_metrics.extend(graph.get_operations()[first:])
            self.names = losses + [name for name in found if name not in self.metrics]
            means = [tf.reduce_mean(tf.cast(found[name], tf.float64)) for name in self.names[len(losses) :]]
            return means, tf.cast(rows_in(batch), tf.float64)

        def sums_for(batch: Any) -> Tensor:
            found = [objective.held_out_loss(step._replicas, batch) for objective in step._objectives]
            found += [metrics(batch)] if measure else []  # Whole, since a Keras metric cannot be told a share's weight.
            return tf.stack([[times(tf.cast(mean, tf.float64), w), w] for means, w in found for mean in means])

        def whole_round(iterator: Any) -> Tensor:
            def take(batch: Any, sums: Any) -> tuple[Any, Any]:
                sums = sums + sums_for(batch.get_value())
                return iterator.get_next_as_optional(), sums

            start = iterator.get_next_as_optional(), tf.zeros([1, 2], tf.float64)
            shapes = tf.type_spec_from_value(start[0]), tf.TensorShape([None, 2])
            with _tf.outside_any_strategy(), step._model.in_inference():
                return tf.while_loop(lambda batch, _: batch.has_value(), take, start, shapes, parallel_iterations=1)[1]

        self._call = _Compiled(step, whole_round, tf.data.IteratorSpec(dataset.element_spec))
        states = [_tf.as_variable(variable) for metric in self.metrics.values() for variable in metric.variables]
        kept = {id(copy) for variable in states for copy in [variable, *_tf.copies_of(variable)]}
        updated = _tf.written_by(ops_of_metrics, self._call.graph.variables)
        if any(each.aggregation == tf.VariableAggregation.SUM and id(each) not in kept for each in updated):
            raise ValueError("metrics_fn updates a Keras metric. Return the metric itself, not its running result.")

    def warn_of_unsaved_draws(self) -> None:
        self._call.warn_of_unsaved_draws("Validation")

    def __call__(self) -> dict[str, float]:
        # What is not Keras' may know no inference mode.
        before = [variable.read_value() for variable in self._call.written]
        for metric in self.metrics.values():
            metric.reset_state()
        sums = self._call(iter(self.source.dataset)).numpy()
        results = {name: metric.result() for name, metric in self.metrics.items()}
        for variable, value in zip(self._call.written, before):
            variable.assign(value)
        if not sums[:, 1].any():
            raise ValueError("validation is empty. A generator must start again each time that it is called.")
        return {**{name: total / weight for name, (total, weight) in zip(self.names, sums)}, **results}


class _Compiled:
    """Traced at once, so that a mistake in the user's functions shows before anything is written."""

    def __init__(self, step: TrainStep, function: Callable[..., Any], *specs: Any) -> None:
        self._step, self._python_function, self._specs = step, function, specs
        self._trace()

    def _trace(self) -> None:
        self._function = tf.function(self._python_function, autograph=False).get_concrete_function(*self._specs)
        self.graph, self._loads = self._function.graph, self._step._model.loads
        self.written: list[Variable] = _tf.written_by(self.graph.get_operations(), self.graph.variables)
        self._is_inline = self._step._is_small and _tf.calls_only_loops(self.graph)

    def warn_of_unsaved_draws(self, what: str) -> None:
        drawing = _tf.stateful_draws_in(self.graph)
        if drawing:
            warnings.warn(
                f"{what} draws from TensorFlow's global random state ({', '.join(drawing)}), which no checkpoint "
                "can hold. For an exact resume, use a keras.random.SeedGenerator or a tf.random.Generator.",
                stacklevel=2,
            )

    def __call__(self, *args: Any) -> Any:
        if self._loads != self._step._model.loads:
            self._trace()
        try:
            with _tf.on_this_thread() if self._is_inline else contextlib.nullcontext():
                return self._function(*args)
        except tf.errors.OutOfRangeError as error:  # The outline would save a step that is half done.
            cause = "The dataset is empty, or has fewer batches than it says, or other input in the step has run out"
            raise RuntimeError(f"{cause}: {error.message}") from error
