"""The one place where an update of TensorFlow 2 mode is assembled and guarded."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Dict, List, Mapping, Sequence, Tuple

import tensorflow as tf

from trainlib.core import _tf, gradients
from trainlib.core.arguments import (
    Batch,
    as_dtype,
    check_clip_limit,
    check_count,
    check_non_negative,
    distinct,
    eager_mode_only,
)
from trainlib.core.gradients import Pairs, Transform
from trainlib.eager.labels import Label, model_labels, optimizer_labels, unique
from trainlib.eager.model import Model, keyed, name_of
from trainlib.eager.objective import Accumulator, Objective
from trainlib.eager.optimizers import LearningRates
from trainlib.eager.outcomes import Outcome, record
from trainlib.eager.replicas import Replicas, batch_size_of, wide

Turn = Tuple[Objective, ...]
# For each objective of a turn, its loss and then its gradients.
Means = Dict[Objective, List[Any]]
# More than a loss scale takes to fall from float32's largest number to 1.
MOST_SKIPS_IN_A_ROW = 200
# With fewer weights, handing an op to a pool of threads takes longer than the op.
_SMALL = 50_000


@eager_mode_only
def create_train_step(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    model: Any,
    transform_grads_fn: Transform | None = None,
    accumulate: int = 1,
    **options: Any,
) -> TrainStep:
    """Return a step: call it on a batch, or give it to `fit`. One made in a strategy's scope runs under it.

    Example:
        step = create_train_step(lambda batch: mse(batch[1], model(batch[0], training=True)), Adam(), model)
        loss = step((inputs, targets))

    Args:
        loss_fn: Gives a batch's mean loss, or (mean, weight) where examples are not the unit. The regularization
            losses are added to it. If it has a `training` parameter, that is False in validation.
        optimizer: A Keras optimizer, or a dict from each of several to the variables that it trains.
        model: A Keras model, a `tf.Module`, or a list of such or of variables.
        transform_grads_fn: Maps an update's (gradient, variable) pairs to those to apply.
        accumulate: The batches of one update. Each counts by its weight.
        options: gradient_multipliers, clip_gradients, gradient_noise_scale, learning_rate_decay_fn, decay_by,
            skip_overflows and jit_compile. The docstring of the returned step describes them.
    """
    objective = Objective("loss", loss_fn, optimizer, model)
    return TrainStep(model, [[objective]], transform_grads_fn=transform_grads_fn, accumulate=accumulate, **options)


class TrainStep:
    """Takes turns, one for each update, and in each it trains some objectives together.

    The gradients of all replicas and of an accumulation cycle are combined, and then get noise, multipliers, clipping
    and `transform_grads_fn`, in that order. If the loss or one of them is not finite, no variable changes.

    Args:
        gradient_multipliers: Factors by a variable's path, or by its `ref()`.
        clip_gradients: The largest norm of all the gradients together.
        gradient_noise_scale: Of truncated normal noise, which is the same in a resumed run as in an uninterrupted one.
        learning_rate_decay_fn: A function of (learning_rate, step), such as `create_learning_rate_decay_fn` gives.
        decay_by: What that function's step counts: "step" or "epoch".
        skip_overflows: Skip an update that is not finite instead of raising, as under a `LossScaleOptimizer`.
        jit_compile: Compile the step with XLA.

    Users call the step and its `flush`. Its other members are the interface that `fit` runs it through:

    Attributes:
        variables: All that a checkpoint must hold, by key.
        updates: The variable that counts them.
        epoch: The variable that `decay_by="epoch"` reads.
        advance: Takes a batch inside a function, and returns its `Outcome` and losses without raising.
        is_small: Whether it is fastest on the caller's thread.
    """

    def __init__(
        self,
        model: Any,
        turns: Sequence[Sequence[Objective]],
        *,
        transform_grads_fn: Transform | None = None,
        accumulate: int = 1,
        gradient_multipliers: Mapping[Any, Any] | None = None,
        clip_gradients: float | None = None,
        gradient_noise_scale: float | None = None,
        learning_rate_decay_fn: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
        decay_by: str = "step",
        skip_overflows: bool = False,
        jit_compile: bool = False,
    ) -> None:
        check_count("accumulate", accumulate, minimum=1)
        if clip_gradients is not None:
            check_clip_limit("clip_gradients", clip_gradients)
        check_non_negative("gradient_noise_scale", gradient_noise_scale or 0)
        if decay_by not in ("step", "epoch"):
            raise ValueError(f'decay_by must be "step" or "epoch", not {decay_by!r}.')
        self.model, self.replicas = Model(model), Replicas()
        if jit_compile and self.replicas.are_distributed:
            raise ValueError("jit_compile cannot be used under a strategy: XLA compiles for one device.")
        self.turns = [tuple(turn) for turn in turns]
        self.objectives = sorted(distinct(each for turn in turns for each in turn), key=lambda each: each.name)
        self._optimizers = [objective.optimizers for objective in self.objectives]
        self._trained = [variable for each in self._optimizers for variable in each.trained]
        plain = [optimizer for each in self._optimizers for optimizer in each.plain]
        self.optimizer_names = ", ".join(sorted(type(optimizer).__name__ for optimizer in plain))
        self.learning_rates = LearningRates(plain)
        if learning_rate_decay_fn:
            self.learning_rates.check_are_numbers("learning_rate_decay_fn")
        factors = gradients.multipliers_for(self._trained, gradient_multipliers or {}, self.model.variables.values())
        self._multipliers = dict(zip(map(id, self._trained), factors))
        self._transform_fn = transform_grads_fn and _tf.with_autograph(transform_grads_fn)
        self.accumulate, self._clip, self._noise = accumulate, clip_gradients, gradient_noise_scale
        self._decay_fn, self.decay_by = learning_rate_decay_fn, decay_by
        self._skips = skip_overflows or any(each.skips_overflows for each in self._optimizers)
        # The highest number is reported, so the loss comes last: it spoils every gradient.
        suspects = {id(variable): f"The gradient of {name_of(variable)}" for variable in self._trained[::-1]}
        self._suspects = {**suspects, **{id(objective): f"The {objective.name}" for objective in self.objectives}}
        self._fault_numbers = {owner: number for number, owner in enumerate(self._suspects, 1)}
        is_on_one_cpu = not (self.replicas.are_distributed or tf.config.list_logical_devices("GPU"))
        self.is_small = is_on_one_cpu and sum(each.shape.num_elements() for each in self._trained) < _SMALL
        self._may_fuse = is_on_one_cpu and not (self.is_small or jit_compile)

        # Every worker keeps these for itself, and comes to the same values.
        with _tf.outside_any_strategy(), self.replicas.on_first_device():
            self._seed = _counter(self.replicas.common_seed() if self._noise else 0)
            self.updates, self.epoch, self._waiting = _counter(), _counter(), _counter()
            self._skipped = {turn: _counter() for turn in dict.fromkeys(self.turns)}
            self._accumulators = {objective: Accumulator(objective) for objective in self.objectives if accumulate > 1}
        self.variables = {
            **self.model.variables,
            **keyed("optimizer", (variable for each in self._optimizers for variable in each.state)),
            **keyed("window", (variable for each in self._accumulators.values() for variable in each.variables)),
            **keyed("counter", [self._seed, self.updates, self.epoch, self._waiting, *self._skipped.values()]),
        }
        traced = functools.partial(tf.function, autograph=False, reduce_retracing=True, jit_compile=jit_compile or None)
        by_loads = traced(lambda batch, loads: self._in_turn_on(batch))
        self._traced = lambda batch: by_loads(batch, self.model.loads)
        self.advance = self._traced if jit_compile else self._in_turn_on
        self._traced_flush = traced(lambda: self._in_turn(self._close, self.no_update()))

    def __call__(self, batch: Batch) -> Any:
        """Train on a batch, and return its loss from before that. A GAN's step returns a dict of its two."""
        outcome, losses = self._traced(batch)
        self.raise_for(outcome.fault)
        named = {objective.name: loss for objective, loss in zip(self.objectives, losses)}
        return named if len(named) > 1 else losses[0]

    def flush(self) -> None:
        """Make an update of the batches of an unfinished accumulation cycle, if there are any."""
        self.raise_for(self.flush_quietly().fault)

    def labels(self) -> dict[str, Label]:
        """For each of `variables`."""
        labels = model_labels(self.model.given, self.model.variables)
        found = {id(self.variables[key]): label for key, label in labels.items()}
        given = [optimizer for optimizers in self._optimizers for optimizer in optimizers.given]
        for optimizer in given:
            found.update(optimizer_labels(optimizer, found, is_alone=len(given) == 1))
        for objective, accumulator in self._accumulators.items():
            sums = zip(accumulator.variables[2:], objective.optimizers.trained)
            found.update({id(total): found[id(weight)].then(f"{objective.name} sum") for total, weight in sums})
        # The counters have only their keys, as do the loss and the weight of an accumulator.
        return unique({key: found.get(id(variable), Label(key, key)) for key, variable in self.variables.items()})

    def averages(self) -> list[tuple[tf.Variable, tf.Variable]]:
        return [pair for optimizers in self._optimizers for pair in optimizers.averages()]

    def swap_averages(self) -> None:
        """Exchange each weight with its EMA, one at a time to spare memory. A second call undoes it."""
        for weight, average in self.averages():
            value = weight.read_value()
            weight.assign(average.read_value())
            average.assign(value)

    def batches_for(self, updates: int) -> int:
        """How many it takes from now to end that many accumulation cycles."""
        return updates * self.accumulate - (min(int(self._waiting), self.accumulate - 1) if self._accumulators else 0)

    def flush_quietly(self) -> Outcome:
        """As `flush`, without raising."""
        return self._traced_flush() if self._accumulators and self._waiting > 0 else self.no_update()

    def raise_for(self, fault: tf.Tensor) -> None:
        skipped = f", and has been for {MOST_SKIPS_IN_A_ROW} skipped updates" if self._skips else ""
        messages = [f"{what} is inf or nan{skipped}. No variable has changed." for what in self._suspects.values()]
        if not tf.executing_eagerly():
            tf.debugging.Assert(fault == 0, [tf.gather(["", *messages], fault)])
        elif int(fault):
            raise tf.errors.InvalidArgumentError(None, None, messages[int(fault) - 1])

    def no_update(self, fault: tf.Tensor | int = 0, skipped: int = 0) -> Outcome:
        """The outcome of a batch that trained nothing."""
        return Outcome(as_dtype(fault, tf.int64), record([math.nan] * len(self.objectives), skipped))

    def _in_turn_on(self, batch: Batch) -> tuple[Outcome, list[tf.Tensor]]:
        nothing = self.no_update(), [math.nan] * len(self.objectives)
        return self._in_turn(functools.partial(self._take, batch), nothing)

    def _in_turn(self, act: Callable[[Turn], Any], nothing: Any) -> Any:
        """`nothing` has the form of what `act` returns."""
        kinds = list(dict.fromkeys(self.turns))
        # Out here, a Keras optimizer applies the combined gradients as they are, and can do so inside a conditional.
        with _tf.outside_any_strategy():
            if len(kinds) == 1:
                return act(kinds[0])
            kind = tf.gather(list(map(kinds.index, self.turns)), self.updates % len(self.turns))
            for place, turn in enumerate(kinds):
                nothing = self.when(kind == place, functools.partial(act, turn), nothing)
            return nothing

    def _take(self, batch: Batch, turn: Turn) -> tuple[Outcome, list[tf.Tensor]]:
        trained = set(map(id, self._trained))
        with _tf.values_before_writes([v for v in self.model.variables.values() if id(v) not in trained]) as written:
            found = {objective: objective.gradients(self.replicas, batch) for objective in turn}
        means = {objective: own for objective, (own, _) in found.items()}

        def accumulate() -> Outcome:
            for objective in turn:
                self._accumulators[objective].add(*found[objective])
            is_full = self._waiting.assign_add(1) >= self.accumulate
            return self.when(is_full, lambda: self._close(turn), self.no_update())

        if not self._accumulators:
            outcome = self._update(means)
        elif self._skips:  # What has overflowed spoils its accumulation cycle, which is then skipped.
            outcome = accumulate()
        else:
            outcome = self._guarded(means, _pairs_in(means), accumulate)
        losses = self._losses_in(means)
        if written:
            self._settle_statistics(written, batch, outcome.fault == 0, [own[0] for own in means.values()])
        return outcome, [as_dtype(loss, tf.float32) if len(losses) > 1 else loss for loss in losses]

    def _losses_in(self, means: Means) -> list[tf.Tensor | float]:
        return [means[each][0] if each in means else math.nan for each in self.objectives]

    def _settle_statistics(self, written: Pairs, batch: Batch, went_on: tf.Tensor, losses: list[tf.Tensor]) -> None:
        """Give all replicas the mean of their statistics, or put back what a bad batch has changed."""
        is_finite = went_on & tf.reduce_all(_are_finite(losses))
        statistics = [variable for _, variable in written if variable.dtype.is_floating]

        def of_share(share: Batch) -> tuple[list[tf.Tensor], tf.Tensor]:
            return list(map(tf.convert_to_tensor, statistics)), tf.cast(batch_size_of(share), tf.float64)

        means, _ = self.replicas.mean(of_share, batch)
        now = {id(variable): tf.cast(mean, variable.dtype) for variable, mean in zip(statistics, means)}
        for before, variable in written:
            if variable.dtype.is_floating:
                variable.assign(tf.where(is_finite, now[id(variable)], before))
            else:
                variable.assign(tf.where(went_on, variable, before))

    def _close(self, turn: Turn) -> Outcome:
        self._waiting.assign(0)
        return self._update({objective: self._accumulators[objective].empty() for objective in turn})

    def _update(self, means: Means) -> Outcome:
        pairs = [pair for objective, own in means.items() for pair in self._transformed(_pairs_in({objective: own}))]

        def apply() -> Outcome:
            decay = self._decay if self._decay_fn else None
            used = [objective.optimizers.apply(pairs, decay, self._may_fuse) for objective in means]
            self.updates.assign_add(1)
            return Outcome(tf.constant(0, tf.int64), record(self._losses_in(means), 1, used[0]))

        # A transform of the user's, such as clipping by value, can hide an overflow.
        return self._guarded(means, pairs + _pairs_in(means) if self._transform_fn else pairs, apply)

    def _decay(self, base: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        return self._decay_fn(base, self.epoch.read_value() if self.decay_by == "epoch" else updates)  # type: ignore[misc]

    def _transformed(self, pairs: Pairs) -> Pairs:
        if self._noise:
            places = {id(variable): place for place, variable in enumerate(self._trained)}
            seeds = ([self._seed + places[id(variable)], self.updates] for _, variable in pairs)
            pairs = [(gradients.add_noise(g, self._noise, seed), variable) for (g, variable), seed in zip(pairs, seeds)]
        pairs = gradients.apply_multipliers(pairs, [self._multipliers[id(variable)] for _, variable in pairs])
        if self._clip is not None:
            pairs = gradients.clip_by_global_norm(pairs, self._clip)
        return gradients.as_pairs(self._transform_fn(pairs)) if self._transform_fn else pairs

    def _guarded(self, means: Means, pairs: Pairs, proceed: Callable[[], Outcome]) -> Outcome:
        checked = [(id(objective), own[0]) for objective, own in means.items()]
        checked += [(id(variable), gradient) for gradient, variable in pairs if gradient is not None]
        numbers = tf.constant([self._fault_numbers[owner] for owner, _ in checked], tf.int64)
        are_finite = _are_finite([gradients.values_of(value) for _, value in checked])
        fault = tf.reduce_max(tf.compat.v1.where(are_finite, tf.zeros(len(checked), tf.int64), numbers))
        all_finite = fault == 0
        if not self._skips:
            return self.when(all_finite, proceed, self.no_update(fault))
        in_a_row = self._skipped[tuple(means)]
        skipped = in_a_row.assign(tf.where(all_finite, tf.zeros_like(in_a_row), in_a_row + 1))
        reported = tf.where(skipped > MOST_SKIPS_IN_A_ROW, fault, 0)
        outcome = self.when(all_finite, proceed, self.no_update(reported, skipped=1))
        self.updates.assign_add(tf.cast(~all_finite, tf.int64))
        for objective in means:
            objective.optimizers.adjust_loss_scale(~all_finite)
        return outcome

    def when(self, condition: tf.Tensor, act: Callable[[], Any], otherwise: Any) -> Any:
        """`tf.cond`, in the form that suits this step."""
        if not self.is_small:
            return tf.cond(condition, act, lambda: otherwise)
        # A loop of one pass or none, since a conditional would keep a small step off the caller's thread.
        return tf.while_loop(lambda due, _: due, lambda *_: (False, act()), (condition, otherwise))[1]


def _counter(first: int = 0) -> tf.Variable:
    return tf.Variable(first, dtype=tf.int64, trainable=False)


def _pairs_in(means: Means) -> Pairs:
    return [pair for objective, own in means.items() for pair in zip(own[1:], objective.optimizers.trained)]


def _are_finite(tensors: list[tf.Tensor]) -> tf.Tensor:
    """For each, whether its sum is. That clears every entry in one pass."""
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    widened = (tf.cast(tensor, wide(tensor.dtype)) for tensor in tensors)
    return tf.math.is_finite(
        [tf.cast(each if each.shape.rank == 0 else tf.reduce_sum(each), dtype) for each in widened]
    )
