"""What differs between Keras' backends: how to get at a tensor's values, and whether a gradient will be taken."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Callable, Sequence

import keras
import numpy as np

from trainspec.watch.recorders.registry import Registry
from trainspec.watch.recorders.watcher import Watcher

if TYPE_CHECKING:
    from trainspec.watch.recorders.tf.tapes import Tapes

NAME = keras.backend.backend()
# Of whichever backend Keras runs on.
Tensor = Any


class Backend:
    """The base of the recorder's parts."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher, self.registry = watcher, watcher.shared(Registry)

    @property
    def tapes(self) -> Tapes:
        """Imported late, as Keras and TensorFlow import each other."""
        from trainspec.watch.recorders.tf.tapes import Tapes

        return self.watcher.shared(Tapes)

    def is_tappable(self) -> bool:
        is_symbolic = keras.src.backend.common.global_state.get_global_attribute("symbolic_scope") is not None
        if self.watcher.is_over or self.watcher.is_muted or is_symbolic:
            return False
        return NAME != "tensorflow" or self.tapes.is_tappable()

    def tap(self, function: Callable[[list[np.ndarray]], None], values: Sequence[Tensor]) -> None:
        """Call it with the values, at once or whenever the function that is being traced runs."""
        values = [value.value if isinstance(value, keras.Variable) else value for value in values]
        if NAME == "tensorflow":
            self.tapes.tap(function, values)
        elif NAME == "jax":
            importlib.import_module("jax").debug.callback(self.registry.tapped(function), *values, ordered=True)
        elif not any(getattr(value, "is_meta", False) for value in values):
            self.registry.tapped(function)(*values)

    def will_take_gradient(self) -> Callable[[], bool]:
        """Asked when a call is made or traced. The answer is asked whenever it runs."""
        if NAME == "tensorflow":
            opened = self.tapes.open
            is_traced_under_tape = bool(opened[False])
            return lambda: is_traced_under_tape or bool(opened[True])
        is_enabled = NAME != "torch" or importlib.import_module("torch").is_grad_enabled()
        return lambda: is_enabled and not self.watcher.is_validating
