"""Looks at every operation of a few steps: what the losses are fed, and which parameters each value comes from."""

from __future__ import annotations

import collections
import weakref
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.weak import WeakIdKeyDictionary

from trainspec.watch.inside import events, probes, summaries
from trainspec.watch.inside.events import LOG_PROBABILITIES, LOGITS, PROBABILITIES, VALUES
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.pytorch.models import Models
from trainspec.watch.inside.pytorch.tensors import as_array, is_plain, tensors_in
from trainspec.watch.inside.witness import witness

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


class Origin(NamedTuple):
    """Where a value comes from.

    Attributes:
        weights: A bit for each parameter.
        data: Whether anything but parameters and lone numbers went into it.
        marks: The events that count if it reaches a loss.
        draws: The draws without a gradient that went into it, before any trained layer did.
    """

    weights: int = 0
    data: bool = False
    marks: frozenset[int] = frozenset()
    draws: frozenset[int] = frozenset()


class Operations(TorchFunctionMode):
    """Attributes:
    in_losses, in_outputs, in_use: The bits of the parameters whose values got that far.
    next_tokens: For each model that predicts its own input, the arguments of the probe.
    """

    def __init__(self, models: Models) -> None:
        super().__init__()
        self.in_losses = self.in_outputs = self.in_use = 0
        self.bits: dict[int, int] = collections.defaultdict(lambda: 1 << len(self.bits))
        self.next_tokens: dict[str, Any] = {}
        self._models = models
        self._origins = WeakIdKeyDictionary()
        self._pending: list[Any] = []
        self._draws: list[tuple[Any, events.Sampled]] = []
        self._scored_draws: weakref.WeakSet[Any] = weakref.WeakSet()
        self._gradients: collections.Counter[int] = collections.Counter()
        self._known_models = 0

    def install(self) -> None:
        self._models.before_pass.append(self._begin_pass)
        self._models.after_pass.append(self._end_pass)
        for family in torch.distributions.__all__:
            holder = getattr(torch.distributions, family)
            if getattr(holder, "has_rsample", False) is True:
                wrap(holder, "sample")(self._sample)
                wrap(holder, "log_prob")(self._log_prob)

    def switch(self, on: bool) -> None:
        """At the bottom of the stack, so that the script's own modes come and go as they would."""
        stack = _get_current_function_mode_stack()
        if on != (self in stack):
            others = [mode for mode in reversed([_pop_mode() for _ in stack]) if mode is not self]
            for mode in [self, *others] if on else others:
                _push_mode(mode)
            # Attention asks this, and would leave its fast path, which gives other numbers, for the mode's sake.
            torch.overrides.has_torch_function = self._has_torch_function if on else _has_torch_function

    def _has_torch_function(self, tensors: Any) -> bool:
        was_on = self in _get_current_function_mode_stack()
        self.switch(False)
        answer = bool(_has_torch_function(tensors))
        self.switch(was_on)
        return answer

    def _is_due(self) -> bool:
        return witness.is_inspected and self._gradients[witness.updates] < _MOST_GRADIENTS

    def _begin_pass(self) -> None:
        if self._known_models < len(self._models.names) and witness.inspect_new_model():
            self._known_models, self._gradients[witness.updates] = len(self._models.names), 0
        self.switch(self._is_due() and torch.is_grad_enabled())

    def _end_pass(self, output: Any) -> None:
        if self in _get_current_function_mode_stack():
            self.in_outputs |= self._joined(list(tensors_in(output, 4))).weights
            if not any(True for _ in tensors_in(output, 4)):
                self.in_outputs = -1  # What the model returns cannot be looked into.

    def see_loss(self, roots: list[Any]) -> None:
        origin = self._joined(roots)
        self.in_losses |= origin.weights
        self._gradients[witness.updates] += 1
        for mark in sorted(origin.marks):
            event = self._pending[mark]
            if isinstance(event, int):
                distribution, event = self._draws[event]
                if distribution in self._scored_draws:
                    continue
            witness.tell(event)
        if not self._is_due():
            self.switch(False)

    def end_step(self) -> None:
        self.switch(False)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "backward":
            self.switch(False)
        result = function(*args, **(kwargs or {}))
        if name == "__get__" and function.__self__.__name__ in ("data", "T", "mT", "real"):
            name = "detach"
        if not name.startswith(_BY_SHAPE):
            with witness.guard(), torch._C.DisableTorchFunction():
                self._see(name, args, kwargs or {}, result)
        return result

    def _origin(self, tensor: Any) -> Origin:
        if isinstance(tensor, torch.nn.Parameter):
            return Origin(self.bits[id(tensor)] if tensor.requires_grad else 0)
        return self._origins.get(tensor) or Origin(data=tensor.ndim > 0)

    def _joined(self, tensors: list[Any]) -> Origin:
        weights, data, marks, draws = 0, False, frozenset(), frozenset()  # type: tuple[int, bool, Any, Any]
        for origin in map(self._origin, tensors):
            weights, data = weights | origin.weights, data or origin.data
            marks, draws = marks | origin.marks, draws | origin.draws
        return Origin(weights, data, marks, draws)

    def _see(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = list(tensors_in((args, kwargs)))
        origin = self._joined(inputs)
        outputs = inputs[:1] if name == "__setitem__" else list(tensors_in(result))
        if name in ("numpy", "tolist", "__array__") and inputs[0].ndim:
            self.in_losses |= origin.weights  # It may come back, and cannot be followed.
        if not outputs or not all(map(is_plain, inputs)):
            return
        if not torch.is_grad_enabled():
            origin = origin._replace(weights=0)  # The script has frozen them on purpose.
        self.in_use |= origin.weights
        found: list[Any] = []
        if outputs[0].requires_grad:
            if name in _EXPECTS and (name != "log_softmax" or inputs[0].ndim > 1):
                found += self._scored(name, inputs, args, kwargs)
            if name in _ADDS and len(inputs) == 2 and not outputs[0].ndim:
                found += self._constant_penalties(inputs)
            if name == "normal":
                self._draws.append((self, events.Sampled("torch.normal", user_line())))
                origin = origin._replace(draws=origin.draws | {len(self._draws) - 1})
            elif origin.draws and any(isinstance(t, torch.nn.Parameter) and t.requires_grad for t in inputs):
                found += origin.draws
                origin = origin._replace(draws=frozenset())
        marks = range(len(self._pending), len(self._pending) + len(found))
        self._pending += found
        for output in outputs:
            if not isinstance(output, torch.nn.Parameter):
                # A value without a gradient brings no fault of a loss into the update.
                kept = origin.marks.union(marks) if output.requires_grad else frozenset()
                self._origins[output] = origin._replace(marks=kept)

    def _constant_penalties(self, terms: list[Any]) -> list[events.Penalty]:
        origins = [self._origin(term) for term in terms if not term.requires_grad]
        if any(origin.weights and not origin.data for origin in origins) and self._joined(terms).data:
            return [events.Penalty("the penalty on the weights", user_line(), 0)]
        return []

    def _scored(self, name: str, inputs: list[Any], args: Any, kwargs: Any) -> list[events.Scored]:
        expects, prediction, target = _EXPECTS[name], inputs[0], inputs[min(1, len(inputs) - 1)]
        if expects == VALUES:
            if len(inputs) < 2 or prediction.requires_grad == target.requires_grad:
                return []
            prediction, target = (prediction, target) if prediction.requires_grad else (target, prediction)
        if not prediction.numel() or (name == "nll_loss" and kwargs.get("reduction") == "none"):
            return []  # Unreduced, nll_loss is a way to pick entries.
        squashed, classes = _squashing(prediction)
        shapes = tuple(prediction.shape), tuple(target.shape)
        scored = events.Scored(user_line(), name.strip("_"), expects, *shapes, squashed, classes)
        if expects == VALUES:
            return [scored]
        axis = None
        if name in _AMONG_CLASSES:
            axis = argument(args, kwargs, 1, "dim") if name == "log_softmax" else None
            axis = (min(1, prediction.ndim - 1) if axis is None else axis) % prediction.ndim
            if name != "log_softmax":
                scored = scored._replace(classes=prediction.shape[axis])
                self._see_targets(target)
        rows = max(2, _MOST_ENTRIES * len(prediction) // prediction.numel()) if prediction.ndim else 0
        return [scored._replace(**summaries.described(as_array(prediction[:rows] if rows else prediction), axis))]

    def _see_targets(self, target: Any) -> None:
        for call in filter(None, [self._models.first_of_step]):
            if not target.is_floating_point():
                layout = probes.next_token_layout(call.arrays(), as_array(target))
                if layout:
                    self.next_tokens[self._models.layers[call.module].name] = call, layout

    def _sample(self, sample: Any, distribution: Any, *args: Any, **kwargs: Any) -> Any:
        draw = sample(distribution, *args, **kwargs)
        if self in _get_current_function_mode_stack() and torch.is_grad_enabled():
            with witness.guard(), torch._C.DisableTorchFunction():
                if any(tensor.requires_grad for tensor in tensors_in(list(vars(distribution).values()))):
                    self._draws.append(
                        (distribution, events.Sampled(f"{type(distribution).__name__}.sample", user_line()))
                    )
                    self._origins[draw] = self._origin(draw)._replace(draws=frozenset([len(self._draws) - 1]))
        return draw

    def _log_prob(self, log_prob: Any, distribution: Any, *args: Any, **kwargs: Any) -> Any:
        """The score function's way to a gradient, which needs none through the draw."""
        if self in _get_current_function_mode_stack():
            self._scored_draws.add(distribution)
        return log_prob(distribution, *args, **kwargs)


def _squashing(prediction: Any) -> tuple[str, int]:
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
