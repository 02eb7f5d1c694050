"""Whether the learning rate follows a schedule that makes sense, and the steps are counted."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from trainspec.watch.events import Scheduler, Shortened, Update
from trainspec.watch.rules.registry import Reach, Seen, require, rule, some, too_few
from trainspec.watch.run import Run, grouped

_COLLAPSED, _ENOUGH_STEPS = 1e-3, 10


@rule(
    "schedule",
    [Scheduler],
    "Call scheduler.step() after each update or each epoch, whichever its settings count.",
    Reach.ALL,
)
def scheduler_never_steps(run: Run) -> Iterator[Seen]:
    """A scheduler that never steps.

    Example:
          optimizer.step()
        + scheduler.step()
    """
    for optimizer, schedulers in grouped(run.all(Scheduler), lambda one: one.optimizer).items():
        values = {tuple(update.learning_rates) for update in run.updates_by.get(optimizer, [])}
        if len(values) == 1 and not any(scheduler.steps for scheduler in schedulers):
            # Shortened epochs have fewer updates, and a call may wait for a number of those.
            is_due = run.is_long and not (run.all(Shortened) and schedulers[-1].has_a_call)
            doubt = "" if is_due else ", and may wait for an epoch to end"
            problem = f"has not stepped in {run.steps} updates{doubt}."
            yield Seen(schedulers[-1].name, problem, schedulers[-1].where, is_due and run.steps >= _ENOUGH_STEPS)


@rule("schedule", [Update], "A schedule in epochs must step once an epoch. One in updates needs their true total.")
def collapsing_learning_rate(run: Run) -> Iterator[Seen]:
    """A learning rate that collapses at once, turns negative, or swings because its period counts the wrong steps.

    Not: Warm-up from 0.

    Example:
        - scheduler = CosineAnnealingLR(optimizer, T_max=5)  # Epochs.
        + scheduler = CosineAnnealingLR(optimizer, T_max=5 * len(loader))
          for batch in loader:
              train_on(batch)
              scheduler.step()
    """
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    require(any(update.learning_rates for update in run.updates), "no learning rate was seen")
    batches = {one.epoch.batches for one in run.trained if one.epoch}
    schedulers = {scheduler.optimizer: scheduler for scheduler in run.all(Scheduler)}
    for name, updates in run.updates_by.items():
        values = [max(map(abs, update.learning_rates)) for update in updates if update.learning_rates]
        peak, scheduler = max(values, default=0.0), schedulers.get(name)
        where = scheduler.where if scheduler else updates[0].where
        last_useful = max((step for step, value in enumerate(values, 1) if value > _COLLAPSED * peak), default=0)
        idle = len(values) - last_useful
        negative = [step for step, update in enumerate(updates, 1) if min(update.learning_rates, default=0) < 0]
        # A schedule that ends at 0 may round to just below it.
        if 1 < len(negative) < len(updates):
            yield Seen(name, f"has a negative learning rate from step {negative[0]} on.", where)
        elif idle >= _ENOUGH_STEPS and not peak:
            yield Seen(name, f"has a learning rate of 0 in all {idle} updates.", where, run.is_long)
        # After a learning rate search, which sweeps up from far below, the chosen value is small beside the peak.
        elif idle >= max(_ENOUGH_STEPS, len(values) * 0.4) and values[-1] < next(filter(None, values)):
            fall = f"from {peak:.3g} to {values[last_useful]:.3g} by step {last_useful + 1}"
            yield Seen(name, f"has a learning rate that collapses: {fall}.", where)
        elif scheduler and scheduler.half_period and scheduler.steps >= max(len(values) - 1, 3 * scheduler.half_period):
            problem = f"reaches its end in {scheduler.half_period} updates, and then swings up and down."
            yield Seen(scheduler.name, problem, where, len(values) >= _ENOUGH_STEPS and run.epochs < len(values) / 2)
        elif scheduler and scheduler.half_period and scheduler.steps >= 2 * scheduler.half_period:
            # Warm restarts may be meant, unless the period was counted in batches.
            problem = f"reaches its end after {scheduler.half_period} of its {scheduler.steps} steps, and rises again."
            yield Seen(scheduler.name, problem, where, scheduler.half_period in batches)


@rule("schedule", [Update], 'Step a warm-up after each update. In Lightning, give the scheduler "interval": "step".')
def idle_warm_up(run: Run) -> Iterator[Seen]:
    """A warm-up that holds the learning rate at 0 for many updates.

    Not: One part of a model that waits for another.

    Example:
          def configure_optimizers(self):
        -     return [optimizer], [warm_up]
        +     return [optimizer], [{"scheduler": warm_up, "interval": "step"}]
    """
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    updates = some((one for one in run.updates if one.learning_rates), "no learning rate was seen")
    idle = run.steps_in(next((at for at, one in enumerate(updates) if any(one.learning_rates)), 0))
    if idle >= _ENOUGH_STEPS:
        where = next((one.where for one in run.all(Scheduler)), updates[0].where)
        yield Seen(
            updates[0].optimizer, f"has a learning rate of 0 in its first {idle} steps, which train nothing.", where
        )


@rule("global-step", [Update], "Make the optimizer once, outside the loop. Pass global_step to exactly one optimizer.")
def miscounted_steps(run: Run) -> Iterator[Seen]:
    """A step count that is stuck, or a function's global step that does not advance by one.

    Example:
        + optimizer = torch.optim.Adam(model.parameters())
          for batch in loader:
        -     optimizer = torch.optim.Adam(model.parameters())
              train_on(batch, optimizer)
    """
    require(any(update.step_count is not None for update in run.updates), "no optimizer counts its steps")
    for name, updates in run.updates_by.items():
        counts = [update.step_count for update in updates if update.step_count is not None]
        counter, where = updates[0].counter, updates[0].where
        if counter and counts != list(range(1, len(counts) + 1)):
            yield Seen(counter, f"does not advance by one a step: after each, it has gained {counts[:7]}.", where)
        elif len(counts) >= _ENOUGH_STEPS and len(set(counts)) == 1:
            yield Seen(name, f"has a step count that stays at {counts[0]} through {len(counts)} updates.", where)
        elif (np.diff(counts) < 0).any():
            yield Seen(name, "is made anew during training, and loses its state.", where, sure=False)
