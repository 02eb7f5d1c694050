"""Optax: its optimizers, schedules and wrappers, on gradients from JAX."""

from __future__ import annotations

import functools
import itertools
import math
import pickle
from pathlib import Path
from typing import Any, Callable, Collection, Dict

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainspec import Curve, Data, Dense, Ended, EpochEnded, Event, Recorder, Scenario, Unsupported
from trainspec.spec.defaults import OPTAX, optimizer_arguments, unless_default, with_default_optimizer

needs = "optax 0.2.4 or later, with JAX 0.4.35 or later"
packages = ["optax", "jax"]
_Tree = Dict[str, jax.Array]

# Those that are not Optax's function of the same name, as it comes.
_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "momentum": optax.sgd,
    "nesterov": functools.partial(optax.sgd, nesterov=True),
    "adagrad": functools.partial(optax.adagrad, eps=0),
    "lion": functools.partial(optax.lion, weight_decay=0),
}


def _optimizer(scenario: Scenario, lr: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    name = scenario.optimizer.name
    keywords = {"beta1": "b1", "beta2": "b2", "epsilon": "eps", "initial_accumulator": "initial_accumulator_value"}
    keywords["rho"] = "decay" if name == "rmsprop" else "rho"
    arguments: dict[str, object] = {**optimizer_arguments(scenario, OPTAX, **keywords)}
    del arguments["rate"]
    if scenario.no_decay and name == "adamw":
        arguments["mask"] = {each: each not in scenario.no_decay for each in scenario.problem.trainable}
    return (_OPTIMIZERS.get(name) or getattr(optax, name))(lr, **arguments)


def _periods(curve: Curve, updates: int) -> list[int]:
    """`sgdr_schedule` must be given each one."""
    lengths = [curve.length]
    while sum(lengths) < updates:
        lengths.append(lengths[-1] * curve.growth)
    return lengths


def _learning_rate(scenario: Scenario, lr: float, updates: int) -> optax.ScalarOrSchedule:
    schedule, curve = scenario.schedule, scenario.curve
    if schedule:
        if schedule.kind == "inverse_time_decay" or schedule.stop:
            raise Unsupported("inverse time decay, or decay that stops")
        decay = math.exp(-schedule.decay_rate) if schedule.kind == "natural_exp_decay" else schedule.decay_rate
        options = {"transition_begin": schedule.start, "staircase": schedule.staircase, "end_value": schedule.floor}
        options = unless_default(options, transition_begin=0, staircase=False, end_value=None)
        return optax.exponential_decay(lr, schedule.decay_steps, decay, **options)
    if curve is None:
        return lr
    end, scales = curve.end * lr, dict.fromkeys(curve.boundaries, curve.factor)
    if curve.warmup and curve.kind == "cosine":
        least = unless_default({"end_value": end}, end_value=0)
        return optax.warmup_cosine_decay_schedule(0.0, lr, curve.warmup, curve.warmup + curve.length, **least)
    period = {"init_value": lr, "peak_value": lr, "warmup_steps": 0, "end_value": end}
    makers: dict[str, Callable[[], optax.Schedule]] = {
        "constant": lambda: optax.constant_schedule(lr),
        "linear": lambda: optax.linear_schedule(lr, end, curve.length),
        "polynomial": lambda: optax.polynomial_schedule(lr, end, curve.power, curve.length),
        "cosine": lambda: optax.cosine_decay_schedule(
            lr, curve.length, **unless_default({"alpha": curve.end}, alpha=0)
        ),
        "cosine_restarts": lambda: optax.sgdr_schedule(
            [{**period, "decay_steps": length} for length in _periods(curve, updates)]
        ),
        "piecewise": lambda: optax.piecewise_constant_schedule(lr, scales),
        "interpolated": lambda: optax.piecewise_interpolate_schedule("linear", lr, scales),
    }
    if not curve.warmup:
        return makers[curve.kind]()
    return optax.join_schedules([optax.linear_schedule(0.0, lr, curve.warmup), makers[curve.kind]()], [curve.warmup])


def _transformation(
    scenario: Scenario, updates: int, count_as: Callable[[jax.Array], jax.Array | int]
) -> optax.GradientTransformation | optax.MultiSteps:
    settings, names = scenario.optimizer, scenario.problem.trainable

    def optimizer(factor: float) -> optax.GradientTransformation:
        given = _learning_rate(scenario, settings.rate * factor, updates)
        return _optimizer(scenario, (lambda count: given(count_as(count))) if callable(given) else given)

    def only(chosen: Collection[str], transformation: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.masked(transformation, {name: name in chosen for name in names})

    frozen = set(names) - set(scenario.trained)
    steps = [only(frozen, optax.set_to_zero())]
    steps += [only([name], optax.scale(factor)) for name, factor in scenario.multipliers.items()]
    if scenario.clip_value:
        steps.append(optax.clip(scenario.clip_value))
    if scenario.clip_global_norm:
        steps.append(optax.clip_by_global_norm(scenario.clip_global_norm))
    groups = {name: str(scenario.group_rates.get(name, 1.0)) for name in names}
    by_group = {group: optimizer(float(group)) for group in groups.values()}
    steps += [optax.multi_transform(by_group, groups) if scenario.group_rates else optimizer(1.0)]
    steps += [only(scenario.non_negative, optax.keep_params_nonnegative()), only(frozen, optax.set_to_zero())]
    chained = optax.chain(*steps)
    if scenario.skip_overflows:
        chained = optax.apply_if_finite(chained, max_consecutive_errors=100)
    accumulate = scenario.data.accumulate if scenario.data else 1
    skips = optax.skip_not_finite if scenario.skip_overflows else None
    return optax.MultiSteps(chained, accumulate, should_skip_update_fn=skips) if accumulate > 1 else chained


@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.value_and_grad, argnums=2)
def _loss_and_gradients(
    layers: tuple[tuple[str, bool, bool], ...], kind: str, weights: _Tree, batch: _Tree
) -> jax.Array:
    x = batch["inputs"]
    for name, is_dense, tanh in layers:
        x = x @ weights[f"{name}/kernel"] + weights[f"{name}/bias"] if is_dense else weights[f"{name}/table"][x]
        x = jnp.tanh(x) if tanh else x
    if kind == "sigmoid":
        return optax.sigmoid_binary_cross_entropy(x, batch["labels"]).mean()
    return jnp.average(optax.softmax_cross_entropy_with_integer_labels(x, batch["labels"]), weights=batch.get("mask"))


class Loop:
    """Optax has no loader, so the batches are slices of the table, and nothing is shuffled."""

    features = {
        *("embedding", "tied", "train_only", "multipliers", "clip_global_norm", "clip_value", "non_negative"),
        *("adamw", "nesterov", "amsgrad", "adamax", "nadam", "adadelta", "lion", "lamb", "adabelief", "no_decay"),
        *("group_rates", "schedule", "schedule_window", "curve", "warmup", "linear", "polynomial", "cosine"),
        *("cosine_restarts", "piecewise", "interpolated", "data", "accumulate", "skip_overflows", "bfloat16"),
        *("resume", "save_by_epoch", "resume_pending", "average", "cosine_holds"),
    }
    dialect = {
        "adam_correction": "power",
        "adam_epsilon": "after_correction",
        "amsgrad_maximum": "after_correction",
        "rmsprop_initial_accumulator": 0.0,
        "sparse_updates": "all_rows",
        "window_weighting": "equal",
        "short_window": "carried",
        "average_start": "debiased",
    }
    count_as: Callable[[jax.Array], jax.Array | int] = staticmethod(jnp.asarray)
    compiles = False

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        # Beside a user's own tests the GPU is not hidden, and JAX would take it.
        with jax.default_device(jax.devices(scenario.device)[0]):
            return self._train(scenario, until_step, workdir)

    def _train(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        problem, recorder, saved = scenario.problem, Recorder(scenario), workdir / "state.pickle"
        data = scenario.in_epochs(until_step).data or Data()
        layers = tuple((each.name, isinstance(each, Dense), getattr(each, "tanh", False)) for each in problem.layers)
        ids = problem.table["row"]
        batches = np.split(ids, range(data.batch_size, len(ids), data.batch_size))
        last = until_step or (data.epochs or 0) * len(batches)
        transformation = _transformation(scenario, last, self.count_as)
        # Outside `jax.jit`, MultiSteps compiles its branches again at each call.
        update = jax.jit(transformation.update) if self.compiles or data.accumulate > 1 else transformation.update
        weights = {name: jnp.asarray(value, scenario.dtype) for name, value in problem.initial.items()}
        averaging = optax.ema(scenario.average or 0.0)
        state, finished = transformation.init(weights), 0
        averages, averaged = None, averaging.init(weights)
        if saved.exists():
            weights, state, averages, averaged, finished = pickle.loads(saved.read_bytes())
        recorder.finished = finished // data.accumulate

        for number in itertools.islice(itertools.count(1), finished, last):
            batch = problem.rows(batches[(number - 1) % len(batches)])
            recorder.batch(batch["row"])
            batch = {key: jnp.asarray(v, scenario.dtype) if v.dtype.kind == "f" else v for key, v in batch.items()}
            loss, gradients = _loss_and_gradients(layers, problem.loss, weights, batch)
            updates, state = update(gradients, state, weights)
            weights = optax.apply_updates(weights, updates)
            if data.accumulate == 1 or transformation.has_updated(state):
                if scenario.average:
                    averages, averaged = averaging.update(weights, averaged)
                on_gpu = all(device.platform == "gpu" for value in weights.values() for device in value.devices())
                recorder.step(loss, weights, "gpu" if on_gpu else "cpu")
            if number % len(batches) == 0:
                recorder.add(EpochEnded())
            if number == until_step or (scenario.saving and number % (len(batches) * scenario.saving.n) == 0):
                saved.write_bytes(pickle.dumps((weights, state, averages, averaged, number)))
        return [*recorder.events, Ended(weights, averages=averages)]


class CountOnTheHost(Loop):
    """A schedule is also called with a Python number, to log its learning rate or to inject it."""

    count_as = int
    # Not with accumulation, under which the count is traced.
    requirements = ["SCHEDULE-0[01]?", "SCHEDULE-020"]


class Defaults(Loop):
    """Its optimizers with no setting given, under `jax.jit` as in its guides. It is held against itself."""

    own_model = compiles = True
    requirements = ["RESUME-00[468]", "RESUME-018", "ACCUM-00[129]"]

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> list[Event]:
        return super().run(with_default_optimizer(scenario, OPTAX), until_step, workdir)


class OptaxTrainer(Loop):
    variants = {"python_count": CountOnTheHost(), "defaults": Defaults()}
