"""The usual mistakes of a trainer. Each is a sentence, and the update that a trainer which makes it would give.

A failed run is replayed with each. Where several of one list give the same numbers, the first is named.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from trainspec.oracle.optimizers import Numbers
from trainspec.oracle.training import Cycle, Rule, Share, Update
from trainspec.spec.scenario import Scenario, restarted
from trainspec.spec.settings import UPDATE, Curve, Data
from trainspec_fixtures.problems import Arrays, BatchNorm

# So many updates that no bias is left to correct.
_MANY_UPDATES = 10**4


class Mistake(NamedTuple):
    cause: str
    rule: Rule


def usual_mistakes(scenario: Scenario, is_resumed: bool) -> Iterator[list[Mistake]]:
    """Those that this scenario leaves room for, in one list for each part of a trainer."""
    if is_resumed:
        yield list(_of_a_resume(scenario))
    yield list(_of_gradients(scenario))
    yield list(_of_clipping(scenario))
    yield list(_of_the_optimizer(scenario))
    if scenario.schedule or (scenario.curve and scenario.curve.kind != "plateau"):
        yield list(_of_the_schedule(scenario))
    if scenario.weight_decay:
        yield list(_of_weight_decay())
    if any(isinstance(layer, BatchNorm) for layer in scenario.problem.layers):
        yield list(_of_batch_norm())
    ignored = [Mistake(cause, rule) for cause, rule in _ignored_settings(scenario)]
    if is_resumed:
        ignored += [Mistake(f"after the resume, {cause}", _when(_is_resumed, rule)) for cause, rule in ignored]
    yield ignored


def _of_a_resume(scenario: Scenario) -> Iterator[Mistake]:
    def at_the_resume(rule: Rule) -> Rule:
        return _when(lambda c: c.finished == c.resumed_at, rule)

    def since_the_resume(c: Cycle) -> Cycle:
        return c.but(position=max(c.position - (c.resumed_at or 0), 0))

    lost = {
        "the optimizer's state was not restored at the resume": _restarting(True, True, 0),
        "the optimizer's step count restarted at the resume": _restarting(updates=0),
        "the optimizer's first moment (its momentum) was not restored at the resume": _restarting(first=True),
        "the optimizer's second moment (its squared gradients) was not restored at the resume": _restarting(
            second=True
        ),
        "the optimizer's moments were not restored at the resume, though its step count was": _restarting(True, True),
    }
    for cause, rule in lost.items():
        yield Mistake(cause, at_the_resume(rule))
    yield Mistake("the learning rate schedule restarted at the resume", lambda c: since_the_resume(c).update())
    for cause, rule in lost.items():
        both = at_the_resume(rule)
        yield Mistake(f"{cause}, and the schedule restarted too", lambda c, both=both: both(since_the_resume(c)))  # type: ignore[misc]
    for words, shift in [("ahead", 1), ("behind", -1)]:
        yield Mistake(f"after the resume, the schedule is one step {words}", _when(_is_resumed, _shifted(shift)))
        yield Mistake(
            f"after the resume, the optimizer's step count is one {words}",
            at_the_resume(lambda c, shift=shift: _restarting(updates=c.finished + shift)(c)),  # type: ignore[misc]
        )

    def decayed_again(c: Cycle) -> Update:
        return c.update()._replace(rate=c.rate * c.but(position=c.resumed_at).rate / c.scenario.optimizer.rate)

    yield Mistake("the resume took the decayed learning rate for the base one", _when(_is_resumed, decayed_again))
    yield Mistake(
        "after the resume, the learning rate stays where it was",
        _when(_is_resumed, lambda c: c.but(position=c.resumed_at).update()),
    )
    # What a resumed run is built with, and must ignore.
    start = restarted(scenario).problem.initial
    statistics = {name: value for name, value in start.items() if name not in scenario.problem.trainable}
    fresh = {name: np.full_like(value, 1.0 if name.endswith("variance") else 0.0) for name, value in statistics.items()}
    for values in (statistics, fresh):
        cause = "batch norm's moving statistics were not restored at the resume"
        yield Mistake(cause, at_the_resume(_starting_from(values)))
    for name, value in start.items():
        yield Mistake(f"{name} was not restored at the resume", at_the_resume(_starting_from({name: value})))
    yield Mistake("the weights were not restored at the resume", at_the_resume(_starting_from(start)))
    if scenario.data is None:
        again = _on_batch(lambda c: c.finished + 1 - (c.resumed_at or 0))
        yield Mistake("the data restarted from its first batch at the resume", again)


def _of_gradients(scenario: Scenario) -> Iterator[Mistake]:
    data = scenario.data or Data()

    def uncleared(c: Cycle) -> Update:
        left = c.previous.gradients if c.previous else {}
        return _with_gradients(c, lambda name, gradient: gradient + left.get(name, 0))

    yield Mistake("the gradients are not zeroed between updates", uncleared)
    yield Mistake("the update has the wrong sign, so it climbs the loss", lambda c: c.update()._replace(rate=-c.rate))
    yield Mistake("the loss is summed over the batch, and not averaged", _weighted(lambda c, s: s.weight * _size(s)))
    yield Mistake("the gradient is divided by the batch size twice", _weighted(lambda c, s: s.weight / _size(s)))
    if "mask" in scenario.problem.batch(1):
        yield Mistake("padding is trained on: the loss ignores its mask", lambda c: c.but(shares=_unmasked(c)).update())
        yield Mistake(
            "the loss is divided by all tokens, padding included",
            _weighted(lambda c, s: s.weight * s.batch["mask"].mean()),
        )
    if scenario.data is None:
        for words, shift in [("ahead", 1), ("behind", -1)]:
            cause, rule = f"the data is one batch {words}", _on_batch(lambda c, shift=shift: c.finished + 1 + shift)  # type: ignore[misc]
            yield Mistake(cause, rule)
            yield Mistake(f"after the resume, {cause}", _when(_is_resumed, rule))
        yield Mistake("every update trains on the first batch", _on_batch(lambda c: 1))
        return
    full = data.batch_size / scenario.replicas
    yield Mistake(
        "a partial batch's loss is divided by the size of a full one",
        _weighted(lambda c, s: s.weight * len(s.batch["row"]) / full),
    )
    if data.accumulate > 1:
        yield Mistake(
            "accumulated gradients are summed, and not averaged", _weighted(lambda c, s: 1 / c.scenario.replicas)
        )
        yield Mistake(
            "accumulated gradients are divided by the number of micro-batches twice",
            _weighted(lambda c, s: s.weight / data.accumulate),
        )
        for words, index in [("last", -1), ("first", 0)]:
            cause = f"only the {words} micro-batch of an accumulation cycle reaches the update"
            yield Mistake(cause, _one_micro_batch(index, 1))
            yield Mistake(cause, _one_micro_batch(index, data.accumulate))
    if scenario.replicas > 1:
        yield Mistake(
            "the replicas' gradients are summed, and not averaged", _weighted(lambda c, s: s.weight * scenario.replicas)
        )
        alone = _weighted(lambda c, s: s.weight * scenario.replicas if s.replica == 0 else 0)
        yield Mistake("the replicas' gradients are not combined", alone)
    if scenario.weight_penalty:
        shares = data.accumulate * scenario.replicas
        cause = "the regularization loss counts once for each micro-batch or replica"
        yield Mistake(cause, _set(weight_penalty=scenario.weight_penalty * shares))
    if scenario.activity_penalty:
        cause = "the regularization loss on the activations is summed over the batch, and not averaged"
        yield Mistake(cause, lambda c: _set(activity_penalty=scenario.activity_penalty * _size(c.shares[0]))(c))
    if scenario.loss_scale:
        scale = scenario.loss_scale
        cause = "the regularization loss is not scaled with the rest"
        yield Mistake(cause, _set(weight_penalty=scenario.weight_penalty / scale))
        yield Mistake("the gradients are not unscaled", _weighted(lambda c, s: s.weight * scale))
        yield Mistake("the gradients are unscaled twice", _weighted(lambda c, s: s.weight / scale))


def _of_clipping(scenario: Scenario) -> Iterator[Mistake]:
    limit = scenario.clip_global_norm or scenario.clip_norm or scenario.clip_value
    if not limit:
        return
    off = {"clip_global_norm": None, "clip_norm": None, "clip_value": None}
    field = next(name for name in off if getattr(scenario, name))
    ways = {
        "clip_norm": "each tensor's gradient is clipped by its own norm",
        "clip_global_norm": "the gradients are clipped by their global norm",
        "clip_value": "each entry of a gradient is clipped by value",
    }
    for name, words in ways.items():
        yield Mistake(f"{words}, though {field} was asked for", _set(**{**off, name: limit}))

    def scaled_by(factor: Callable[[list[float]], float], counts_frozen: bool = False) -> Rule:
        def rule(c: Cycle) -> Update:
            update = _set(**off)(c)
            counted = _set(**off, train_only=None)(c).gradients if counts_frozen else update.gradients
            norms = {name: float(np.linalg.norm(gradient)) for name, gradient in counted.items()}
            groups = {name: [norms[name]] if c.scenario.clip_norm else list(norms.values()) for name in norms}
            return update._replace(gradients={n: each * factor(groups[n]) for n, each in update.gradients.items()})

        return rule

    def clipped(norm: float) -> float:
        return limit / max(norm, limit)

    if not scenario.clip_value:
        yield Mistake(
            "clipping rescales every gradient to the limit, those below it too",
            scaled_by(lambda norms: limit / float(np.linalg.norm(norms))),
        )
        yield Mistake(
            "clipping goes by the squared norm: a square root is missing",
            scaled_by(lambda norms: clipped(sum(norm**2 for norm in norms))),
        )
        yield Mistake(
            "clipping adds up the tensors' norms, and not their squares", scaled_by(lambda n: clipped(sum(n)))
        )
        yield Mistake(
            "the norm that is clipped counts the gradients of frozen variables",
            scaled_by(lambda norms: clipped(float(np.linalg.norm(norms))), counts_frozen=True),
        )

    def leaving_out(ending: str) -> Rule:
        def rule(c: Cycle) -> Update:
            update = _set(**off)(c)
            counted = [each for name, each in update.gradients.items() if not name.endswith(ending)]
            factor = clipped(float(np.sqrt(sum(np.sum(each**2) for each in counted))))
            return update._replace(gradients={name: factor * each for name, each in update.gradients.items()})

        return rule

    if scenario.clip_global_norm:
        parts = {"/bias": "the biases", "/kernel": "the kernels", **{name: name for name in scenario.trained}}
        for ending, words in parts.items():
            yield Mistake(f"the norm that is clipped leaves out {words}", leaving_out(ending))

    def before_multipliers(c: Cycle) -> Update:
        update, factors = _set(multipliers={})(c), c.scenario.multipliers
        return update._replace(gradients={name: each * factors.get(name, 1) for name, each in update.gradients.items()})

    def each_share(is_weighted_first: bool) -> Rule:
        def rule(c: Cycle) -> Update:
            total: dict[str, Numbers] = {}
            for share in c.shares:
                inner, outer = (share.weight, 1.0) if is_weighted_first else (1.0, share.weight)
                for name, gradient in c.but(shares=[share._replace(weight=inner)]).update().gradients.items():
                    total[name] = total.get(name, 0) + outer * gradient
            return c.update()._replace(gradients=total)

        return rule

    yield Mistake("the gradients are clipped before they are multiplied", before_multipliers)
    if scenario.data:
        whose = "replica's" if scenario.replicas > 1 else "micro-batch's"
        for is_weighted_first in (False, True):
            yield Mistake(f"each {whose} gradient is clipped before they are combined", each_share(is_weighted_first))
        cause = "accumulated gradients are clipped before they are averaged"
        yield Mistake(cause, _set(**{field: limit / scenario.data.accumulate}))
    if scenario.loss_scale:
        yield Mistake(
            "the gradients are clipped before they are unscaled", _set(**{field: limit / scenario.loss_scale})
        )


def _of_the_optimizer(scenario: Scenario) -> Iterator[Mistake]:
    settings = scenario.optimizer

    def using(**changes: Any) -> Rule:
        return lambda c: c.update()._replace(optimizer=c.scenario.optimizer._replace(**changes))

    def dampened(c: Cycle) -> Update:
        update = c.update()
        return update._replace(gradients={n: (1 - settings.momentum) * each for n, each in update.gradients.items()})

    # One sentence, since the two are the same where 1 - beta1 is the root of 1 - beta2, as it is by default.
    for count in (_MANY_UPDATES, 0):
        cause = "the optimizer does not correct its moments' bias, or its step count does not advance"
        yield Mistake(cause, _restarting(updates=count))
    yield Mistake(
        "the optimizer's step count, which corrects its bias, is one too high",
        lambda c: _restarting(updates=c.finished + 1)(c),
    )
    if scenario.data and scenario.data.accumulate > 1:
        accumulate = scenario.data.accumulate
        yield Mistake(
            "the optimizer's step count advances with each micro-batch",
            lambda c: _restarting(updates=accumulate * (c.finished + 1) - 1)(c),
        )
    yield Mistake("the optimizer's step count advances once for each tensor", _counting_tensors(1))
    yield Mistake("the optimizer's step count advances once for each tensor", _counting_tensors(-1))
    afresh = _restarting(True, True, 0)
    yield Mistake("the optimizer's state is not kept between updates", afresh)
    yield Mistake("the optimizer's first moment (its momentum) is not kept between updates", _restarting(first=True))
    yield Mistake("the optimizer's squared gradients are not kept between updates", _restarting(second=True))
    for moment, happens in [
        ("each epoch", _begins_an_epoch),
        ("each validation", lambda c: c.finished == c.validated_at),
    ]:
        yield Mistake(f"the optimizer's step count restarts at {moment}", _when(happens, _restarting(updates=0)))
        yield Mistake(f"the optimizer's state is reset at {moment}", _when(happens, afresh))
    yield Mistake("the optimizer's two betas are swapped", using(beta1=settings.beta2, beta2=settings.beta1))
    if settings.name in ("momentum", "nesterov"):
        yield Mistake("momentum is dampened: the gradient enters it times 1 - momentum", dampened)
    relatives = {"momentum": ["nesterov"], "nesterov": ["momentum"], "adam": ["amsgrad", "nadam"]}
    for name in relatives.get(settings.name, ["adam"]):
        yield Mistake(f"the optimizer is {name}, though {settings.name} was asked for", using(name=name))
    defaults = {"momentum": [0.9], "beta1": [0.9], "beta2": [0.999, 0.99], "rho": [0.9, 0.99], "epsilon": [1e-8]}
    for name, values in {**defaults, "initial_accumulator": [0.1, 1e-12]}.items():
        for value in values:
            yield Mistake(f"the optimizer's {name} is about {value:.3g}, whatever it is given", using(**{name: value}))
    for name, other in itertools.permutations(["beta1", "beta2", "rho"], 2):
        value = getattr(settings, other)
        alike = " or ".join(
            field for field in ("beta1", "beta2", "rho", "momentum") if getattr(settings, field) == value
        )
        yield Mistake(f"the optimizer takes {alike} for its {name}", using(**{name: value}))
    yield Mistake("the optimizer's betas are 0.9 and 0.999, whatever it is given", using(beta1=0.9, beta2=0.999))
    yield Mistake("the optimizer's rho weighs the new gradient, and not the average", using(rho=1 - settings.rho))


def _of_the_schedule(scenario: Scenario) -> Iterator[Mistake]:
    def at(position: Callable[[Cycle], int]) -> Rule:
        return lambda c: c.but(position=max(position(c), 0)).update()

    def compounded(c: Cycle) -> Update:
        base = c.scenario.optimizer.rate
        factors = [c.but(position=position).rate / base for position in range(c.position + 1)]
        return c.update()._replace(rate=base * float(np.prod(factors)))

    curve, schedule = scenario.curve, scenario.schedule
    if curve and curve.warmup:
        warmup = curve.warmup
        yield Mistake(
            "the warm-up is one update ahead", at(lambda c: c.position + 1 if c.position < warmup else c.position)
        )
        yield Mistake("the warm-up is skipped", at(lambda c: max(c.position, warmup)))
        cause = "the decay counts from the start of the warm-up, and not from its end"
        yield Mistake(cause, at(lambda c: c.position + warmup if c.position >= warmup else c.position))
    yield Mistake("the schedule is one step ahead: it is stepped before the update", _shifted(1))
    yield Mistake("the schedule is one step behind", _shifted(-1))
    yield Mistake("the schedule is never stepped, or its learning rate is not used", at(lambda c: 0))
    yield Mistake("the schedule's factor is applied to the last learning rate, and not to the base one", compounded)
    if scenario.replicas > 1:
        yield Mistake("the schedule advances once for each replica", at(lambda c: scenario.replicas * c.position))
    if scenario.data and scenario.data.accumulate > 1:
        accumulate = scenario.data.accumulate
        yield Mistake("the schedule advances with each micro-batch", at(lambda c: accumulate * c.position))
    yield Mistake("the schedule advances twice for each update", at(lambda c: 2 * c.position))
    if scenario.data and (curve is None or curve.unit == UPDATE):
        yield Mistake("the schedule restarts at each epoch", at(lambda c: c.finished - c.epoch_began_at))
        yield Mistake("the schedule advances once an epoch, and not once an update", at(lambda c: c.epoch))
        yield Mistake("each validation advances the schedule", at(lambda c: c.position + len(c.costs)))
    elif scenario.data:
        yield Mistake("the schedule advances once an update, and not once an epoch", at(lambda c: c.finished))
    if schedule:
        cause = f"the schedule decays {'smoothly' if schedule.staircase else 'in stairs'}, against its `staircase`"
        yield Mistake(cause, _set(schedule=schedule._replace(staircase=not schedule.staircase)))
        for name in ("start", "stop", "floor"):
            without = schedule._replace(**{name: schedule._field_defaults[name]})
            yield Mistake(f"the schedule's `{name}` is ignored", _set(schedule=without))
    if curve and curve.kind == "cosine":
        end = curve.warmup + curve.length
        cause = "the cosine climbs again after its end"
        yield Mistake(cause, at(lambda c: c.position if c.position < end else _folded(c.position - end, curve)))
    if curve:
        yield Mistake("the schedule's end value is ignored", _set(curve=curve._replace(end=0.0)))


def _of_weight_decay() -> Iterator[Mistake]:
    def coupled(c: Cycle) -> Update:
        update = c.update()
        added = {name: each + update.decays.get(name, 0) * c.variables[name] for name, each in update.gradients.items()}
        return update._replace(gradients=added, decays={})

    def afterwards(c: Cycle) -> Update:
        update = c.update()
        shrunk = {name: update.factors.get(name, 1) * (1 - c.rate * decay) for name, decay in update.decays.items()}
        decays = {name: decay / (1 - c.rate * decay) for name, decay in update.decays.items()}
        return update._replace(factors={**update.factors, **shrunk}, decays=decays)

    def times(factor: Callable[[Cycle], float]) -> Rule:
        return lambda c: _set(weight_decay=c.scenario.weight_decay * factor(c))(c)

    yield Mistake("weight decay is added to the gradient as an L2 penalty, and not decoupled", coupled)
    yield Mistake("weight decay is not multiplied by the learning rate", times(lambda c: 1 / c.rate))
    yield Mistake("weight decay ignores the schedule", times(lambda c: c.scenario.optimizer.rate / c.rate))
    yield Mistake("weight decay is applied to the weights from after the update, and not before it", afterwards)
    yield Mistake("weight decay has the wrong sign", times(lambda c: -1))


def _of_batch_norm() -> Iterator[Mistake]:
    def with_decay(change: Callable[[float], float]) -> Rule:
        def rule(c: Cycle) -> Update:
            problem = c.scenario.problem
            layers = (x._replace(decay=change(x.decay)) if isinstance(x, BatchNorm) else x for x in problem.layers)
            return _set(problem=dataclasses.replace(problem, layers=tuple(layers)))(c)

        return rule

    yield Mistake("batch norm's moving statistics are never updated", with_decay(lambda decay: 1.0))
    yield Mistake("batch norm's moving statistics are updated twice a step", with_decay(lambda decay: decay**2))
    yield Mistake("batch norm's decay weighs the batch, and not the average", with_decay(lambda decay: 1 - decay))


def _ignored_settings(scenario: Scenario) -> Iterator[tuple[str, Rule]]:
    words = {
        "clip_global_norm": "the gradients are not clipped",
        "clip_norm": "the gradients are not clipped",
        "clip_value": "the gradients are not clipped",
        "multipliers": "the gradient multipliers are ignored",
        "train_only": "frozen variables are trained",
        "schedule": "the learning rate schedule is ignored",
        "curve": "the learning rate schedule is ignored",
        "weight_decay": "weight decay is not applied",
        "no_decay": "weight decay is applied to the variables that are excluded from it",
        "group_rates": "every parameter group has the same learning rate",
        "weight_penalty": "the regularization loss on the weights is left out",
        "activity_penalty": "the regularization loss on the activations is left out",
        "non_negative": "the constraint is not applied",
        "frozen_statistics": "a frozen batch norm layer runs in training mode",
    }
    if scenario.curve and scenario.curve.kind == "plateau":
        words["curve"] = "the learning rate was not reduced on this plateau"
    plain = Scenario(scenario.problem)
    for name, cause in words.items():
        if getattr(scenario, name):
            yield cause, _set(**{name: getattr(plain, name)})
    if scenario.multipliers:
        squared = {name: factor**2 for name, factor in scenario.multipliers.items()}
        yield "the gradient multipliers are applied twice", _set(multipliers=squared)
        cause = "the multipliers scale the update, and not the gradient"
        yield cause, _set(multipliers={}, group_rates=scenario.multipliers)
    for name in scenario.trained:
        yield f"{name} is not trained", _set(train_only=tuple(other for other in scenario.trained if other != name))


def _is_resumed(cycle: Cycle) -> bool:
    return cycle.resumed_at is not None


def _begins_an_epoch(cycle: Cycle) -> bool:
    return cycle.finished == cycle.epoch_began_at


def _when(holds: Callable[[Cycle], bool], rule: Rule) -> Rule:
    return lambda c: rule(c) if holds(c) else c.update()


def _set(**settings: object) -> Rule:
    return lambda c: c.but(scenario=c.scenario.but(**settings)).update()


def _shifted(steps: int) -> Rule:
    return lambda c: c.but(position=max(c.position + steps, 0)).update()


def _folded(steps_past_the_end: int, curve: Curve) -> int:
    """The position on a cosine's first half wave that has the value of a later one."""
    return curve.warmup + abs(curve.length - steps_past_the_end % (2 * curve.length))


def _restarting(first: bool = False, second: bool = False, updates: int | None = None) -> Rule:
    return lambda c: c.update()._replace(tamper=lambda name, state: state.restart(first, second, updates))


def _counting_tensors(direction: int) -> Rule:
    def rule(c: Cycle) -> Update:
        names = c.scenario.trained[::direction]
        counts = {name: c.finished * len(names) + index for index, name in enumerate(names)}
        return c.update()._replace(tamper=lambda name, state: state.restart(updates=counts[name]))

    return rule


def _starting_from(values: Arrays) -> Rule:
    def rule(c: Cycle) -> Update:
        update = c.but(variables={**c.variables, **values}).update()
        return update._replace(statistics={**values, **update.statistics})

    return rule


def _on_batch(number: Callable[[Cycle], int]) -> Rule:
    return lambda c: c.but(shares=[Share(c.scenario.problem.batch(number(c)))]).update()


def _weighted(weight: Callable[[Cycle, Share], float]) -> Rule:
    return lambda c: c.but(shares=[share._replace(weight=weight(c, share)) for share in c.shares]).update()


def _one_micro_batch(index: int, factor: int) -> Rule:
    return _weighted(lambda c, s: factor * s.weight if s.micro_batch == c.shares[index].micro_batch else 0)


def _with_gradients(cycle: Cycle, change: Callable[[str, np.ndarray], np.ndarray]) -> Update:
    backward = cycle.backward()
    return cycle.update(backward._replace(gradients={n: change(n, each) for n, each in backward.gradients.items()}))


def _size(share: Share) -> float:
    return float(np.sum(share.batch.get("mask", len(share.batch["inputs"]))))


def _unmasked(cycle: Cycle) -> list[Share]:
    return [s._replace(batch={**s.batch, "mask": np.ones_like(s.batch["mask"])}) for s in cycle.shares]
