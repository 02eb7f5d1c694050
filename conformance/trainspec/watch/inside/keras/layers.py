"""Sees each call of a model, with the modes of its layers, and asks the model questions at the end."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from trainspec.watch.inside import batches, events, probes, scores, summaries
from trainspec.watch.inside.keras import backends
from trainspec.watch.inside.ledger import Entry, ledger
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.witness import witness


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.resting: list[str] = []
        self.active: list[str] = []


class _Call(NamedTuple):
    model: Any
    structure: Any
    arrays: list[np.ndarray]
    where: str


class Layers:
    """JAX lets the variables that are not trained be read only in a pass, so they are read there.

    Attributes:
        statistics: By name, a summary of each after its last pass in training mode.
        seeds: Likewise, a digest of each seed generator's state.
    """

    def __init__(self) -> None:
        self.statistics: dict[str, np.ndarray] = {}
        self.seeds: dict[str, int] = {}
        self._untrained: dict[str, list[Entry]] = {}
        self._thread = _Thread()
        self._names: dict[int, tuple[str, Any]] = {}
        self._trained: dict[str, _Call] = {}
        self._latest = ""
        self._next_tokens: dict[str, Any] = {}

    def install(self) -> None:
        # On JAX, newer versions' stateless_call goes round __call__.
        for name in ("__call__", "_dispatch_call") if backends.NAME == "jax" else ("__call__",):
            wrap(keras.layers.Layer, name)(self._call)
        for holder in (keras.layers.Dropout, keras.layers.BatchNormalization):
            wrap(holder, "call")(self._note_mode)
        for holder, name in (
            (keras.layers.Layer, "set_weights"),
            (keras.Model, "load_weights"),
            (keras.layers.Layer, "load_own_variables"),
        ):
            wrap(holder, name)(_load)
        scores.of_targets.append(self._see_targets)
        if backends.NAME != "jax":  # Its models hand their weights over while they are fitted.
            witness.closing.append(self._probe)
        else:
            remark = events.Remark("On JAX, a model is not checked for `mixing` or `causality`.")
            witness.closing.append(partial(witness.tell, remark))

    def _call(self, call: Any, _layer: Any, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if not thread.depth:
            thread.resting, thread.active = [], []
        thread.depth += 1
        try:
            output = call(_layer, *args, **kwargs)
        finally:
            thread.depth -= 1
        if not thread.depth:
            with witness.guard():
                self._see_pass(_layer, args, kwargs)
        return output

    def _note_mode(self, call: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        training = argument(args, kwargs, 1, "training")
        is_norm = hasattr(layer, "moving_mean")
        has_modes = layer.trainable if is_norm else not isinstance(layer.rate, (int, float)) or layer.rate > 0
        if has_modes and isinstance(training, (bool, type(None))):
            (self._thread.active if training else self._thread.resting).append(layer.name)
            if training and is_norm and backends.is_tappable():
                ledger.of(layer.moving_mean).is_statistic = True
        return call(layer, *args, **kwargs)

    def _see_pass(self, model: Any, args: Any, kwargs: Any) -> None:
        leaves = keras.tree.flatten(args)
        if not backends.is_tappable() or any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
            return
        where = user_line()
        if id(model) not in self._names:
            if not model.trainable_variables:
                return
            self._meet(model, where)
        name, training = self._names[id(model)][0], kwargs.get("training") is True
        modes, is_for_gradient = (training, self._thread.resting, self._thread.active), backends.will_take_gradient()
        inputs = [leaf for leaf in leaves if _is_dense(leaf)]
        unread = f"a {type(leaves[0]).__name__} that is sparse, ragged or text" if leaves and not inputs else ""
        structure = (
            keras.tree.map_structure(lambda _: 0, args)
            if len(inputs) == len(leaves) and set(kwargs) <= {"training"}
            else None
        )

        def tell(arrays: list[np.ndarray]) -> None:
            if witness.wants_pass(is_for_gradient()):
                number, rows = next(witness.numbers), batches.rows_of(arrays)
                witness.tell(
                    events.Pass(number, name, name, where, *modes, rows, witness.lap, witness.is_validating, unread)
                )
                if is_for_gradient():
                    witness.awaiting.append(number)
                    if structure is not None and witness.auditing and witness.updates < 8:
                        self._trained[name], self._latest = (
                            _Call(model, structure, list(map(np.array, arrays)), where),
                            name,
                        )

        backends.tap(tell, inputs)
        others = [one for one in self._untrained[name] if one.is_statistic or not witness.auditing]
        if others and (training or self._thread.active):
            backends.tap(partial(self._see_untrained, others), [entry.variable for entry in others])

    def _see_untrained(self, entries: list[Entry], arrays: list[np.ndarray]) -> None:
        for entry, array in zip(entries, arrays):
            if "seed_generator" in entry.name:
                self.seeds[entry.name] = summaries.digest(array)
            else:
                self.statistics[entry.name] = entry.see(array)

    def _meet(self, model: Any, where: str) -> None:
        """A model that shares weights with a known one, as a part of it does, is a way into that one."""
        entries = [ledger.of(variable) for variable in model.variables]
        name = ledger.unique(model.name)
        self._names[id(model)] = name, model
        for entry in entries:
            entry.model, entry.where = entry.model or name, entry.where or where
        weights = {id(variable) for variable in model.trainable_variables}
        untrained = (entry for entry in entries if id(entry.variable) not in weights)
        self._untrained[name] = [one for one in untrained if "moving_" in one.name or "seed_generator" in one.name]

    def _see_targets(self, target: np.ndarray) -> None:
        call = self._trained.get(self._latest)
        layout = call and probes.next_token_layout(call.arrays, target.astype(np.int64))
        if layout:
            self._next_tokens[self._latest] = call, layout

    def _probe(self) -> None:
        for name, call in self._trained.items():
            given = partial(_ask, call), call.arrays
            probes.tell(name, call.where, "rows", partial(probes.dependence_on_rows, *given, is_batch=True))
        for name, (call, layout) in self._next_tokens.items():
            given = partial(_ask, call), call.arrays
            probes.tell(name, call.where, "tokens", partial(probes.dependence_on_later_tokens, *given, *layout))


def _is_dense(value: Any) -> bool:
    is_tensor = isinstance(value, np.ndarray) or keras.ops.is_tensor(value)
    return is_tensor and not any(
        word in type(value).__name__ + str(value.dtype) for word in ("Sparse", "Ragged", "string", "object")
    )


def _load(load: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(layer, *args, **kwargs)
    with witness.guard():
        for variable in layer.weights if backends.is_tappable() else ():
            ledger.of(variable).loaded = True
    return result


def _ask(call: _Call, arrays: probes.Arrays) -> probes.Arrays:
    args = keras.tree.pack_sequence_as(call.structure, [keras.ops.convert_to_tensor(array) for array in arrays])
    outputs = [keras.ops.convert_to_numpy(one) for one in keras.tree.flatten(call.model(*args, training=False))]
    return [output for output in outputs if output.dtype.kind == "f"]
