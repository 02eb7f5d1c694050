"""Sees the gradients that a tape takes of variables, and the updates that no Keras optimizer makes of them."""

from __future__ import annotations

import functools
from typing import Callable, List, Sequence, Tuple

import numpy as np
import tensorflow as tf

from trainspec.watch import events
from trainspec.watch.recorders import rng
from trainspec.watch.recorders.losses import Losses
from trainspec.watch.recorders.patching import Original, argument
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.registry import Entry, Registry
from trainspec.watch.recorders.tf import wiring
from trainspec.watch.recorders.tf.eager_ops import EagerOps
from trainspec.watch.recorders.tf.taps import Taps
from trainspec.watch.recorders.watcher import Watcher

_MOST_INSPECTIONS = 8
# The place of a regularization loss, a variable of its layer, and its tensors.
_Made = Tuple[str, "tf.Variable", List["tf.Tensor"]]


class Tapes:
    """Attributes:
    open: How many are recording, by whether they were opened eagerly.
    regularizers: By name, the regularization losses that Keras has made under the tapes.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._registry, self.taps = watcher, watcher.shared(Registry), Taps(watcher)
        self.open = {True: 0, False: 0}
        self.regularizers: dict[str, _Made] = {}
        self._out_of_sight: set[str] = set()
        self._eager = EagerOps()
        self._inspections = 0
        self._by_hand: dict[tuple[str, ...], events.Update] = {}
        self._unheld: list[Entry] = []
        watcher.patch(tf.GradientTape, "_push_tape", self._push)
        watcher.patch(tf.GradientTape, "_pop_tape", self._pop)
        watcher.patch(tf.GradientTape, "gradient", self._gradient)
        watcher.closing.insert(
            0, lambda: self._registry.seen(self._unheld, (one.variable.numpy() for one in self._unheld))
        )

    def _push(self, push: Original, tape: tf.GradientTape) -> None:
        push(tape)
        is_eager = tf.executing_eagerly()
        if not any(self.open.values()):
            self._eager.switch(False)
            self._eager, self.regularizers = EagerOps(), {}
            is_due = self._watcher.is_inspected and self._inspections < _MOST_INSPECTIONS
            self._eager.switch(is_eager and is_due and self._watcher.auditing and self.taps.is_tappable())
        tape._trainspec_eager = is_eager
        self.open[is_eager] += 1

    def _pop(self, pop: Original, tape: tf.GradientTape) -> None:
        pop(tape)
        self.open[tape._trainspec_eager] -= 1
        if not self.open[True]:
            self._eager.switch(False)

    def _gradient(self, gradient: Original, tape: tf.GradientTape, *args: object, **kwargs: object) -> object:
        watched = tape.watched_variables() if tape._tape is not None else ()
        result = gradient(tape, *args, **kwargs)
        with self._watcher.guard():
            sources = tf.nest.flatten(argument(args, kwargs, 1, "sources"))
            pairs = [pair for pair in zip(sources, tf.nest.flatten(result)) if hasattr(pair[0], "assign")]
            losses = [one for one in tf.nest.flatten(argument(args, kwargs, 0, "target")) if one is not None]
            if pairs and self.taps.is_tappable() and not self._watcher.is_over:
                self._see(losses, [(self._registry.of(variable), value) for variable, value in pairs], watched)
        return result

    def _see(
        self, losses: list[tf.Tensor], pairs: list[tuple[Entry, tf.Tensor]], watched: Sequence[tf.Variable]
    ) -> None:
        where, graded = user_line(), [(entry, value) for entry, value in pairs if value is not None]
        entries = [entry for entry, _ in graded]
        # It shows only now, when its first step has been taken.
        is_new = self._watcher.updates and any(not entry.has_gradient for entry in entries)
        if is_new and self._watcher.inspect_new_model(delay=1):
            self._inspections = 0
        for entry, value in pairs:
            entry.where, entry.has_gradient = entry.where or where, entry.has_gradient or value is not None
        if self._watcher.auditing and len(losses) == 1 and (self._eager or not tf.executing_eagerly()):
            with self._watcher.guard():
                self._inspect(losses[0], [entry for entry, _ in pairs], watched)
        is_by_hand = not self._watcher.has_keras_optimizer
        more = [*(value for _, value in graded), *(entry.variable for entry in entries)] if is_by_hand else []

        def taken(arrays: list[np.ndarray]) -> None:
            if is_by_hand:
                self._notice_update_by_hand(entries, arrays[1 + len(entries) :])
            number = self._watcher.took_gradient(where, float(arrays[0].astype(float).mean()), [])
            for entry in entries:
                entry.sources.append(number)
            if is_by_hand:
                self._await_update_by_hand(entries, where, arrays[1:])

        self.taps.tap(taken, [losses[0], *more])

    def _await_update_by_hand(self, entries: list[Entry], where: str, arrays: list[np.ndarray]) -> None:
        names = tuple(entry.name for entry in entries)
        optimizer = entries[0].optimizer or self._watcher.unique(events.BY_HAND)
        gradients, before = (
            self._registry.summarised(names, arrays),
            self._registry.seen(entries, arrays[len(entries) :]),
        )
        states = {} if self._watcher.auditing else rng.states()
        update = events.Update(optimizer, where, gradients=gradients, before=before, rng=states)
        self._by_hand[names] = self._registry.claim(update, entries)

    def _notice_update_by_hand(self, entries: list[Entry], values: list[np.ndarray]) -> None:
        update = self._by_hand.pop(tuple(entry.name for entry in entries), None)
        weights = self._registry.seen(entries, values) if update else {}
        if update and any(not np.array_equal(value, update.before[name]) for name, value in weights.items()):
            self._watcher.updated(update._replace(weights=weights))

    def _inspect(self, loss: tf.Tensor, sources: list[Entry], watched: Sequence[tf.Variable]) -> None:
        self._inspections += 1
        is_eager = tf.executing_eagerly()
        node: Callable[[tf.Tensor], tf.Tensor] = self._eager.value if is_eager else lambda tensor: tensor
        for event, *nodes in wiring.sites(node(loss)):
            tensors = [getattr(one, "tensor", one) for one in nodes if one is not None]
            self.taps.tap(
                functools.partial(self._watcher.shared(Losses).see, event),
                [one for one in tensors if tf.is_tensor(one)],
            )
        inside = {} if is_eager else {id(outer): inner for outer, inner in loss.graph.captures}
        valued, differentiated = set(wiring.valued(node(loss))), set(wiring.differentiated(node(loss)))
        ops = {}
        for variable in (one for one in watched if one.trainable and not hasattr(one, "values")):
            entry, handle = (
                self._registry.of(variable),
                variable.handle if is_eager else inside.get(id(variable.handle)),
            )
            op = ops[entry.name] = None if handle is None else node(handle).op
            if any(entry is source for source in sources):
                entry.output = "loss" if op in valued else entry.output or "elsewhere"
            elif op in differentiated and not entry.has_gradient:
                entry.where, entry.has_gradient = entry.where or user_line(), True
                with tf.init_scope():
                    self._registry.seen([entry], [variable.numpy()])
                self._unheld.append(entry)
        self._count_regularizers(loss, node, sources, ops)

    def _count_regularizers(
        self,
        loss: tf.Tensor,
        node: Callable[[tf.Tensor], tf.Tensor],
        sources: list[Entry],
        ops: dict[str, tf.Operation],
    ) -> None:
        count, graph = wiring.times_in(node(loss)), _graph_of(loss)
        expected: dict[str, _Made] = {}
        if self._watcher.shared(Losses).sees_regularizers:
            regularized = [one for one in sources if getattr(one.variable, "regularizer", None)]
            expected = {one.regularizer_name: (one.where, one.variable, []) for one in regularized}
        for name, (where, variable, tensors) in {**expected, **self.regularizers}.items():
            if any(_graph_of(tensor) is not graph for tensor in tensors):
                self._out_of_sight.add(name)  # In a function of its own, which is traced only once.
            if name not in self._out_of_sight and any(self._registry.of(variable) is source for source in sources):
                op = ops.get(self._registry.of(variable).name)
                times = count(map(node, tensors)) or int(name in expected and wiring.has_own_way(op, node(loss)))
                self._watcher.emit_once(events.Regularizer(name, where, times))


def _graph_of(tensor: tf.Tensor) -> tf.Graph | None:
    return None if hasattr(tensor, "_numpy") else tensor.graph
