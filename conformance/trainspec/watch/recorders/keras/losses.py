"""Sees Keras' losses: what they are fed, and which regularization losses are made."""

from __future__ import annotations

import functools
import weakref

import keras
import numpy as np

from trainspec.watch.events import LOGITS, PROBABILITIES, LossInput
from trainspec.watch.recorders.keras.backends import NAME, Backend, Tensor
from trainspec.watch.recorders.losses import Losses
from trainspec.watch.recorders.patching import Original, argument
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.registry import Registry
from trainspec.watch.recorders.watcher import Watcher


class KerasLosses:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._backend = watcher, Backend(watcher)
        # The results of softmaxes, by id, and those among them whose input was one too.
        self._once: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._twice: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        if NAME == "jax":
            watcher.patch(keras.Model, "_compute_loss", self._computed_loss)
        if not watcher.auditing:
            return
        for name in ("categorical_crossentropy", "sparse_categorical_crossentropy", "binary_crossentropy"):
            watcher.patch(keras.src.ops, name, functools.partial(self._cross_entropy, name), keras.ops)
        if NAME == "tensorflow":
            watcher.patch(keras.layers.Layer, "_get_regularization_losses", self._regularized)
            watcher.patch(keras.layers.Layer, "add_loss", self._added_loss)
            watcher.shared(Losses).sees_regularizers = hasattr(keras.layers.Layer, "_get_regularization_losses")
        else:
            watcher.patch(keras.src.ops, "softmax", self._softmax, keras.ops)

    def _computed_loss(self, compute: Original, *args: object, **kwargs: object) -> Tensor:
        watcher, loss, where = self._watcher, compute(*args, **kwargs), user_line()

        def emit(arrays: list[np.ndarray]) -> None:
            if watcher.awaiting:
                watcher.loose_gradients.append(watcher.took_gradient(where, float(arrays[0].mean()), []))

        if self._backend.is_tappable() and not isinstance(loss, keras.KerasTensor):
            self._backend.tap(emit, [loss])
        return loss

    def _softmax(self, softmax: Original, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        result = softmax(x, *args, **kwargs)
        with self._watcher.guard():
            self._once[id(result)] = result
            if id(x) in self._once:
                self._twice[id(result)] = result
        return result

    def _cross_entropy(
        self, name: str, loss: Original, target: Tensor, output: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        watcher = self._watcher
        with watcher.guard():
            from_logits, axis = argument(args, kwargs, 0, "from_logits"), argument(args, kwargs, 1, "axis", -1)
            # On TensorFlow, Keras takes the logits back from a softmax, and the tape sees what the loss really gets.
            if self._backend.is_tappable() and axis == -1 and not (from_logits and NAME == "tensorflow"):
                classes = 0 if name == "binary_crossentropy" else output.shape[-1] or 0
                event = LossInput(user_line(), name, LOGITS if from_logits else PROBABILITIES, classes=classes)
                if id(output) in self._twice:  # As the last softmax and the loss together see it.
                    event = event._replace(expects=LOGITS, activation="softmax")
                values, losses = [output, target] if name.startswith("sparse") else [output], watcher.shared(Losses)
                # Without a gradient to come, it is a metric.
                self._backend.tap(lambda arrays: losses.see(event, arrays) if watcher.awaiting else None, values)
        return loss(target, output, *args, **kwargs)

    def _note_regularizer(self, name: str, variable: keras.Variable, tensor: Tensor) -> None:
        tapes = self._backend.tapes
        if any(tapes.open.values()) and self._backend.is_tappable() and keras.ops.is_tensor(tensor):
            tapes.regularizers.setdefault(name, (user_line(), variable, []))[2].append(tensor)

    def _regularized(self, compute: Original, layer: keras.layers.Layer) -> list[Tensor]:
        losses: list[Tensor] = compute(layer)
        with self._watcher.guard():
            for variable, loss in zip([one for one in layer.trainable_weights if one.regularizer], losses):
                self._note_regularizer(self._watcher.shared(Registry).of(variable).regularizer_name, variable, loss)
        return losses

    def _added_loss(self, add: Original, layer: keras.layers.Layer, loss: Tensor) -> object:
        with self._watcher.guard():
            for variable in layer.trainable_weights[:1]:
                for tensor in keras.tree.flatten(loss):
                    self._note_regularizer(f"the loss that {layer.name} adds", variable, tensor)
        return add(layer, loss)
