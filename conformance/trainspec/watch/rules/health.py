"""Whether the run stays finite and bounded."""

from __future__ import annotations

import math
from typing import Iterator

import numpy as np

from trainspec.watch.events import NotFinite, Update
from trainspec.watch.rules.registry import Seen, require, rule, too_few
from trainspec.watch.run import Run
from trainspec.watch.summaries import AFTER_NORM

_ENOUGH_STEPS = 8


@rule(
    "non-finite", [], "Look for a log, a root or a division at zero, for bad input, and for too high a learning rate."
)
def not_finite(run: Run) -> Iterator[Seen]:
    """NaN or infinity in the loss or a weight.

    Not: An overflow that a loss scaler skips.

    Example:
        - loss = -torch.log(logits.softmax(-1)).gather(1, targets).mean()
        + loss = -logits.log_softmax(-1).gather(1, targets).mean()
    """
    for name, problem in run.all(NotFinite):
        yield Seen(name, problem)
    bad = [one for one in run.gradients.values() if one.loss is not None and not math.isfinite(one.loss)]
    bad_step = run.step_of[bad[0].number] if bad else math.inf
    for updates in run.updates_by.values():
        for step, update in enumerate(updates, 1):
            # The norm of finite weights can overflow.
            names = [name for name, v in update.weights.items() if np.isnan(v).any() or np.isinf(v[AFTER_NORM]).any()]
            if names and bad_step <= step:
                yield Seen("the loss", f"is {bad[0].loss} at step {bad_step}.", bad[0].where)
                return
            if names:
                though = "" if run.loss_of(update) is None else ", though the loss was"
                yield Seen(names[0], f"is not finite after step {step}{though}.", update.where)
                return
    if bad:
        problem = f"is {bad[0].loss} at step {bad_step}, and not finite {len(bad)} times in all."
        yield Seen("the loss", problem, bad[0].where, sure=len(bad) > len(run.gradients) / 2)


@rule("growth", [Update], "Keep loss.item(), not the loss. Build ops and tf.functions once, before the loop.")
def growing(run: Run) -> Iterator[Seen]:
    """Each step's graph is kept, or ops, traces or memory grow with each step.

    Not: A cache that fills in one epoch.

    Example:
        - total += loss
        + total += loss.item()
    """
    updates = max(run.updates_by.values(), key=len)
    require(len(updates) >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    last = updates[-1]
    kept, sizes, memory = map(np.array, zip(*((one.kept_graphs, one.graph_size, one.megabytes) for one in updates)))
    rises = np.diff(memory[len(memory) // 4 :])
    if kept.max() >= _ENOUGH_STEPS and (np.diff(kept) > 0).mean() > 0.7:
        where = run.gradients[last.sources[-1]].where if last.sources else last.where
        yield Seen("the graph", f"of each step stays in memory: {kept.max()} are held at once.", where)
    elif (np.diff(sizes[len(sizes) // 2 :]) > 0).mean() > 0.9:
        yield Seen("the graph", f"grows with each step, from {sizes[0]} ops or traces to {sizes[-1]}.", last.where)
    elif len(rises) >= 20 and (rises > 0.25).mean() > 0.9:
        yield Seen("memory", f"grows by {np.median(rises):.2g} MB with each step.", last.where, sure=run.epochs >= 3)
