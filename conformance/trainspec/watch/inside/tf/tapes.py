"""Sees the gradients that a tape takes of variables, and the updates that no Keras optimizer makes of them."""

from __future__ import annotations

import functools
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from trainspec.watch.inside import chance, events, scores
from trainspec.watch.inside.ledger import Entry, ledger, seen, summarised, update_of
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.tf import wiring
from trainspec.watch.inside.tf.eager_ops import EagerOps
from trainspec.watch.inside.tf.taps import is_tappable, tap
from trainspec.watch.inside.witness import witness

_MOST_INSPECTIONS = 8


class Tapes:
    """Attributes:
    open: How many are recording, by whether they were opened eagerly.
    penalties: Those that Keras has made under the tapes: by name, the place, a variable of the layer, and the tensors.
    """

    def __init__(self) -> None:
        self.open = {True: 0, False: 0}
        self.penalties: dict[str, tuple[str, Any, list[Any]]] = {}
        self._out_of_sight: set[str] = set()
        self._eager = EagerOps()
        self._inspections = 0
        self._by_hand: dict[tuple[str, ...], events.Update] = {}
        self._unheld: list[Entry] = []

    def install(self) -> None:
        wrap(tf.GradientTape, "_push_tape")(self._push)
        wrap(tf.GradientTape, "_pop_tape")(self._pop)
        wrap(tf.GradientTape, "gradient")(self._gradient)
        witness.closing.insert(0, lambda: seen(self._unheld, (entry.variable.numpy() for entry in self._unheld)))

    def _push(self, push: Any, tape: Any) -> None:
        push(tape)
        is_eager = tf.executing_eagerly()
        if not any(self.open.values()):
            self._eager.switch(False)
            self._eager, self.penalties = EagerOps(), {}
            is_due = witness.is_inspected and self._inspections < _MOST_INSPECTIONS
            self._eager.switch(is_eager and is_due and witness.auditing and is_tappable())
        tape._trainspec_eager = is_eager
        self.open[is_eager] += 1

    def _pop(self, pop: Any, tape: Any) -> None:
        pop(tape)
        self.open[tape._trainspec_eager] -= 1
        if not self.open[True]:
            self._eager.switch(False)

    def _gradient(self, gradient: Any, tape: Any, *args: Any, **kwargs: Any) -> Any:
        watched = tape.watched_variables() if tape._tape is not None else ()
        result = gradient(tape, *args, **kwargs)
        with witness.guard():
            sources = tf.nest.flatten(argument(args, kwargs, 1, "sources"))
            pairs = [pair for pair in zip(sources, tf.nest.flatten(result)) if hasattr(pair[0], "assign")]
            losses = [one for one in tf.nest.flatten(argument(args, kwargs, 0, "target")) if one is not None]
            if pairs and is_tappable() and not witness.is_over:
                self._see(losses, [(ledger.of(variable), value) for variable, value in pairs], watched)
        return result

    def _see(self, losses: list[Any], pairs: list[tuple[Entry, Any]], watched: Any) -> None:
        where, graded = user_line(), [(entry, value) for entry, value in pairs if value is not None]
        entries = [entry for entry, _ in graded]
        # It shows only now, when its first step has been taken.
        is_new = witness.updates and any(not entry.has_gradient for entry in entries)
        if is_new and witness.inspect_new_model(delay=1):
            self._inspections = 0
        for entry, value in pairs:
            entry.where, entry.has_gradient = entry.where or where, entry.has_gradient or value is not None
        if witness.auditing and len(losses) == 1 and (self._eager or not tf.executing_eagerly()):
            with witness.guard():
                self._inspect(losses[0], [entry for entry, _ in pairs], watched)
        is_by_hand = not witness.has_keras_optimizer
        more = [*(value for _, value in graded), *(entry.variable for entry in entries)] if is_by_hand else []

        def taken(arrays: list[np.ndarray]) -> None:
            passes, witness.awaiting = witness.awaiting, []
            if is_by_hand:
                self._notice_update_by_hand(entries, arrays[1 + len(entries) :])
            number = witness.took_gradient(where, float(arrays[0].astype(float).mean()), passes)
            for entry in entries:
                entry.sources.append(number)
            if is_by_hand:
                self._await_update_by_hand(entries, where, arrays[1:])

        tap(taken, [losses[0], *more])

    def _await_update_by_hand(self, entries: list[Entry], where: str, arrays: list[np.ndarray]) -> None:
        names = tuple(entry.name for entry in entries)
        optimizer = entries[0].optimizer or ledger.unique(events.BY_HAND)
        fields = {
            "before": seen(entries, arrays[len(entries) :]),
            "chance": {} if witness.auditing else chance.states(),
        }
        self._by_hand[names] = update_of(optimizer, where, entries, gradients=summarised(names, arrays), **fields)

    def _notice_update_by_hand(self, entries: list[Entry], values: list[np.ndarray]) -> None:
        update = self._by_hand.pop(tuple(entry.name for entry in entries), None)
        weights = seen(entries, values) if update else {}
        if update and any(not np.array_equal(value, update.before[name]) for name, value in weights.items()):
            witness.updated(update._replace(weights=weights))

    def _inspect(self, loss: Any, sources: list[Entry], watched: Any) -> None:
        self._inspections += 1
        is_eager = tf.executing_eagerly()
        node: Callable[[Any], Any] = self._eager.value if is_eager else lambda tensor: tensor
        for scored, *nodes in wiring.sites(node(loss)):
            tensors = [getattr(one, "tensor", one) for one in nodes if one is not None]
            tap(functools.partial(scores.tell, scored), [one for one in tensors if tf.is_tensor(one)])
        inside = {} if is_eager else {id(outer): inner for outer, inner in loss.graph.captures}
        valued, differentiated = set(wiring.valued(node(loss))), set(wiring.differentiated(node(loss)))
        ops = {}
        for variable in (one for one in watched if one.trainable and not hasattr(one, "values")):
            entry, handle = ledger.of(variable), variable.handle if is_eager else inside.get(id(variable.handle))
            op = ops[entry.name] = None if handle is None else node(handle).op
            if any(entry is source for source in sources):
                entry.fate = "loss" if op in valued else entry.fate or "elsewhere"
            elif op in differentiated and not entry.has_gradient:
                entry.where, entry.has_gradient = entry.where or user_line(), True
                with tf.init_scope():
                    entry.see(variable.numpy())
                self._unheld.append(entry)
        self._count_penalties(loss, node, sources, ops)

    def _count_penalties(
        self, loss: Any, node: Callable[[Any], Any], sources: list[Entry], ops: dict[str, Any]
    ) -> None:
        count, graph = wiring.times_in(node(loss)), _graph_of(loss)
        regularized = [
            one for one in sources if witness.sees_regularizers and getattr(one.variable, "regularizer", None)
        ]
        expected: dict[str, Any] = {scores.penalty_name(one): (one.where, one.variable, []) for one in regularized}
        for name, (where, variable, tensors) in {**expected, **self.penalties}.items():
            if any(_graph_of(tensor) is not graph for tensor in tensors):
                self._out_of_sight.add(name)  # In a function of its own, which is traced only once.
            if name not in self._out_of_sight and any(ledger.of(variable) is source for source in sources):
                op = ops.get(ledger.of(variable).name)
                times = count(map(node, tensors)) or int(name in expected and wiring.has_own_way(op, node(loss)))
                witness.tell_once(events.Penalty(name, where, times))


def _graph_of(tensor: Any) -> Any:
    return None if hasattr(tensor, "_numpy") else tensor.graph


tapes = Tapes()
