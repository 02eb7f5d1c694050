"""What a step needs of a Keras model, a `tf.Module` or a list of variables."""

from __future__ import annotations

import collections
import contextlib
import inspect
import threading
from typing import Any, Callable, Iterable, Iterator

import tensorflow as tf

from trainlib.core._tf import as_variable, functions_traced_afresh
from trainlib.core.arguments import distinct
from trainlib.eager.replicas import batch_size_of

_LOADS = "_trainlib_loads"


class Model:
    """The layers and variables of whatever the user gave as a model.

    Attributes:
        variables: TensorFlow's, by their key in a checkpoint.
        trainable: As the model has them, which is how an optimizer wants them.
    """

    def __init__(self, model: Any) -> None:
        parts = list(_parts_of(model))
        self._layers = distinct(filter(_is_layer, parts))
        for layer in self._layers:
            if not layer.built:
                raise ValueError(f"The model {layer.name} is not built. Give it a keras.Input, or call it on a batch.")
        self.variables = keyed("model", (each for part in parts for each in getattr(part, "variables", [part])))
        self.given, self._parts = model, parts
        # These compute with copies of their variables, as Normalization does.
        self._copying = [layer for layer in self._all_layers() if hasattr(layer, "finalize_state") and layer.variables]
        self.trainable = self._trainable_now()

    def _trainable_now(self) -> list[tf.Variable]:
        owned = (each for part in self._parts for each in getattr(part, "trainable_variables", [part]))
        return distinct(each for each in owned if each.trainable)

    def check_unchanged(self) -> None:
        if list(map(id, self._trainable_now())) != list(map(id, self.trainable)):
            raise ValueError(
                "Layers have been frozen or thawed since the step was made. Make a new step and optimizer."
            )

    def finalize_state(self) -> None:
        """After a load, as Keras' own loading does."""
        for layer in self._copying:
            layer.finalize_state()
            vars(layer)[_LOADS] = vars(layer).get(_LOADS, 0) + 1

    @property
    def loads(self) -> int:
        """Changes when a trace of the model has gone stale, since it has a layer's old copies as constants."""
        return sum(vars(layer).get(_LOADS, 0) for layer in self._copying)

    def regularization_losses(self) -> list[tf.Tensor]:
        """The regularizers' and those of `add_loss`. A layer that two models share counts once."""
        layers = self._all_layers()
        weights = [*(weight for layer in layers for weight in layer.trainable_weights), *self.trainable]
        added = [loss for layer in layers for loss in layer._get_own_losses()]
        if any(_has_leaked(loss) for loss in added):
            raise ValueError(
                "A layer adds a loss, by add_loss or an activity regularizer, inside a tf.function, which that loss "
                "cannot leave. Remove the tf.function: the step compiles loss_fn itself."
            )
        return added + [
            weight.regularizer(weight) for weight in distinct(weights) if getattr(weight, "regularizer", None)
        ]

    @contextlib.contextmanager
    def in_inference(self) -> Iterator[None]:
        """Keras' layers take `training=False`, whatever they are called with."""
        layers = [layer for layer in self._all_layers() if "training" in inspect.signature(layer.call).parameters]
        with _wrapped(layers, "call", _not_training), functions_traced_afresh():
            yield

    @contextlib.contextmanager
    def owning_its_losses(self) -> Iterator[None]:
        """Each replica starts with none added, and sees only its own. Reading `losses` is an error if there are any."""
        layers = self._all_layers()
        summing = [layer for layer in layers if layer.activity_regularizer is not None and _sums_activity_losses()]
        emptied = _wrapped(layers, "_losses", lambda _: _ListOfEachThread())
        with _wrapped(layers, "_get_regularization_losses", _refusing), emptied:
            with _wrapped(summing, "activity_regularizer", _per_example), functions_traced_afresh():
                yield

    @property
    def lacks_layers(self) -> bool:
        """Whether it has a Keras layer's variable without that layer."""
        owned = {id(weight) for layer in self._layers for weight in layer.weights}
        return any("/" in getattr(part, "path", "") for part in self.trainable if id(part) not in owned)

    @property
    def computes_in_float16(self) -> bool:
        return any(layer.compute_dtype == "float16" for layer in self._all_layers())

    def _all_layers(self) -> list[tf.keras.layers.Layer]:
        return distinct(inner for layer in self._layers for inner in layer._flatten_layers())


class _ListOfEachThread(threading.local, collections.UserList):
    """Replicas are traced on threads, which take turns wherever they exchange values."""


@contextlib.contextmanager
def _wrapped(layers: list[tf.keras.layers.Layer], method: str, wrap: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.callback(_put_back, vars(layer), method, vars(layer).get(method))
            vars(layer)[method] = wrap(getattr(layer, method))
        yield


def _put_back(attributes: dict[str, Any], name: str, value: Any) -> None:
    del attributes[name]
    if value is not None:
        attributes[name] = value


def _has_leaked(loss: tf.Tensor) -> bool:
    """Whether it was made in a function that has since returned."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and getattr(loss, "graph", graph) is not graph:
        graph = getattr(graph, "outer_graph", None)
    return graph is None


def _sums_activity_losses() -> bool:
    """Over a batch, so that accumulation and replicas would change them. Keras 2 and later releases take the mean."""
    return tuple(map(int, tf.keras.__version__.split(".")[:2])) < (3, 14)


def _per_example(regularize: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    def mean(output: tf.Tensor) -> tf.Tensor:
        total = tf.convert_to_tensor(regularize(output))
        return tf.math.divide_no_nan(total, tf.cast(batch_size_of(output), total.dtype))

    return mean


def _refusing(regularize: Any) -> Callable[[], list[tf.Tensor]]:
    def refuse() -> list[tf.Tensor]:
        if regularize() or any(layer._get_own_losses() for layer in regularize.__self__._flatten_layers()):
            raise ValueError(
                "loss_fn reads the model's `losses`, as compute_loss does. Leave them out: the step adds them."
            )
        return []

    return refuse


def _not_training(call: Callable[..., Any]) -> Callable[..., Any]:
    def called(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments["training"] = False
        return call(*bound.args, **bound.kwargs)

    return called


def _is_layer(part: object) -> bool:
    return isinstance(part, tf.keras.layers.Layer)


def _is_part(part: object) -> bool:
    return _is_layer(part) or isinstance(as_variable(part), tf.Variable)


def _parts_of(model: Any) -> Iterator[Any]:
    if _is_part(model):
        yield model
    elif isinstance(model, tf.Module):
        yield from model._flatten(predicate=_is_part)  # Its own `variables` leaves out those of Keras 3's layers.
    elif isinstance(model, (list, tuple)):
        yield from (part for each in model for part in _parts_of(each))
    else:
        raise TypeError(f"model must be a Keras model, a tf.Module or a list of variables, not {model!r:.200}.")


def name_of(variable: tf.Variable) -> str:
    return str(as_variable(variable).name).rpartition(":")[0]


def keyed(folder: str, variables: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
    return {f"{folder}/{place}": variable for place, variable in enumerate(distinct(map(as_variable, variables)))}
