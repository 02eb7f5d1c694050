"""What the behaviour tier asks of an adapter, and what it gets back."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple

from trainspec.spec.errors import check_name
from trainspec.spec.events import Event
from trainspec.spec.features import MORE_OPTIMIZERS, OPTIMIZERS, SCENARIO_FIELDS
from trainspec.spec.settings import (
    CURVES,
    EPOCH,
    SEEDINGS,
    SHARED,
    UNITS,
    UPDATE,
    Curve,
    Data,
    Every,
    Rivals,
    Stopping,
    Validation,
)
from trainspec_fixtures.problems import BatchNorm, Dropout, Embedding, Problem

if sys.version_info >= (3, 8):
    from typing import Protocol
else:
    from typing_extensions import Protocol

CPU, GPU = "cpu", "gpu"
SCHEDULES = ("exponential_decay", "natural_exp_decay", "inverse_time_decay")
DTYPES = ("float32", "float64", "bfloat16", "mixed_bfloat16")


class Optimizer(NamedTuple):
    """A scenario's optimizer, by name, with its settings. `rate` is the learning rate.

    The defaults are exact in float32. These are the formulas for a gradient g at update t, in the default dialect.
    Optimizer state starts at 0 unless said otherwise.

        sgd        w -= rate * g
        momentum   v = momentum * v + g;  w -= rate * v
        adam       m = beta1 * m + (1 - beta1) * g;  a = beta2 * a + (1 - beta2) * g²;
                   w -= rate * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(a) + epsilon)
        adagrad    a += g²;  w -= rate * g / sqrt(a)
        rmsprop    a = rho * a + (1 - rho) * g², from a = 1;  w -= rate * g / sqrt(a + epsilon)
        ftrl       z += g - (sqrt(a + g²) - sqrt(a)) * w / rate;  a += g²;  w = -rate * z / sqrt(a)

    Each of the rest is a feature. m and a are Adam's by default, M is m / (1 - beta1^t), and A is a / (1 - beta2^t):

        adamw      Adam, and w -= rate * Scenario.weight_decay * w, from the w before the update
        nesterov   v = momentum * v + g;  w -= rate * (g + momentum * v)
        amsgrad    Adam, with the largest a so far in place of a
        adamax     a = max(beta2 * a, |g| + epsilon);  w -= rate * M / a
        nadam      w -= rate * (beta1 * m / (1 - beta1^(t+1)) + (1 - beta1) * g / (1 - beta1^t)) / (sqrt(A) + epsilon)
        adadelta   a = rho * a + (1 - rho) * g²;  d = g * sqrt((u + epsilon) / (a + epsilon));
                   u = rho * u + (1 - rho) * d²;  w -= rate * d
        lion       w -= rate * sign(beta1 * m + (1 - beta1) * g);  m = beta2 * m + (1 - beta2) * g
        lamb       d = M / (sqrt(A) + epsilon);  w -= rate * d * |w| / |d|, by each variable's norms
        adabelief  a = beta2 * a + (1 - beta2) * (g - m)², with the new m;  w -= rate * M / (sqrt(A) + epsilon)

    Attributes:
        epsilon: It is large, so that where it goes matters. "adagrad" has none.
        initial_accumulator: For "adagrad" and "ftrl".

    >>> optimizer = Optimizer("adam", rate=1e-3, beta2=0.999)
    """

    name: str = "sgd"
    rate: float = 0.125
    momentum: float = 0.75
    beta1: float = 0.75
    beta2: float = 0.9375
    rho: float = 0.875
    epsilon: float = 2.0**-10
    initial_accumulator: float = 0.125


class Schedule(NamedTuple):
    """A learning rate decay, with the arguments of `create_learning_rate_decay_fn`.

    Step n uses the learning rate at n - 1 finished steps. Let p = (clamp(finished steps, start, stop) - start) /
    decay_steps, rounded down for a staircase. The learning rate is multiplied by decay_rate^p, by exp(-decay_rate * p)
    ("natural_exp_decay") or by 1 / (1 + decay_rate * p) ("inverse_time_decay"), and then raised to `floor`.

    >>> halved_every_100_steps = Schedule(decay_steps=100, decay_rate=0.5, staircase=True)
    """

    kind: str = "exponential_decay"
    decay_steps: int = 4
    decay_rate: float = 0.75
    start: int = 0
    stop: int | None = None
    floor: float | None = None
    staircase: bool = False


@dataclasses.dataclass(frozen=True)
class Scenario:
    """One training run, described without any framework: its model, data, optimizer and loop.

    Gradients are multiplied first, then clipped, then applied. An unknown name is a `ValueError`.

    Attributes:
        multipliers: Factors on gradients, by variable name.
        clip_norm: The largest norm of each gradient on its own.
        clip_global_norm: The largest norm of all the trained variables' gradients together.
        train_only: The names of the variables to train; None for all.
        device: "cpu" or "gpu".
        dtype: Of the weights and the arithmetic. "mixed_bfloat16" has float32 weights.
        clip_value: The limit on each entry of a gradient.
        weight_decay: That of "adamw". `no_decay` names the variables that are spared it: biases and gains.
        group_rates: Factors on the learning rate, by variable name.
        curve: A schedule, in place of `schedule`.
        data: With this, the framework's loader goes through `problem.table`. All that follows needs it.
        replicas: How many share out each batch.
        saving: When the framework writes a checkpoint. It resumes from the newest in the workdir. With None, it
            need not write any.
        validation: When and how to validate on `problem.held_out`. None for no validation.
        stopping: Early stopping, by that validation's metric.
        cut_after: The micro-batches after which this segment of the run has a simulated crash. `Recorder` sees to that.
        keep_best: Keep the checkpoint with the best metric, and report it in `Ended`.
        restore_best: End with the weights that had the best metric.
        request_stop: The update after which a callback asks the framework to stop.
        second_fit: When training has ended, call it again with the very same objects.
        log_every: The updates between `Logged` events.
        loss_scale: What the loss is multiplied by at first, under dynamic loss scaling.
        skip_overflows: Skip an update whose gradient is not finite. A `loss_scale` does that too.
        weight_penalty: Adds this times the sum of squares of each Dense kernel to the loss.
        activity_penalty: Adds this times the sum of squares of the first layer's output, for each example on average.
        non_negative: The variables whose negative entries are set to 0 after each update.
        average: The decay of a moving average of the trained variables, which `Ended` reports.
        frozen_statistics: The user has put the BatchNorm layers in inference mode, and they are not trained.
        rivals: Train `problem` as a GAN.

    >>> from trainspec_fixtures import tables
    >>> scenario = Scenario(tables.mlp(), Optimizer("adam"), data=Data(accumulate=2))
    >>> sorted(scenario.but(clip_global_norm=1.0).features)
    ['accumulate', 'clip_global_norm', 'data']
    """

    problem: Problem
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    dtype: str = "float32"
    schedule: Schedule | None = None
    multipliers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    clip_norm: float | None = None
    clip_global_norm: float | None = None
    train_only: tuple[str, ...] | None = None
    ref_variables: bool = False
    optimize_loss: bool = False
    device: str = "cpu"
    clip_value: float | None = None
    weight_decay: float = 0.0
    no_decay: tuple[str, ...] = ()
    group_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    curve: Curve | None = None
    data: Data | None = None
    replicas: int = 1
    saving: Every | None = None
    cut_after: int | None = None
    validation: Validation | None = None
    stopping: Stopping | None = None
    keep_best: bool = False
    restore_best: bool = False
    request_stop: int | None = None
    second_fit: bool = False
    log_every: int | None = None
    loss_scale: float | None = None
    skip_overflows: bool = False
    weight_penalty: float = 0.0
    activity_penalty: float = 0.0
    non_negative: tuple[str, ...] = ()
    average: float | None = None
    frozen_statistics: bool = False
    rivals: Rivals | None = None

    def __post_init__(self) -> None:
        for value, kind in [(self.problem, Problem), (self.optimizer, Optimizer)]:
            if not isinstance(value, kind):
                raise TypeError(f"A scenario needs a {kind.__name__}, not {value!r}.")
        check_name("optimizer", self.optimizer.name, OPTIMIZERS + MORE_OPTIMIZERS)
        check_name("dtype", self.dtype, DTYPES)
        check_name("device", self.device, (CPU, GPU))
        if self.schedule is not None:
            check_name("schedule", self.schedule.kind, SCHEDULES)
        if self.curve is not None:
            check_name("curve", self.curve.kind, CURVES)
            check_name("unit of a curve", self.curve.unit, (UPDATE, EPOCH))
        if self.data is not None:
            check_name("seeding", self.data.seeding, SEEDINGS)
        if self.validation is not None and self.validation.mode is not None:
            check_name("mode", self.validation.mode, ("min", "max"))
        for every in filter(None, [self.saving, self.validation and self.validation.every]):
            check_name("unit", every.unit, UNITS)
        for name in [*self.multipliers, *self.trained, *self.no_decay, *self.group_rates, *self.non_negative]:
            check_name("trainable variable", name, self.problem.trainable)
        if self.weight_decay and self.optimizer.name != "adamw":
            raise ValueError(f"weight_decay needs the optimizer adamw, not {self.optimizer.name}.")
        names = [field.name for field in dataclasses.fields(self)]
        for name in names[names.index("replicas") :]:
            if self.data is None and getattr(self, name) != getattr(Scenario, name):
                raise ValueError(f"A scenario with `{name}` needs `data` too.")

    def but(self, **changes: Any) -> Scenario:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def trained(self) -> list[str]:
        """The names of the variables to train."""
        return self.problem.trainable if self.train_only is None else list(self.train_only)

    def in_epochs(self, until_step: int | None) -> Scenario:
        """The same run with `data`, so that an adapter needs one loop. Given batches become a table, in their order."""
        if self.data is not None:
            return self
        return self.but(data=Data(len(self.problem.batch(1)["inputs"]), None), saving=Every(until_step or 1, UPDATE))

    def for_replica(self, index: int) -> Scenario:
        """The run as one process starts it. Unless `data.seeding` is "shared", all but the first have another seed.

        They then have other initial values too, as a random initializer would give them. The first replica's count.
        """
        if not index or self.data is None or self.data.seeding == SHARED:
            return self
        return loading(self, seed=self.data.seed + index).but(problem=self.problem.with_other_start())

    @property
    def epoch_length(self) -> int:
        """The number of micro-batches in an epoch."""
        data = self.data or Data()
        full, rest = divmod(len(self.problem.table["row"]), data.batch_size)
        return min(full + bool(rest and not data.drop_last), data.batches_per_epoch or sys.maxsize)

    def score_after(self, updates: int) -> float:
        """The scripted metric of a validation that follows so many updates."""
        scores = self.validation.scores if self.validation else ()
        return scores[min(max(updates, 1), len(scores)) - 1] if scores else 0.0

    @property
    def features(self) -> set[str]:
        """The optional features that this run needs."""
        schedule, curve, data = self.schedule, self.curve, self.data or Data()
        validation = self.validation or Validation()
        kinds, names = set(map(type, self.problem.layers)), [layer.name for layer in self.problem.layers]
        needs: dict[object, object] = {
            **{name: getattr(self, name) for name in SCENARIO_FIELDS},
            "batch_norm": BatchNorm in kinds,
            "masked_batch_norm": "norm_mask" in self.problem.batch(1),
            "dropout": Dropout in kinds,
            "embedding": Embedding in kinds,
            "tied": len(set(names)) < len(names),
            self.dtype: self.dtype != "float32",
            self.optimizer.name: self.optimizer.name in ("ftrl", *MORE_OPTIMIZERS),
            "schedule_window": schedule and (schedule.start or schedule.stop or schedule.floor),
            curve and curve.kind: curve and curve.kind != "constant",
            "warmup": curve and curve.warmup,
            "curve_by_epoch": curve and curve.unit == EPOCH,
            "shuffle": data.shuffle,
            "drop_last": data.drop_last,
            "accumulate": data.accumulate > 1,
            "batches_per_epoch": data.batches_per_epoch,
            "augment": data.augment,
            data.seeding: data.seeding != SHARED,
            "reordered": self.problem.reordered,
            "default_mode": validation.mode is None or validation.metric != Validation().metric,
            "resume_validation": validation.shuffle,
            "replicas": self.replicas > 1,
            self.saving and f"save_by_{self.saving.unit}": self.saving,
            self.validation and f"validate_by_{self.validation.every.unit}": self.validation,
        }
        return {str(feature) for feature, needed in needs.items() if needed}


def loading(scenario: Scenario, **changes: Any) -> Scenario:
    """The scenario with these fields of its `data` changed."""
    return scenario.but(data=(scenario.data or Data())._replace(**changes))


def restarted(scenario: Scenario) -> Scenario:
    """The scenario of a resumed run: it has other initial values, which the trainer must ignore."""
    return scenario.but(problem=scenario.problem.with_other_start())


class Adapter(Protocol):
    """What the suite needs of a trainer: one method, which trains a `Scenario` and reports what happened.

    An adapter may also have `features`, a `dialect`, `variants` and `packages`. It need not inherit from this class.

    >>> import itertools
    >>> from torch.utils.data import DataLoader
    >>> from trainspec import pytorch
    >>> class MyTrainer:
    ...     dialect = pytorch.DIALECT
    ...     def run(self, scenario, until_step, workdir):
    ...         model = pytorch.Model(scenario)
    ...         optimizer = pytorch.optimizer_for(model)
    ...         data = scenario.in_epochs(until_step).data
    ...         loader = DataLoader(pytorch.Rows(scenario.problem.table), data.batch_size)
    ...         for batch in itertools.islice(itertools.cycle(loader), until_step):
    ...             optimizer.zero_grad()
    ...             model(batch).backward()
    ...             optimizer.step()
    ...         return model.ended()
    >>> from trainspec.checker import Checker
    >>> from trainspec_fixtures import problems
    >>> steps = Checker(MyTrainer).follows_oracle((Scenario(problems.mlp()), 7))
    """

    def run(self, scenario: Scenario, until_step: int | None, workdir: Path) -> Iterable[Event]:
        """Resume from `workdir` if it holds a run, train to `until_step`, save there, and give the events.

        In a scenario with `data`, `until_step` is None if the epochs are the limit, and `saving` says when to save.
        """
