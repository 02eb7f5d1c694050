"""Follows gradients from `backward` through clearing, clipping and unscaling to an optimizer's step."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable, Mapping

import torch

from trainspec.watch.inside import chance, events, summaries
from trainspec.watch.inside.ledger import ledger
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.places import user_line
from trainspec.watch.inside.pytorch import settings
from trainspec.watch.inside.pytorch.models import Models, Tag, Weight
from trainspec.watch.inside.pytorch.tensors import digest, is_plain, is_zero, summarised, tensors_in
from trainspec.watch.inside.witness import witness

_TURN = threading.RLock()


class Updates:
    """Attributes:
    optimizers: Each that was made, with the place.
    schedulers: The same, with the count at which it started.
    before_backward: Observers of the loss, and `after_update` those of a step.
    """

    def __init__(self, models: Models) -> None:
        self.optimizers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.schedulers: dict[Any, tuple[str, int]] = {}
        self.holders: dict[int, str] = {}
        self.before_backward: list[Any] = []
        self.after_update: list[Any] = []
        self._models = models
        self._names: dict[int, str] = {}
        self._applied: set[int] = set()
        self._filled: set[int] = set()
        self._scale = 1.0
        self._scaler: torch.amp.GradScaler | None = None
        self._depth = 0
        self._by_hand: tuple[list[Weight], list[int], Any] | None = None
        self._kept: list[Any] = []

    def install(self) -> None:
        wrap(torch.autograd, "backward")(_in_turns(self._backward))
        for holder in (torch.optim.Optimizer, torch.nn.Module):  # Reading a gradient while it is freed is fatal.
            wrap(holder, "zero_grad")(_in_turns(lambda clear, *args, **kwargs: clear(*args, **kwargs)))
        wrap(torch.optim.Optimizer, "__init__")(self._made)
        # Outermost, so that a wrapper's step and that of the optimizer inside it count as one.
        wrap(torch.optim.Optimizer, "profile_hook_step")(lambda hook, step: _in_turns(self._watched(hook(step))))
        torch.optim.Optimizer.profile_hook_step = staticmethod(torch.optim.Optimizer.profile_hook_step)
        for name, limit in (("clip_grad_norm_", "max_norm"), ("clip_grad_value_", "clip_value")):
            wrap(torch.nn.utils.clip_grad, name, torch.nn.utils)(functools.partial(self._clip, limit))
        wrap(torch.nn.utils, "clip_grads_with_norm_")(functools.partial(self._clip, "max_norm"))
        scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
        wrap(scaler, "scale")(self._scaled)
        wrap(scaler, "_unscale_grads_")(self._unscaled)
        schedules = torch.optim.lr_scheduler
        for holder in (getattr(schedules, "LRScheduler", schedules._LRScheduler), schedules.ReduceLROnPlateau):
            wrap(holder, "__init__")(self._made_scheduler)
        self._models.before_pass.append(self._notice_update_by_hand)

    def name_of(self, optimizer: Any) -> str:
        """One that is made anew for the same parameters keeps its name."""
        key = id(next(iter(_held(optimizer)), optimizer))
        if key not in self._names:
            self._names[key] = ledger.unique(type(optimizer).__name__)
        return self._names[key]

    def weights_of(self, optimizer: Any) -> list[Weight]:
        name = self.name_of(optimizer)
        return [self._models.weight(tensor, f"{name}[{index}]") for index, tensor in enumerate(_held(optimizer))]

    def _made(self, init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        self.optimizers[optimizer] = user_line()
        # A script's optimizers may be gone by its end, when they are asked what they held.
        self._kept = [*self._kept[-15:], optimizer]

    def _made_scheduler(self, init: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        init(scheduler, *args, **kwargs)
        self.schedulers[scheduler] = user_line(), scheduler.last_epoch

    def _scaled(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = scale(scaler, *args, **kwargs)
        self._scale, self._scaler = scaler.get_scale(), scaler
        return result

    def _unscaled(self, unscale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        witness.tell(events.Unscaled(scaler.get_scale()))
        return unscale(scaler, *args, **kwargs)

    def _clip(self, keyword: str, clip: Any, *args: Any, **kwargs: Any) -> Any:
        given = argument(args, kwargs, 0, "parameters")
        tensors = [given] if isinstance(given, torch.Tensor) else list(given)
        with witness.guard(), torch._C.DisableTorchFunction():
            known = [self._models.weights.get(id(tensor)) for tensor in tensors if tensor.grad is not None]
            fresh = any(
                not weight or (set(weight.sources) - self._applied and not is_zero(weight.tensor.grad))
                for weight in known
            )
            measure = "each value" if keyword == "clip_value" else ""
            if clip.__name__ == "clip_grad_norm_":
                measure = f"the {float(argument(args, kwargs, 2, 'norm_type', 2)):g}-norm"
            witness.tell(events.Clipped(user_line(), float(argument(args, kwargs, 1, keyword)), fresh, measure))
        kwargs.pop("parameters", None)
        return clip(tensors, *args[1:], **kwargs)

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        models = self._models
        roots = list(tensors_in(argument(args, kwargs, 0, "tensors")))
        if models.is_in_backward or witness.is_over or not all(map(is_plain, roots)):
            return backward(*args, **kwargs)
        stamps: dict[int, Any] = {}
        with witness.guard(), torch._C.DisableTorchFunction():
            self._notice_update_by_hand()
            self._meet_loose_weights(roots)
            for action in self.before_backward:
                action(roots)
            self._forget_cleared(list(models.weights.values()))
            stamps = {key: _stamp(weight.tensor) for key, weight in list(models.weights.items())}
        models.is_in_backward, models.reached, models.first_of_step = True, [], None
        try:
            result = backward(*args, **kwargs)
        finally:
            models.is_in_backward = False
        with witness.guard(), torch._C.DisableTorchFunction():
            self._tell_gradient(roots, stamps)
        return result

    def _meet_loose_weights(self, roots: list[Any]) -> None:
        """A script without modules or optimizers trains the leaves of its loss."""
        if not (self._models.weights or self.optimizers or witness.has_keras_optimizer):
            nodes = [root.grad_fn for root in roots if root.grad_fn]
            seen = set(nodes)
            for node in nodes:
                if hasattr(node, "variable"):
                    self._models.weight(node.variable, f"weight {len(self._models.weights) + 1}")
                nodes += [before for before, _ in node.next_functions if before and before not in seen]
                seen.update(before for before, _ in node.next_functions)

    def _forget_cleared(self, weights: list[Weight]) -> None:
        for weight in weights:
            if weight.sources and (weight.tensor.grad is None or is_zero(weight.tensor.grad)):
                weight.sources = []

    def _tell_gradient(self, roots: list[Any], stamps: Mapping[int, Any]) -> None:
        models, where = self._models, user_line()
        for optimizer in list(self.optimizers) if not witness.updates else ():
            self.weights_of(optimizer)
        loss = float(roots[0].detach().real) / self._scale if roots[0].numel() == 1 else None
        self._scale = 1.0
        number = witness.took_gradient(where, loss, [*models.reached, *witness.awaiting])
        witness.awaiting = []
        witness.loose_gradients += [number] if witness.has_keras_optimizer else []
        if roots[0].grad_fn is not None:
            tag = roots[0].grad_fn.metadata["trainspec"] = Tag()
            models.tags.add(tag)
        touched = [w for key, w in list(models.weights.items()) if _stamp(w.tensor) not in (None, stamps.get(key))]
        for weight in touched:
            weight.sources.append(number)
            weight.first, weight.has_gradient = weight.first if weight.has_gradient else None, True
        for weight in list(models.weights.values()) if witness.auditing else ():
            if weight.first is None and weight.tensor.requires_grad and not torch.nn.parameter.is_lazy(weight.tensor):
                weight.first = digest(weight.tensor)
        filled = next((weight for weight in reversed(touched) if not is_zero(weight.tensor.grad)), None)
        self._filled.update(map(id, touched if filled else ()))
        if touched and not self.optimizers and not witness.has_keras_optimizer:
            digests = [digest(weight.tensor) for weight in touched[-2:]]
            self._by_hand = touched, digests, self._before(events.BY_HAND, touched, {}, where)

    def _notice_update_by_hand(self) -> None:
        if self._by_hand:
            (weights, digests, update), self._by_hand = self._by_hand, None
            with torch._C.DisableTorchFunction():
                if digests != [digest(weight.tensor) for weight in weights[-2:]]:
                    self._after(update, weights)

    def _watched(self, step: Any) -> Any:
        @functools.wraps(step)
        def watched(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            closure = argument(args, kwargs, 0, "closure")
            if self._depth or witness.is_over or (closure is None and _only_makes_state(optimizer)):
                return step(optimizer, *args, **kwargs)
            name, where, seen = self.name_of(optimizer), user_line(), []
            if self._models.is_in_backward and witness.auditing:
                problem = "steps inside backward, so its updates cannot be traced to their batches."
                witness.tell_once(events.Unchecked("An optimizer", problem, where))

            def look() -> None:
                with witness.guard(), torch._C.DisableTorchFunction():
                    update = self._before(name, self.weights_of(optimizer), optimizer.state, where)
                    seen.append(update._replace(**_rates(optimizer), settings=self._settings(optimizer)))

            if closure is None:
                look()
            else:
                # Lightning takes the gradient inside the step, and L-BFGS takes several.
                def looking() -> Any:
                    loss = closure()
                    if not seen:
                        look()
                    return loss

                args, kwargs = args[1:], {**kwargs, "closure": looking}
            self._depth += 1
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            # A fused optimizer is called even when the loss scale has overflowed, and skips the update itself.
            if seen and not getattr(optimizer, "found_inf", 0):
                with witness.guard(), torch._C.DisableTorchFunction():
                    self._after(seen[0]._replace(count=_count(optimizer)), self.weights_of(optimizer))
            return result

        return watched

    def _before(self, name: str, weights: list[Weight], slots: Mapping[Any, Any], where: str) -> events.Update:
        whole, waiting = not witness.auditing, any(id(weight) in self._filled for weight in weights)
        graded = [weight for weight in weights if weight.tensor.grad is not None]
        gradients = dict(zip((w.name for w in graded), summarised([w.tensor.grad for w in graded], whole)))
        self._forget_cleared([w for w in weights if w.name not in gradients or not gradients[w.name][summaries.NORM]])
        sources = sorted({number for weight in weights for number in weight.sources})
        is_wiped = waiting and not sources and not self._models.is_in_backward
        update = events.Update(name, where, [], sources, gradients, {}, wiped=is_wiped)
        update = update._replace(models=sorted({weight.layer.model_name for weight in graded if weight.layer}))
        if not whole:
            return update
        state = {
            f"{weight.name} ({key})": torch.as_tensor(value)
            for weight in weights
            for key, value in slots.get(weight.tensor, {}).items()
            if isinstance(value, (torch.Tensor, int, float))
        }
        before = {weight.name: weight.tensor for weight in weights}
        update = update._replace(state=_summaries(state), before=_summaries(before), chance=chance.states())
        return update._replace(buffers=_summaries(self._models.buffers()))

    def _settings(self, optimizer: torch.optim.Optimizer) -> list[events.Settings]:
        if witness.auditing:
            return []
        name = self.name_of(optimizer)
        found = list(settings.of_optimizer(optimizer, lambda tensor: self._models.weights[id(tensor)].name))
        ours = [scheduler for scheduler in self.schedulers if self.name_of(scheduler.optimizer) == name]
        for number, one in enumerate(ours, 1):
            found.append(settings.of_scheduler(one, f"{type(one).__name__} {number}", witness.is_at_seam(name)))
        return [*found, settings.of_scaler(self._scaler)] if self._scaler else found

    def _after(self, update: events.Update, weights: list[Weight]) -> None:
        self._applied.update(number for weight in weights for number in weight.sources)
        self._filled.difference_update(map(id, weights))
        self.holders.update((id(weight.tensor), update.optimizer) for weight in weights)
        trained = [weight for weight in weights if weight.tensor.requires_grad]
        witness.weight_shapes.update(tuple(weight.tensor.shape) for weight in trained if witness.orders.saves)
        from_sample = witness.may_skim(update)
        values = summarised([weight.tensor for weight in trained], not witness.auditing, from_sample)
        update = update._replace(
            weights=dict(zip((weight.name for weight in trained), values)),
            kept=len({tag.updates for tag in self._models.tags}),
        )
        for tensor in (weight.tensor.data for weight in trained if witness.orders.nudge):
            factors = summaries.nudges(tensor.shape, str(tensor.dtype).rpartition(".")[2], witness.orders.nudge)
            tensor.mul_(torch.from_numpy(factors).to(tensor))
        for action in self.after_update:
            action()
        witness.updated(update)


def _in_turns(function: Callable[..., object]) -> Callable[..., object]:
    """Threads that train side by side take turns, or one's gradient would be taken for another's."""

    @functools.wraps(function)
    def in_turn(*args: object, **kwargs: object) -> object:
        # Autograd's own threads work for the one whose turn it is.
        if isinstance(threading.current_thread(), threading._DummyThread):
            return function(*args, **kwargs)
        with _TURN:
            return function(*args, **kwargs)

    return in_turn


def _only_makes_state(optimizer: torch.optim.Optimizer) -> bool:
    """As `torch.distributed.checkpoint` has it do, by a step on zeros at a learning rate of zero."""
    is_still = all(group.get("lr") == 0 for group in optimizer.param_groups)
    return is_still and all(tensor.grad is None or is_zero(tensor.grad) for tensor in _held(optimizer))


def _summaries(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(tensors, summarised(list(tensors.values()), whole=True)))


def _held(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _stamp(tensor: Any) -> Any:
    """Changes when a gradient is added."""
    gradient = tensor.grad if tensor.is_leaf else None
    return None if gradient is None else (id(gradient), gradient._version)


def _rates(optimizer: Any) -> dict[str, Any]:
    groups = optimizer.param_groups
    rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
    return {"rates": rates, "maximizes": any(group.get("maximize") for group in groups)}


def _count(optimizer: Any) -> int | None:
    counts = (state["step"] for state in optimizer.state.values() if isinstance(state, dict) and "step" in state)
    return next((int(count) for count in counts), None)
