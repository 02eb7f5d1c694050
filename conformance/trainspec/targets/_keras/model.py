"""A scenario's model in Keras, which reports each batch, from inside any backend's compiled step."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable, ContextManager, Dict, Iterator, Mapping, Optional

import keras
import numpy as np

from trainspec import Batch, BatchNorm, Dense, Dropout, Embedding, Scenario, Unsupported
from trainspec.harness import devices
from trainspec_fixtures.problems import Arrays, Layer, Problem

BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf

    from trainspec.harness.strategies import mirrored

Weights = Dict[str, keras.Variable]
# It gets the replica's index, and the batch that this has run.
Listener = Callable[[int, Batch], None]


@contextlib.contextmanager
def placed(scenario: Scenario) -> Iterator[ContextManager[object]]:
    """Yields the scope to build in."""
    if scenario.replicas > 1:
        yield mirrored(scenario.replicas).scope()
        return
    # Beside a user's own tests the GPU is not hidden, and each backend would take it.
    name = devices.TENSORFLOW_NAMES[scenario.device].lower() if BACKEND == "tensorflow" else scenario.device
    with keras.device(name) if BACKEND == "tensorflow" or name == devices.CPU else contextlib.nullcontext():
        yield contextlib.nullcontext()


def columns_of(table: Arrays) -> tuple[Arrays | np.ndarray, ...]:
    inputs: Arrays = {key: table[key] for key in ("row", "inputs", "norm_mask") if key in table}
    return (inputs, table["labels"], table["mask"]) if "mask" in table else (inputs, table["labels"])


def augmented(examples: tf.data.Dataset) -> tf.data.Dataset:
    """With "noise" from a random op that has no seed of its own, as in TensorFlow's guides to augmentation."""
    return examples.map(lambda inputs, *rest: ({**inputs, "noise": tf.random.uniform([])}, *rest))


def _call_on_the_host(listener: Callable[..., None], *tensors: keras.KerasTensor) -> None:
    if BACKEND == "tensorflow":
        replica = getattr(tf.distribute.get_replica_context(), "replica_id_in_sync_group", 0)
        tf.numpy_function(listener, [replica, *tensors], [])
    elif BACKEND == "jax":
        import jax

        jax.debug.callback(listener, 0, *tensors, ordered=True)
    elif tensors[0].device.type != "meta":
        listener(0, *map(keras.ops.convert_to_numpy, tensors))


class Network(keras.Model):
    """Takes a dict of the table's columns, or the inputs alone. If `listener` is set, each call reports to it.

    If it is `deferred`, Keras builds it at its first call. Its layers then have their initial values and `trainable`
    from their constructors, and their dtype from the global policy.
    """

    def __init__(self, scenario: Scenario, prefix: str = "", deferred: bool = False) -> None:
        super().__init__(dtype=None if deferred else scenario.dtype)
        problem = scenario.problem.part(prefix)
        made = {}
        for layer in problem.layers[::-1]:
            options = _constructed(scenario, layer) if deferred else _to_assign(scenario, layer)
            made[layer.name] = _layer(scenario, layer, layer is problem.layers[0], options)
        self.deferred = deferred
        for layer in problem.declared:
            setattr(self, f"{layer.name}_layer", made[layer.name])
        self._declared, self._applied = (tuple(each.name for each in own) for own in (problem.declared, problem.layers))
        self.listener: Listener | None = None
        if not deferred:
            self._assign(scenario, problem)

    def _assign(self, scenario: Scenario, problem: Problem) -> None:
        width = None
        for layer, built in zip(problem.layers, self.stack):
            shape = problem.initial.get(f"{layer.name}/kernel", problem.initial.get(f"{layer.name}/gamma", ()))
            width = len(shape) or width
            if not built.built:
                built.build((*[None] * max(1, problem.batch(1)["inputs"].ndim - 1), width))
        self.built = True
        for name, weight in self.named().items():
            weight.assign(problem.initial[name])
        for layer in self.stack:
            own = {name: weight for name, weight in self.named().items() if name.startswith(f"{layer.name}/")}
            frozen = [weight for name, weight in own.items() if weight.trainable and name not in scenario.trained]
            if own and not any(name in scenario.trained for name in own):
                layer.trainable = False
            else:
                for weight in frozen:
                    weight.trainable = False

    def get_config(self) -> dict[str, object]:
        """See `loaded`."""
        return {}

    @property
    def stack(self) -> Iterator[keras.Layer]:
        """The layers as they are applied. Keras would save a list of them by position, in place of the attributes."""
        return (getattr(self, f"{name}_layer") for name in self._applied)

    def named(self) -> Weights:
        """The weights, by the problem's names, in the order of their layers' declaration."""
        weights = ((name, weight) for name in self._declared for weight in getattr(self, f"{name}_layer").weights)
        named = {f"{layer}/{weight.name.replace('embeddings', 'table')}": weight for layer, weight in weights}
        return {name: weight for name, weight in named.items() if "seed_generator" not in name}

    def call(
        self, columns: dict[str, keras.KerasTensor] | keras.KerasTensor, training: bool = False
    ) -> keras.KerasTensor:
        columns = columns if isinstance(columns, dict) else {"inputs": columns}
        x, sampled = columns["inputs"], {"noise": columns["noise"]} if "noise" in columns else {}
        for layer in self.stack:
            masks = isinstance(layer, keras.layers.BatchNormalization) and "norm_mask" in columns
            # Keras hands `training` on to the layers.
            x = layer(x, mask=columns["norm_mask"] > 0) if masks else layer(x)
            # A new tensor, or the mask would travel on to the loss.
            x = x * 1 if masks else x
            if isinstance(layer, keras.layers.Dropout):
                sampled["dropped"] = x
        listener, names = self.listener, list(sampled)
        if listener is None:
            return x

        def listen(replica: int, ids: np.ndarray, *values: np.ndarray) -> None:
            found = dict(zip(names, map(np.asarray, values)))
            kept = found["dropped"] != 0 if "dropped" in found else None
            noise = found["noise"].tolist() if "noise" in found else None
            listener(int(replica), Batch(np.asarray(ids).tolist(), training, kept, noise))

        _call_on_the_host(listen, columns["row"], *sampled.values())
        return x


def loaded(scenario: Scenario, path: Path, deferred: bool = False) -> Network:
    """The model of a .keras file. The scenario gives its layers, and Keras all the rest."""

    class OfTheScenario(Network):
        @classmethod
        def from_config(cls, config: dict[str, object]) -> Network:
            return Network(scenario, deferred=deferred)

    return keras.saving.load_model(path, {Network.__name__: OfTheScenario})


def _to_assign(scenario: Scenario, layer: Layer) -> dict[str, object]:
    """The options of a layer whose weights are assigned once it is built."""
    # Zeros, because deterministic kernels refuse random initial values that have no seed.
    random = {Dense: "kernel_initializer", Embedding: "embeddings_initializer"}.get(type(layer))
    return {"dtype": scenario.dtype, **({random: "zeros"} if random else {})}


def _constructed(scenario: Scenario, layer: Layer) -> dict[str, object]:
    """The options of a layer that nothing touches after its constructor."""
    problem = scenario.problem
    own = [name for name in problem.initial if name.startswith(f"{layer.name}/")]
    options: dict[str, object] = {}
    for name in own:
        part = name.partition("/")[2].replace("table", "embeddings")
        options[f"{part}_initializer"] = keras.initializers.Constant(problem.initial[name])
    is_trained = {name in scenario.trained for name in own if name in problem.trainable}
    if len(is_trained) > 1:
        raise Unsupported("constructor that freezes part of a layer")
    return {**options, "trainable": False} if is_trained == {False} else options


def _layer(scenario: Scenario, layer: Layer, is_first: bool, options: dict[str, object]) -> keras.Layer:
    initial, common = scenario.problem.initial, {"name": layer.name, **options}
    if isinstance(layer, BatchNorm):
        return keras.layers.BatchNormalization(momentum=layer.decay, epsilon=layer.epsilon, **common)
    if isinstance(layer, Dropout):
        return keras.layers.Dropout(layer.rate, **common)
    if not isinstance(layer, Dense):
        if f"{layer.name}/table" in scenario.non_negative:
            common["embeddings_constraint"] = keras.constraints.NonNeg()
        return keras.layers.Embedding(*initial[f"{layer.name}/table"].shape, **common)
    for part in ("kernel", "bias"):
        if f"{layer.name}/{part}" in scenario.non_negative:
            common[f"{part}_constraint"] = keras.constraints.NonNeg()
    if scenario.weight_penalty:
        common["kernel_regularizer"] = keras.regularizers.L2(scenario.weight_penalty)
    if scenario.activity_penalty and is_first:
        common["activity_regularizer"] = keras.regularizers.L2(scenario.activity_penalty)
    units = len(initial[f"{layer.name}/bias"])
    return keras.layers.Dense(units, "tanh" if layer.tanh else None, **common)


def loss_for(scenario: Scenario) -> keras.Loss:
    is_binary = scenario.problem.loss == "sigmoid"
    kind = keras.losses.BinaryCrossentropy if is_binary else keras.losses.SparseCategoricalCrossentropy
    options = {"dtype": "float64"} if scenario.dtype == "float64" else {}
    if scenario.problem.loss == "sequence":
        options["reduction"] = "mean_with_sample_weight"
    return kind(from_logits=True, **options)


def values_of(weights: Weights) -> dict[str, np.ndarray]:
    return {name: np.array(keras.ops.convert_to_numpy(weight), np.float64) for name, weight in weights.items()}


def copies_of(weights: Weights) -> list[Arrays]:
    """Each replica's own."""
    copies = {name: getattr(weight.value, "values", None) for name, weight in weights.items()}
    if not all(isinstance(each, tuple) for each in copies.values()):
        return [values_of(weights)]
    return [{name: copy.numpy() for name, copy in zip(copies, own)} for own in zip(*copies.values())]


def device_of(weights: Weights) -> str:
    return devices.kind_of(getattr(weight.value, "device", "") for weight in weights.values())
