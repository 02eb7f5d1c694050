"""The one place where an update of TensorFlow 2 mode is assembled and guarded."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Sequence, Tuple

import tensorflow as tf

from trainlib.core import _tf, gradients
from trainlib.core._tf import Tensor, Variable
from trainlib.core.arguments import as_dtype, check_clip_limit, check_count, check_non_negative, eager_mode_only
from trainlib.core.gradients import Pairs, Transform
from trainlib.eager.labels import Label, model_labels, optimizer_labels, unique
from trainlib.eager.model import Model, distinct, keyed, name_of
from trainlib.eager.objective import Objective, Window
from trainlib.eager.optimizers import GivenRates
from trainlib.eager.replicas import Replicas, rows_in, wide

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

    Args:
        loss_fn: Gives a batch's mean loss, or (mean, weight) where rows are not the unit. The layers' penalties are
            added to it. If it has a `training` parameter, that is False in validation.
        optimizer: A Keras optimizer, or a dict from each of several to the variables that it trains.
        model: A Keras model, a `tf.Module`, or a list of such or of variables.
        transform_grads_fn: Maps an update's (gradient, variable) pairs to those to apply.
        accumulate: The batches of one update. Each counts by its weight.
        options: gradient_multipliers, clip_gradients, gradient_noise_scale, learning_rate_decay_fn, decay_by,
            skip_overflows and jit_compile. The docstring of the returned step describes them.
    """
    objective = Objective("loss", loss_fn, optimizer, model)
    return TrainStep(model, [[objective]], transform_grads_fn=transform_grads_fn, accumulate=accumulate, **options)


class Outcome(NamedTuple):
    """What a batch did.

    Attributes:
        fault: 0, or the number of what was not finite, for `TrainStep._raise_for`.
        updates: 1 if the batch closed a window, even if an overflow skipped its update.
        losses: For each objective, a row of the update's loss and a 1, or else zeros. Rows can be summed.
        rate: The update's.
    """

    fault: Tensor
    updates: Tensor
    losses: Tensor
    rate: Tensor

    def then(self, later: Outcome) -> Outcome:
        rate = tf.where(later.updates > 0, later.rate, self.rate)
        return Outcome(later.fault, self.updates + later.updates, self.losses + later.losses, rate)


class TrainStep:
    """Takes turns, one for each update, and in each it trains some objectives together.

    The gradients of all replicas and of a whole window are combined, and then get noise, multipliers, clipping and
    `transform_grads_fn`, in that order. If the loss or one of them is not finite, no variable changes.

    Args:
        gradient_multipliers: Factors by a variable's path, or by its `ref()`.
        clip_gradients: The largest norm of all the gradients together.
        gradient_noise_scale: Of truncated normal noise, which a resumed run draws as the unbroken one would.
        learning_rate_decay_fn: From (rate, step) to the rate to use, such as `create_learning_rate_decay_fn` gives.
        decay_by: What that function's step counts: "step" or "epoch".
        skip_overflows: Skip an update that is not finite instead of raising, as under a `LossScaleOptimizer`.
        jit_compile: Compile the step with XLA.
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
        learning_rate_decay_fn: Callable[[Tensor, Tensor], Tensor] | None = None,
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
        self._model, self._replicas = Model(model), Replicas()
        if jit_compile and self._replicas.are_distributed:
            raise ValueError("jit_compile cannot be used under a strategy: XLA compiles for one device.")
        self._turns = [tuple(turn) for turn in turns]
        self._objectives = sorted(distinct(each for turn in turns for each in turn), key=lambda each: each.name)
        self._optimizers = [objective.optimizers for objective in self._objectives]
        self._trained = [variable for each in self._optimizers for variable in each.trained]
        for each in self._optimizers if learning_rate_decay_fn else ():
            each.check_rates_are_numbers("learning_rate_decay_fn")
        self._rates = [rate for each in self._optimizers for rate in each.rates]
        self._given_rates = GivenRates(self._rates)
        factors = gradients.multipliers_for(
            [(None, each) for each in self._trained], gradient_multipliers or {}, self._model.variables.values()
        )
        self._multipliers = dict(zip(map(id, self._trained), factors))
        self._transform_fn = transform_grads_fn and _tf.with_autograph(transform_grads_fn)
        self._accumulate, self._clip, self._noise = accumulate, clip_gradients, gradient_noise_scale
        self._decay_fn, self._decay_by = learning_rate_decay_fn, decay_by
        self._skips = skip_overflows or any(each.skips_overflows for each in self._optimizers)
        # The highest number is reported, so the loss comes last: it spoils every gradient.
        suspects = {id(variable): f"The gradient of {name_of(variable)}" for variable in self._trained[::-1]}
        self._suspects = {**suspects, **{id(objective): f"The {objective.name}" for objective in self._objectives}}
        self._fault_numbers = {owner: number for number, owner in enumerate(self._suspects, 1)}
        is_on_one_cpu = not (self._replicas.are_distributed or tf.config.list_logical_devices("GPU"))
        self._is_small = is_on_one_cpu and sum(each.shape.num_elements() for each in self._trained) < _SMALL

        # Every worker keeps these for itself, and comes to the same values.
        with _tf.outside_any_strategy(), self._replicas.on_first_device():
            firsts = [self._replicas.common_seed() if self._noise else 0, *[0] * (3 + len(set(self._turns)))]
            counters = [tf.Variable(first, dtype=tf.int64, trainable=False) for first in firsts]
            self._seed, self._updates, self._epoch, self._waiting, *skipped = counters
            self._skipped = dict(zip(dict.fromkeys(self._turns), skipped))
            self._windows = {objective: Window(objective) for objective in self._objectives if accumulate > 1}
        self._variables = {
            **self._model.variables,
            **keyed("optimizer", (variable for each in self._optimizers for variable in each.state)),
            **keyed("window", (variable for window in self._windows.values() for variable in window.variables)),
            **keyed("counter", counters),
        }
        traced = functools.partial(tf.function, autograph=False, reduce_retracing=True, jit_compile=jit_compile or None)
        by_loads = traced(lambda batch, loads: self._in_turn_on(batch))
        self._traced = lambda batch: by_loads(batch, self._model.loads)
        self._advance = self._traced if jit_compile else self._in_turn_on
        self._traced_flush = traced(lambda: self._in_turn(self._close, self._outcome()))

    def __call__(self, batch: Any) -> Any:
        """Train on a batch, and return its loss from before that. A GAN's step returns a dict of its two."""
        outcome, losses = self._traced(batch)
        self._raise_for(outcome.fault)
        named = {objective.name: loss for objective, loss in zip(self._objectives, losses)}
        return named if len(named) > 1 else losses[0]

    def flush(self) -> None:
        """Make an update of the batches that wait for their window to fill, if there are any."""
        self._raise_for(self._flushed().fault)

    def _labels(self) -> dict[str, Label]:
        """For each of `_variables`."""
        labels = model_labels(self._model.given, self._model.variables)
        found = {id(self._variables[key]): label for key, label in labels.items()}
        given = [optimizer for optimizers in self._optimizers for optimizer in optimizers.given]
        for optimizer in given:
            found.update(optimizer_labels(optimizer, found, is_alone=len(given) == 1))
        for objective, window in self._windows.items():
            sums = zip(window.variables[2:], objective.optimizers.trained)
            found.update({id(total): found[id(weight)].then(f"{objective.name} sum") for total, weight in sums})
        # The counters have only their keys, as do the loss and the weight of a window.
        return unique({key: found.get(id(variable), Label(key, key)) for key, variable in self._variables.items()})

    def _averages(self) -> list[tuple[Variable, Variable]]:
        return [pair for optimizers in self._optimizers for pair in optimizers.averages()]

    def _swap_averages(self) -> None:
        """Exchange each weight with its EMA, one at a time to spare memory. A second call undoes it."""
        for weight, average in self._averages():
            value = weight.read_value()
            weight.assign(average.read_value())
            average.assign(value)

    def _flushed(self) -> Outcome:
        return self._traced_flush() if self._windows and self._waiting > 0 else self._outcome()

    def _raise_for(self, fault: Tensor) -> None:
        skipped = f", and has been for {MOST_SKIPS_IN_A_ROW} skipped updates" if self._skips else ""
        messages = [
            "",
            *(f"{what} is inf or nan{skipped}. No variable has changed." for what in self._suspects.values()),
        ]
        if not tf.executing_eagerly():
            tf.debugging.Assert(fault == 0, [tf.gather(messages, fault)])
        elif int(fault):
            raise tf.errors.InvalidArgumentError(None, None, messages[int(fault)])

    def _outcome(
        self, fault: Any = 0, updates: Any = 0, losses: Mapping[Objective, Tensor] = {}, rate: Any = 0.0
    ) -> Outcome:
        double = functools.partial(as_dtype, dtype=tf.float64)
        rows = [[double(losses.get(each, 0.0)), double(each in losses)] for each in self._objectives]
        return Outcome(as_dtype(fault, tf.int64), as_dtype(updates, tf.int64), tf.convert_to_tensor(rows), double(rate))

    def _in_turn_on(self, batch: Any) -> tuple[Outcome, list[Tensor]]:
        return self._in_turn(
            functools.partial(self._take, batch), (self._outcome(), [math.nan] * len(self._objectives))
        )

    def _in_turn(self, act: Callable[[Turn], Any], nothing: Any) -> Any:
        """`nothing` has the form of what `act` returns."""
        kinds = list(dict.fromkeys(self._turns))
        # Out here, a Keras optimizer applies the combined gradients as they are, and can do so inside a conditional.
        with _tf.outside_any_strategy():
            if len(kinds) == 1:
                return act(kinds[0])
            kind = tf.gather(list(map(kinds.index, self._turns)), self._updates % len(self._turns))
            for place, turn in enumerate(kinds):
                nothing = self._when(kind == place, functools.partial(act, turn), nothing)
            return nothing

    def _take(self, batch: Any, turn: Turn) -> tuple[Outcome, list[Tensor]]:
        trained = set(map(id, self._trained))
        with _tf.values_before_writes([v for v in self._model.variables.values() if id(v) not in trained]) as written:
            found = {objective: objective.gradients(self._replicas, batch) for objective in turn}
        means = {objective: own for objective, (own, _) in found.items()}

        def gather() -> Outcome:
            for objective in turn:
                self._windows[objective].add(*found[objective])
            return self._when(
                self._waiting.assign_add(1) >= self._accumulate, lambda: self._close(turn), self._outcome()
            )

        if not self._windows:
            outcome = self._update(means)
        elif self._skips:  # What has overflowed spoils its window, which is then skipped.
            outcome = gather()
        else:
            outcome = self._guarded(means, _pairs_in(means), gather)
        losses = [means[each][0] if each in means else math.nan for each in self._objectives]
        if written:
            self._settle(written, batch, outcome.fault == 0, [own[0] for own in means.values()])
        return outcome, [as_dtype(loss, tf.float32) if len(losses) > 1 else loss for loss in losses]

    def _settle(self, written: Pairs, batch: Any, went_on: Tensor, losses: list[Tensor]) -> None:
        """Give all replicas the mean of their statistics, or put back what a bad batch has changed."""
        is_sound = went_on & tf.reduce_all(_are_finite(losses))
        statistics = [variable for _, variable in written if variable.dtype.is_floating]
        means, _ = self._replicas.mean(
            lambda share: (list(map(tf.convert_to_tensor, statistics)), tf.cast(rows_in(share), tf.float64)), batch
        )
        now = {id(variable): tf.cast(mean, variable.dtype) for variable, mean in zip(statistics, means)}
        for before, variable in written:
            if variable.dtype.is_floating:
                variable.assign(tf.where(is_sound, now[id(variable)], before))
            else:
                variable.assign(tf.where(went_on, variable, before))

    def _close(self, turn: Turn) -> Outcome:
        self._waiting.assign(0)
        return self._update({objective: self._windows[objective].empty() for objective in turn})

    def _update(self, means: Means) -> Outcome:
        pairs = [pair for objective, own in means.items() for pair in self._transformed(_pairs_in({objective: own}))]

        def apply() -> Outcome:
            rates = [objective.optimizers.apply(pairs, self._decay if self._decay_fn else None) for objective in means]
            self._updates.assign_add(1)
            return self._outcome(updates=1, losses={each: own[0] for each, own in means.items()}, rate=rates[0])

        # A transform of the user's, such as clipping by value, can hide an overflow.
        return self._guarded(means, pairs + _pairs_in(means) if self._transform_fn else pairs, apply)

    def _decay(self, rate: Tensor, updates: Tensor) -> Tensor:
        return self._decay_fn(rate, self._epoch.read_value() if self._decay_by == "epoch" else updates)  # type: ignore[misc]

    def _transformed(self, pairs: Pairs) -> Pairs:
        if self._noise:
            places = {id(variable): place for place, variable in enumerate(self._trained)}
            seeds = ([self._seed + places[id(variable)], self._updates] for _, variable in pairs)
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
        fault = tf.reduce_max(tf.where(are_finite, tf.constant(0, tf.int64), numbers))
        all_are = fault == 0
        if not self._skips:
            return self._when(all_are, proceed, self._outcome(fault))
        in_a_row = self._skipped[tuple(means)]
        skipped = in_a_row.assign(tf.where(all_are, tf.zeros_like(in_a_row), in_a_row + 1))
        outcome = self._when(
            all_are, proceed, self._outcome(tf.where(skipped > MOST_SKIPS_IN_A_ROW, fault, 0), updates=1)
        )
        self._updates.assign_add(tf.cast(~all_are, tf.int64))
        for objective in means:
            objective.optimizers.adjust_loss_scale(~all_are)
        return outcome

    def _when(self, condition: Tensor, act: Callable[[], Any], otherwise: Any) -> Any:
        if not self._is_small:
            return tf.cond(condition, act, lambda: otherwise)
        # A loop of one pass or none, since a conditional would keep a small step off the caller's thread.
        return tf.while_loop(lambda due, _: due, lambda *_: (False, act()), (condition, otherwise))[1]


def _pairs_in(means: Means) -> Pairs:
    return [pair for objective, own in means.items() for pair in zip(own[1:], objective.optimizers.trained)]


def _are_finite(tensors: list[Tensor]) -> Tensor:
    """For each, whether its sum is. That clears every entry in one pass."""
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    widened = (tf.cast(tensor, wide(tensor.dtype)) for tensor in tensors)
    return tf.math.is_finite(
        [tf.cast(each if each.shape.rank == 0 else tf.reduce_sum(each), dtype) for each in widened]
    )
