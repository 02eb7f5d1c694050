"""Looks at every operation of a few steps: what the losses are fed, and which parameters each value comes from."""

from __future__ import annotations

import collections
import weakref
from typing import Mapping, NamedTuple, Optional, Sequence

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.weak import WeakIdKeyDictionary

from trainspec.watch import events, summaries
from trainspec.watch.events import LOG_PROBABILITIES, LOGITS, PROBABILITIES, VALUES
from trainspec.watch.recorders import probes
from trainspec.watch.recorders.patching import Call, Original
from trainspec.watch.recorders.places import user_line
from trainspec.watch.recorders.pytorch.models import ModelCall, Models
from trainspec.watch.recorders.pytorch.tensors import as_array, is_plain, tensors_in
from trainspec.watch.recorders.watcher import Watcher

_MOST_GRADIENTS = 4
_EXPECTS = {
    "cross_entropy": LOGITS,
    "log_softmax": LOGITS,
    "binary_cross_entropy_with_logits": LOGITS,
    "binary_cross_entropy": PROBABILITIES,
    "nll_loss": LOG_PROBABILITIES,
    **dict.fromkeys(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"], VALUES),
    **dict.fromkeys(["sub", "subtract", "__sub__", "__rsub__"], VALUES),
}
_AMONG_CLASSES = ("cross_entropy", "log_softmax", "nll_loss")
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBack", "Clone", "ToCopy", "Alias")
_ADDS = ("add", "add_", "__add__", "__radd__", "__iadd__")
# These give a result that does not depend on their argument's values.
_BY_SHAPE = ("zeros_like", "ones_like", "empty_like", "full_like", "randn_like", "rand_like", "new_", "__get__")
_MOST_ENTRIES = 2**20
_has_torch_function = torch.overrides.has_torch_function
Args = Sequence[object]
Kwargs = Optional[Mapping[str, object]]


class Origin(NamedTuple):
    """Where a value comes from. Its marks and samples are indices of pending events."""

    weights: int = 0  # A bit for each parameter.
    data: bool = False  # Whether anything but parameters and lone numbers went into it.
    marks: frozenset[int] = frozenset()  # What counts if it reaches a loss.
    samples: frozenset[int] = frozenset()  # Those without a gradient that went into it, before any trained layer did.


class Operations(TorchFunctionMode):
    def __init__(self, watcher: Watcher, models: Models) -> None:
        super().__init__()
        self.in_losses = self.in_outputs = self.in_use = 0  # The bits of the parameters that got that far.
        self.bits: dict[int, int] = collections.defaultdict(lambda: 1 << len(self.bits))
        self.next_tokens: dict[str, tuple[ModelCall, probes.TokenLayout]] = {}  # Of models that predict their input.
        self._watcher, self._models = watcher, models
        self._origins = WeakIdKeyDictionary()
        self._pending: list[tuple[events.Event, object]] = []  # A sample comes with its distribution.
        self._with_log_prob: weakref.WeakSet[object] = weakref.WeakSet()
        self._gradients: collections.Counter[int] = collections.Counter()
        self._known_models = 0
        self._models.before_forward.append(self._begin_forward)
        self._models.after_forward.append(self._end_forward)
        for family in torch.distributions.__all__:
            holder = getattr(torch.distributions, family)
            if watcher.auditing and getattr(holder, "has_rsample", False) is True:
                watcher.after(holder, "sample", self._sample)
                watcher.before(holder, "log_prob", self._log_prob)

    def switch(self, on: bool) -> None:
        """At the bottom of the stack, so that the script's own modes come and go as they would."""
        stack = _get_current_function_mode_stack()
        if on != (self in stack):
            others = [mode for mode in reversed([_pop_mode() for _ in stack]) if mode is not self]
            for mode in [self, *others] if on else others:
                _push_mode(mode)
            # Attention asks this, and would leave its fast path, which gives other numbers, for the mode's sake.
            torch.overrides.has_torch_function = self._has_torch_function if on else _has_torch_function

    def _has_torch_function(self, tensors: object) -> bool:
        was_on = self in _get_current_function_mode_stack()
        self.switch(False)
        answer = bool(_has_torch_function(tensors))
        self.switch(was_on)
        return answer

    def _is_due(self) -> bool:
        return self._watcher.is_inspected and self._gradients[self._watcher.updates] < _MOST_GRADIENTS

    def _begin_forward(self) -> None:
        if self._known_models < len(self._models.names) and self._watcher.inspect_new_model():
            self._known_models, self._gradients[self._watcher.updates] = len(self._models.names), 0
        self.switch(self._is_due() and torch.is_grad_enabled())

    def _end_forward(self, output: object) -> None:
        if self in _get_current_function_mode_stack():
            tensors = list(tensors_in(output, 4))
            # If what the model returns cannot be looked into, any parameter may be in it.
            self.in_outputs |= self._joined(tensors).weights if tensors else -1

    def see_loss(self, roots: list[torch.Tensor]) -> None:
        origin = self._joined(roots)
        self.in_losses |= origin.weights
        self._gradients[self._watcher.updates] += 1
        for mark in sorted(origin.marks):
            event, distribution = self._pending[mark]
            if distribution not in self._with_log_prob:
                self._watcher.emit(event)
        if not self._is_due():
            self.switch(False)

    def __torch_function__(self, function: Original, _: object, args: Args = (), kwargs: Kwargs = None) -> object:
        name = getattr(function, "__name__", "")
        if name == "backward":
            self.switch(False)
        result = function(*args, **(kwargs or {}))
        if name == "__get__" and function.__self__.__name__ in ("data", "T", "mT", "real"):  # type: ignore[attr-defined]
            name = "detach"
        if not name.startswith(_BY_SHAPE):
            with self._watcher.guard(), torch._C.DisableTorchFunction():
                self._see(name, Call(args, kwargs or {}, result))
        return result

    def _origin(self, tensor: torch.Tensor) -> Origin:
        if isinstance(tensor, torch.nn.Parameter):
            return Origin(self.bits[id(tensor)] if tensor.requires_grad else 0)
        return self._origins.get(tensor) or Origin(data=tensor.ndim > 0)

    def _joined(self, tensors: list[torch.Tensor]) -> Origin:
        weights, data, marks, samples = Origin()
        for origin in map(self._origin, tensors):
            weights, data = weights | origin.weights, data or origin.data
            marks, samples = marks | origin.marks, samples | origin.samples
        return Origin(weights, data, marks, samples)

    def _see(self, name: str, call: Call) -> None:
        inputs = list(tensors_in((call.args, call.kwargs)))
        origin = self._joined(inputs)
        outputs = inputs[:1] if name == "__setitem__" else list(tensors_in(call.result))
        if name in ("numpy", "tolist", "__array__") and inputs[0].ndim:
            self.in_losses |= origin.weights  # It may come back, and cannot be followed.
        if not outputs or not all(map(is_plain, inputs)):
            return
        if not torch.is_grad_enabled():
            origin = origin._replace(weights=0)  # The script has frozen them on purpose.
        self.in_use |= origin.weights
        marks, samples = origin.marks, origin.samples
        if outputs[0].requires_grad:
            if name in _EXPECTS and (name != "log_softmax" or inputs[0].ndim > 1):
                marks |= self._pend(self._loss_input(name, inputs, call))
            if name in _ADDS and len(inputs) == 2 and not outputs[0].ndim and origin.data:
                constants = [self._origin(term) for term in inputs if not term.requires_grad]
                if any(one.weights and not one.data for one in constants):
                    marks |= self._pend(events.Regularizer("the penalty on the weights", user_line(), 0))
            if name == "normal":
                samples |= self._pend(events.Sampled("torch.normal", user_line()))
            elif samples and any(isinstance(one, torch.nn.Parameter) and one.requires_grad for one in inputs):
                marks |= samples
                samples = frozenset()
        for output in outputs:
            if not isinstance(output, torch.nn.Parameter):
                # A value without a gradient brings no fault of a loss into the update.
                kept = marks if output.requires_grad else frozenset()
                self._origins[output] = origin._replace(marks=kept, samples=samples)

    def _pend(self, event: events.Event | None, distribution: object = None) -> frozenset[int]:
        if event is None:
            return frozenset()
        self._pending.append((event, distribution))
        return frozenset([len(self._pending) - 1])

    def _loss_input(self, name: str, inputs: list[torch.Tensor], call: Call) -> events.LossInput | None:
        expects, prediction, target = _EXPECTS[name], inputs[0], inputs[min(1, len(inputs) - 1)]
        if expects == VALUES:
            if len(inputs) < 2 or prediction.requires_grad == target.requires_grad:
                return None
            prediction, target = (prediction, target) if prediction.requires_grad else (target, prediction)
        if not prediction.numel() or (name == "nll_loss" and call.kwargs.get("reduction") == "none"):
            return None  # Unreduced, nll_loss is a way to pick entries.
        activation, classes = _activation(prediction)
        shapes = tuple(prediction.shape), tuple(target.shape)
        event = events.LossInput(user_line(), name.strip("_"), expects, *shapes, activation, classes)
        if expects == VALUES:
            return event
        axis = call.get(1, "dim") if name == "log_softmax" else None
        if name in _AMONG_CLASSES:
            axis = (min(1, prediction.ndim - 1) if axis is None else axis) % prediction.ndim
            if name != "log_softmax":
                event = event._replace(classes=prediction.shape[axis])
                self._see_targets(target)
        if prediction.ndim:
            prediction = prediction[: max(2, _MOST_ENTRIES * len(prediction) // prediction.numel())]
        return summaries.with_values(event, as_array(prediction), axis)

    def _see_targets(self, target: torch.Tensor) -> None:
        call = self._models.first_of_step
        if call and not target.is_floating_point():
            layout = probes.next_token_layout(call.arrays(), as_array(target))
            if layout:
                self.next_tokens[call.name] = call, layout

    def _sample(self, call: Call) -> None:
        distribution, value = call.get(0), call.result
        if self in _get_current_function_mode_stack() and torch.is_grad_enabled():
            with torch._C.DisableTorchFunction():
                if any(tensor.requires_grad for tensor in tensors_in(list(vars(distribution).values()))):
                    event = events.Sampled(f"{type(distribution).__name__}.sample", user_line())
                    self._origins[value] = self._origin(value)._replace(samples=self._pend(event, distribution))

    def _log_prob(self, call: Call) -> None:
        """The score function's way to a gradient, which needs none through the sample."""
        if self in _get_current_function_mode_stack():
            self._with_log_prob.add(call.get(0))


def _activation(prediction: torch.Tensor) -> tuple[str, int]:
    """The function that made it, changes of shape and type aside, and the classes of a softmax."""
    node = prediction.grad_fn
    while node is not None and node.name().replace("Unsafe", "").startswith(_RESHAPES):
        node = node.next_functions[0][0]
    name = node.name() if node is not None else ""
    if name.startswith("SoftmaxBackward"):
        shape = node._input_metadata[0].shape if hasattr(node, "_input_metadata") else node._saved_result.shape
        dim = node._saved_dim - (2**64 if node._saved_dim >= 2**63 else 0)
        return "softmax", shape[dim]
    return "sigmoid" if name.startswith("SigmoidBackward") else "", 0
