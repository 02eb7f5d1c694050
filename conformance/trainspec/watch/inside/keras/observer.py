"""Sees Keras' optimizers, losses and `fit`."""

from __future__ import annotations

import collections
import functools
import inspect
import weakref
from typing import Any, Iterator, Sequence

import keras
import numpy as np

from trainspec.watch.inside import chance, events, hyperparameters, scores, summaries
from trainspec.watch.inside.keras import backends
from trainspec.watch.inside.keras.layers import Layers
from trainspec.watch.inside.ledger import ledger, summarised, update_of
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.witness import witness

_OF_PLATEAU = ("factor", "patience", "cooldown", "min_lr", "best", "wait", "cooldown_counter")
_layers = Layers()
_names: dict[str, str] = {}
# Of the callbacks that set the learning rate, as they were when the epoch began.
_schedules: list[events.Settings] = []
_traces: collections.Counter[str] = collections.Counter()
# The results of softmaxes, by id, and those among them whose input was one too.
_once: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_twice: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def install() -> None:
    _layers.install()
    base = keras.src.optimizers.base_optimizer.BaseOptimizer
    wrap(base, "__init__")(_made)
    for holder in keras.optimizers.Optimizer.__mro__:
        if "_backend_apply_gradients" in vars(holder):
            wrap(holder, "_backend_apply_gradients")(_apply)
    for name in ("on_train_batch_begin", "on_test_batch_begin", "on_test_end", "on_epoch_begin"):
        wrap(keras.callbacks.CallbackList, name)(functools.partial(_called_back, name))
    wrap(keras.Model, "export")(witness.muted)
    if backends.NAME == "jax":
        wrap(keras.Model, "_compute_loss")(_computed_loss)
    if witness.auditing:
        for name in ("categorical_crossentropy", "sparse_categorical_crossentropy", "binary_crossentropy"):
            wrap(keras.src.ops, name, keras.ops)(functools.partial(_cross_entropy, name))
        if backends.NAME == "tensorflow":
            wrap(keras.layers.Layer, "_get_regularization_losses")(_regularized)
            wrap(keras.layers.Layer, "add_loss")(_added_loss)
            witness.sees_regularizers = hasattr(keras.layers.Layer, "_get_regularization_losses")
        else:
            wrap(keras.src.ops, "softmax", keras.ops)(_softmax)


def _made(init: Any, *args: Any, **kwargs: Any) -> None:
    init(*args, **kwargs)
    witness.has_keras_optimizer = True


def _called_back(name: str, call: Any, callbacks: Any, *args: Any, **kwargs: Any) -> Any:
    witness.is_validating = name == "on_test_batch_begin"
    if name == "on_epoch_begin":
        callbacks._trainspec_lap = events.Lap(id(callbacks), next(witness.numbers), callbacks.params.get("steps") or 0)
        if not witness.auditing:
            with witness.guard():
                _schedules[:] = _settings_of_callbacks(callbacks.callbacks, argument(args, kwargs, 0, "epoch"))
    lap = getattr(callbacks, "_trainspec_lap", None)
    witness.lap = (
        lap._replace(taken=argument(args, kwargs, 0, "batch") + 1) if lap and name == "on_train_batch_begin" else None
    )
    return call(callbacks, *args, **kwargs)


def _settings_of_callbacks(callbacks: Sequence[keras.callbacks.Callback], epoch: int) -> Iterator[events.Settings]:
    for callback in callbacks:
        owners = (type(callback).__name__,)
        if isinstance(callback, keras.callbacks.ReduceLROnPlateau):
            state = {key: getattr(callback, key) for key in _OF_PLATEAU}
            state["min_delta"] = abs(callback.min_delta)  # Keras gives it a sign at its first comparison.
            yield events.Settings(events.SCHEDULER, owners, hyperparameters.flattened(state))
        elif isinstance(callback, keras.callbacks.LearningRateScheduler):
            rate = (1.0,) if len(inspect.signature(callback.schedule).parameters) > 1 else ()
            is_wanted = witness.orders.saves or not witness.updates
            future = hyperparameters.future(lambda at: callback.schedule(at, *rate), epoch) if is_wanted else None  # noqa: B023
            yield events.Settings(events.SCHEDULER, owners, {"epoch": float(epoch)}, future)


def _settings(optimizer: keras.optimizers.Optimizer, names: Sequence[str]) -> list[events.Settings]:
    # Not by get_config, which reads the learning rate's variable, and so cannot run while a step is traced.
    values = hyperparameters.flattened({key: value for key, value in vars(optimizer).items() if key[0] != "_"})
    if optimizer.weight_decay is None:
        values["weight_decay"] = 0.0
    found = [events.Settings(events.OPTIMIZER, tuple(names), values)]
    schedule = optimizer._learning_rate
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        found.append(
            events.Settings(events.SCHEDULER, (type(schedule).__name__,), hyperparameters.flattened(vars(schedule)))
        )
    return found


def _computed_loss(compute: Any, *args: Any, **kwargs: Any) -> Any:
    loss, where = compute(*args, **kwargs), user_line()

    def tell(arrays: list[np.ndarray]) -> None:
        passes, witness.awaiting = witness.awaiting, []
        if passes:
            witness.loose_gradients.append(witness.took_gradient(where, float(arrays[0].mean()), passes))

    if backends.is_tappable() and not isinstance(loss, keras.KerasTensor):
        backends.tap(tell, [loss])
    return loss


def _apply(apply: Any, optimizer: Any, gradients: Any, variables: Any) -> Any:
    if getattr(optimizer, "_trainspec_busy", False) or not backends.is_tappable():
        return apply(optimizer, gradients, variables)
    after = None
    with witness.guard():
        after = _before_update(optimizer, list(gradients), list(variables))
    object.__setattr__(optimizer, "_trainspec_busy", True)
    try:
        return apply(optimizer, gradients, variables)
    finally:
        object.__setattr__(optimizer, "_trainspec_busy", False)
        if after:
            with witness.guard():
                after()


def _before_update(optimizer: Any, gradients: list[Any], variables: list[Any]) -> Any:
    """Returns what to call after it."""
    entries, where = [ledger.of(variable) for variable in variables], user_line()
    pending: list[events.Update] = []
    # One that is made anew for the same variables keeps its name.
    name = _names[entries[0].name] = _names.get(entries[0].name) or ledger.unique(type(optimizer).__name__)
    for entry in map(ledger.of, optimizer._trainable_variables):
        entry.optimizer = entry.optimizer or name
    is_traced = backends.NAME == "tensorflow" and not backends.tensorflow("taps").tf.executing_eagerly()
    _traces[name] += is_traced
    sizes = [int(np.prod(variable.shape)) for variable in variables]
    is_shortened = is_traced and witness.auditing and all(sizes)

    def shortened(values: list[Any]) -> list[Any]:
        return list(map(backends.tensorflow("taps").summary, values, sizes)) if is_shortened else values

    def by_name(arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(names, map(np.array, arrays))) if is_shortened else summarised(names, arrays)

    names = [entry.name for entry in entries]
    slots = [] if witness.auditing else [one for one in optimizer.variables if one.name != "learning_rate"]
    counter = getattr(optimizer, "_iterations", None)
    settings = [] if witness.auditing else _settings(optimizer, names)
    groups = [
        [optimizer.learning_rate, optimizer.iterations if counter is None else counter],
        shortened(gradients),
        [] if witness.auditing else variables,
        slots,
    ]

    def before(arrays: list[np.ndarray]) -> None:
        given = iter(arrays)
        (rate, count), graded, weights, state = ([next(given) for _ in group] for group in groups)
        fields: dict[str, Any] = {
            "before": summarised(names, weights),
            "state": summarised((one.path for one in slots), state),
        }
        fields["chance"] = {} if witness.auditing else chance.states()
        fields["settings"] = [*settings, *_schedules]
        for entry in entries:
            entry.has_gradient = True
        update = update_of(name, where, entries, gradients=by_name(graded), rates=[float(rate)], **fields)
        pending[:] = [update._replace(count=int(count) + 1, graph_size=_traces[name])]

    def after(arrays: list[np.ndarray]) -> None:
        update, seeds = pending.pop(), np.array(list(_layers.seeds.values()))
        drawn = {**update.chance, **({"Keras' seed generators": summaries.digest(seeds)} if seeds.size else {})}
        buffers = {} if witness.auditing else dict(_layers.statistics)
        weights = by_name(arrays)
        for entry in entries:
            entry.note(weights[entry.name], from_graph=is_shortened)
        witness.updated(update._replace(weights=weights, buffers=buffers, chance=drawn))

    def tap_after() -> None:
        backends.tap(after, shortened(variables))
        for variable in variables if witness.orders.nudge else ():
            dtype = keras.backend.standardize_dtype(variable.dtype)
            factors = summaries.nudges(variable.shape, dtype, witness.orders.nudge)
            variable.assign(keras.ops.multiply(variable, keras.ops.convert_to_tensor(factors, dtype)))

    backends.tap(before, [value for group in groups for value in group])
    groups = [[None] * len(group) for group in groups]  # The tensors of an eager step must not be kept.
    return tap_after


def _softmax(softmax: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    result = softmax(x, *args, **kwargs)
    with witness.guard():
        _once[id(result)] = result
        if id(x) in _once:
            _twice[id(result)] = result
    return result


def _cross_entropy(name: str, function: Any, target: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    with witness.guard():
        from_logits, axis = argument(args, kwargs, 0, "from_logits"), argument(args, kwargs, 1, "axis", -1)
        # On TensorFlow, Keras takes the logits back from a softmax, and the tape sees what the loss really gets.
        if backends.is_tappable() and axis == -1 and not (from_logits and backends.NAME == "tensorflow"):
            classes = 0 if name == "binary_crossentropy" else output.shape[-1] or 0
            expects = events.LOGITS if from_logits else events.PROBABILITIES
            scored = events.Scored(user_line(), name, expects, classes=classes)
            if id(output) in _twice:  # As the last softmax and the loss together see it.
                scored = scored._replace(expects=events.LOGITS, squashed="softmax")
            values = [output, target] if name.startswith("sparse") else [output]
            # Without a gradient to come, it is a metric.
            backends.tap(lambda arrays: scores.tell(scored, arrays) if witness.awaiting else None, values)
    return function(target, output, *args, **kwargs)


def _note_penalty(name: str, variable: Any, tensor: Any) -> None:
    tapes = backends.tensorflow("tapes").tapes
    if any(tapes.open.values()) and backends.is_tappable() and keras.ops.is_tensor(tensor):
        tapes.penalties.setdefault(name, (user_line(), variable, []))[2].append(tensor)


def _regularized(compute: Any, layer: Any) -> Any:
    penalties = compute(layer)
    with witness.guard():
        for variable, penalty in zip([one for one in layer.trainable_weights if one.regularizer], penalties):
            _note_penalty(scores.penalty_name(ledger.of(variable)), variable, penalty)
    return penalties


def _added_loss(add: Any, layer: Any, loss: Any) -> Any:
    with witness.guard():
        for variable in layer.trainable_weights[:1]:
            for tensor in keras.tree.flatten(loss):
                _note_penalty(f"the loss that {layer.name} adds", variable, tensor)
    return add(layer, loss)
