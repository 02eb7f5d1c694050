"""Sees a session's runs. It adds fetches and never an op, since an op's seed comes from its number in the graph."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.client import session as client
from tensorflow.python.ops import gradients_util

from trainspec.watch.inside import batches, chance, events, scores, summaries
from trainspec.watch.inside.hyperparameters import flattened
from trainspec.watch.inside.ledger import ledger, seen, summarised, update_of
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.tf import wiring
from trainspec.watch.inside.tf.plans import MODEL, Applied, Plan, Taken, entry_at, entry_of
from trainspec.watch.inside.witness import witness

_taken: weakref.WeakKeyDictionary[Any, list[Taken]] = weakref.WeakKeyDictionary()
_applied: list[Applied] = []
_by_hand: dict[Any, str] = {}
_run = client.BaseSession.run


def install() -> None:
    wrap(gradients_util, "_GradientsHelper")(_gradients)
    wrap(tf.GradientTape, "gradient")(
        lambda gradient, tape, *args, **kwargs: _gradients(functools.partial(gradient, tape), *args, **kwargs)
    )
    wrap(tf.train.Optimizer, "apply_gradients")(_apply)
    wrap(client.BaseSession, "run")(_watched_run)
    wrap(client.BaseSession, "make_callable")(_callable)
    wrap(client.BaseSession, "_make_callable_from_options")(_prepared)


def _gradients(gradients: Any, *args: Any, **kwargs: Any) -> Any:
    result = gradients(*args, **kwargs)
    if not tf.executing_eagerly() and not tf.get_default_graph().building_function:
        with witness.guard():
            loss = tf.nest.flatten(argument(args, kwargs, 0, "target"))[0]
            pairs = zip(tf.nest.flatten(argument(args, kwargs, 1, "sources")), tf.nest.flatten(result))
            found = {
                wiring.variable_op(one): (entry_of(one), g)[1]
                for one, g in pairs
                if wiring.variable_op(one).type.startswith("Var")
            }
            if found:
                _taken.setdefault(loss.graph, []).append(Taken(loss, found, user_line()))
    return result


def _apply(apply: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
    pairs = list(grads_and_vars)
    result = apply(optimizer, pairs, *args, **kwargs)
    if not tf.executing_eagerly() and not hasattr(
        pairs[0][1].handle if hasattr(pairs[0][1], "handle") else None, "_numpy"
    ):
        with witness.guard():
            variables = [wiring.variable_op(variable) for _, variable in pairs]
            # One that is made anew for the same variables keeps its name.
            known = next((one.name for one in _applied if one.variables == variables), None)
            rate = getattr(optimizer, "_lr", getattr(optimizer, "_learning_rate", None))
            name = known or ledger.unique(type(optimizer).__name__)
            given = {
                key.lstrip("_"): value for key, value in vars(optimizer).items() if isinstance(value, (int, float))
            }
            values = flattened({key: value for key, value in given.items() if key not in ("lr", "learning_rate")})
            _applied.append(Applied(name, user_line(), variables, rate, getattr(result, "op", result), values))
    return result


def _callable(make: Any, session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False) -> Any:
    make(session, fetches, feed_list, accept_options)
    return lambda *values, **options: session.run(fetches, dict(zip(feed_list or (), values)), **options)


def _prepared(make: Any, session: Any, options: Any) -> Any:
    if options.tensor_connection or not _taken.get(session.graph):
        return make(session, options)
    fetches, feeds = [list(options.fetch), list(options.target)], list(options.feed)
    run_options = options.run_options if options.HasField("run_options") else None
    return lambda *values, **more: session.run(fetches, dict(zip(feeds, values)), run_options, **more)[0]


@functools.lru_cache(maxsize=64)
def _plan(graph: Any, fetched: tuple[str, ...], fed: tuple[str, ...]) -> _Watch:
    elements = [[graph.as_graph_element(name) for name in names] for names in (fetched, fed)]
    return _Watch(graph, *elements)


def _watched_run(run: Any, session: Any, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
    graph, watch = session.graph, None
    if _taken.get(graph) and not witness.is_over:
        with witness.guard():
            try:
                fetched = tuple(
                    graph.as_graph_element(one).name for one in client._FetchMapper.for_fetch(fetches).unique_fetches()
                )
                fed = {
                    graph.as_graph_element(key).name: value
                    for key, value in (feed_dict or {}).items()
                    if isinstance(key, (str, tf.Tensor))
                }
            except (TypeError, ValueError, KeyError):
                return run(session, fetches, feed_dict, *args, **kwargs)  # It will say what is wrong.
            watch = _plan(graph, fetched, tuple(fed))
            before = watch.look(session)
    if not watch or not (watch.runs_model or watch.updates):
        return run(session, fetches, feed_dict, *args, **kwargs)
    extras = {name: tensor for name, tensor in watch.extras.items() if name not in fed}
    result, values = run(session, [fetches, extras], feed_dict, *args, **kwargs)
    with witness.guard():
        watch.tell(session, {**fed, **values}, before)
    return result


class _Watch(Plan):
    """Attributes:
    updates: The optimizers' calls that the run makes, with the variables that it writes.
    extras: By name, what is fetched as well.
    """

    def __init__(self, graph: Any, fetched: list[Any], fed: list[Any]) -> None:
        super().__init__(graph, fetched, fed, _taken[graph])
        self._sites = [site for one in self.taken for site in wiring.sites(one.loss)] if witness.auditing else []
        self.updates = list(self._updates())
        self._gradients = {
            op: g
            for one in self.taken
            for op, g in one.gradients.items()
            if g is not None and self.comes_free(getattr(g, "values", g))
        }
        wanted = [*self.inputs, *(one.loss for one in self.taken), *(one.rate for one in self.updates)]
        wanted += [*(tensor for site in self._sites for tensor in site[1:]), *(one.tensor for one in self.switches)]
        self.extras = {tensor.name: tensor for tensor in wanted if self.comes_free(tensor)}
        self.extras.update((f"gradient {op.name}", gradient) for op, gradient in self._gradients.items())
        self._step = tf.train.get_global_step(graph)
        self._statistics = (
            [op for op in self.variables if "moving_" in op.name and self._is_to_be_updated(op)] if self.updates else []
        )
        self._others: list[Any] = []
        self._times: collections.Counter[str] = collections.Counter()
        for one in self.taken if witness.auditing else ():
            self._note_wiring(one)
        if not self.updates:
            is_restoring = any(op.type.startswith("Restore") for op in self.ops)
            for op in self.written & set(self.variables):
                entry_at(op).loaded |= is_restoring or self.variables[op].initializer not in self.ops

    def _updates(self) -> Any:
        graded = {op for one in _taken[self._graph] for op, gradient in one.gradients.items() if gradient is not None}
        left = self.written & graded
        for one in _applied:
            if left.intersection(one.variables) and (one.op in self.ops or one.op.graph is not self._graph):
                yield one
                left -= set(one.variables)
        left = {op for op in left if self.taken}
        if left:
            variables = sorted(left, key=lambda op: op._id)
            name = _by_hand.setdefault(variables[0], "") or ledger.unique(events.BY_HAND)
            _by_hand[variables[0]] = name
            yield Applied(name, self.taken[0].where, variables, None, None)

    def _is_to_be_updated(self, op: Any) -> bool:
        updates = [
            getattr(one, "op", one) for one in self._graph.get_collection(tf.GraphKeys.UPDATE_OPS) if not callable(one)
        ]
        users = wiring.upstream(updates, lambda one: one in self.ops)
        return op in users and any(one in self.ops and one is not op and one.type != "Const" for one in users)

    def _note_wiring(self, taken: Taken) -> None:
        valued, differentiated = set(wiring.valued(taken.loss)), set(wiring.differentiated(taken.loss))
        for op in self.trainable:
            entry = entry_at(op)
            entry.fate = "loss" if op in valued and op in taken.gradients else entry.fate
            entry.has_gradient |= taken.gradients[op] is not None if op in taken.gradients else op in differentiated
            self._others += [op] if op in differentiated and op not in taken.gradients else []
        for penalty in wiring.collected_penalties(taken.loss, taken.gradients):
            witness.tell_once(penalty)

    def _read(self, session: Any, ops: list[Any], *more: Any) -> list[Any]:
        values: list[Any] = _run(session, [*(entry_at(op).variable for op in ops), *more]) if ops or more else []
        return values

    def look(self, session: Any) -> dict[str, Any]:
        """The fields of an update that are of the time before it."""
        if witness.auditing or not self.updates:
            return {}
        weights = [op for one in self.updates for op in one.variables]
        others = [op for op in self.variables if op in self.written and op not in self.trainable]
        parts = {
            "before": weights,
            "state": [op for op in others if "moving_" not in op.name],
            "buffers": [op for op in others if "moving_" in op.name],
        }
        found = {
            field: summarised((entry_at(op).name for op in ops), self._read(session, ops))
            for field, ops in parts.items()
        }
        return {**found, "chance": chance.states()}

    def tell(self, session: Any, values: dict[str, Any], before: dict[str, Any]) -> None:
        passes = self._tell_pass(values) if self.runs_model and witness.wants_pass(bool(self.taken)) else []
        for scored, *tensors in self._sites:
            arrays = [values.get(tensor.name) for tensor in tensors if tensor is not None]
            scores.tell(scored, [] if any(array is None for array in arrays) else list(map(np.asarray, arrays)))
        for one in self.taken:
            loss = values.get(one.loss.name)
            number = witness.took_gradient(one.where, None if loss is None else float(np.mean(loss)), passes)
            for op in one.gradients:
                entry_at(op).sources.append(number)
        for one in self.updates:
            self._tell_update(session, one, values, before)

    def _tell_pass(self, values: dict[str, Any]) -> list[int]:
        inputs = [np.asarray(values[tensor.name]) for tensor in self.inputs if tensor.name in values]
        # Validation may be fed without its labels.
        rows = batches.rows_of(inputs[:1] if witness.auditing else inputs)
        known = [one for one in self.switches if one.tensor is None or one.tensor.name in values]
        active = [one.name for one in known if one.tensor is None or not np.all(values[one.tensor.name] == one.off)]
        resting = [one.name for one in known if one.is_by_mode and one.name not in active]
        number = next(witness.numbers)
        witness.tell(events.Pass(number, MODEL, MODEL, user_line(), bool(active), resting, active, rows, None, False))
        return [number]

    def _tell_update(self, session: Any, applied: Applied, values: dict[str, Any], before: dict[str, Any]) -> None:
        entries = [entry_at(op) for op in applied.variables]
        self._times[applied.name] += 1
        # A frozen backbone is large, and need not be read each time.
        others = [*self._statistics, *(self._others if self._times[applied.name] % 8 == 1 else ())]
        read = self._read(session, [*applied.variables, *others], *([] if self._step is None else [self._step]))
        seen(map(entry_at, others), read[len(entries) :])
        for op in self._statistics:
            entry_at(op).is_statistic = True
        gradients = {
            entry.name: _dense(values[f"gradient {op.name}"])
            for op, entry in zip(applied.variables, entries)
            if op in self._gradients
        }
        rate = values.get(applied.rate.name) if isinstance(applied.rate, tf.Tensor) else applied.rate
        if isinstance(rate, tf.Variable):
            rate = _run(session, rate)
        update = update_of(
            applied.name,
            applied.where,
            entries,
            gradients=summarised(gradients, gradients.values()),
            rates=[float(rate)] if isinstance(rate, (int, float, np.number, np.ndarray)) else [],
            count=None if self._step is None else int(read[-1]),
            graph_size=self._graph.version,
            settings=[events.Settings(events.OPTIMIZER, [entry.name for entry in entries], applied.hyperparameters)],
            **before,
        )
        update = update._replace(weights=seen(entries, read))
        for op, value in zip(applied.variables, read) if witness.orders.nudge else ():
            if op in self.variables:
                nudged = value * summaries.nudges(value.shape, str(value.dtype), witness.orders.nudge)
                _run(session, self.variables[op].initializer, {self.variables[op].initializer.inputs[1]: nudged})
        witness.updated(update)


def _dense(gradient: Any) -> Any:
    if not hasattr(gradient, "indices"):
        return gradient
    dense = np.zeros(gradient.dense_shape, gradient.values.dtype)
    np.add.at(dense, gradient.indices, gradient.values)
    return dense
