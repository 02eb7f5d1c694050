"""Whether the loss gets what it expects, and the updates bring it down."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np

from trainspec.watch.events import LOG_PROBABILITIES, LOGITS, PROBABILITIES, VALUES, LossInput, Regularizer, Update
from trainspec.watch.rules.registry import Seen, require, rule, some, too_few
from trainspec.watch.run import Run, grouped
from trainspec.watch.summaries import NORM, SAMPLE

_ENOUGH_STEPS = 16
# A softmax over one unit may round to just below 1.
_ALL_BUT_ONE = 1 - 1e-6


def _sites(run: Run, of_classes: bool = True) -> Iterable[list[LossInput]]:
    inputs = run.all(LossInput)
    if of_classes:
        inputs = some((one for one in inputs if one.expects != VALUES), "no known loss of classes was called")
    return grouped(inputs, lambda one: (one.where, one.function, one.expects)).values()


def _at(site: list[LossInput], problem: str) -> Seen:
    return Seen(site[0].function, problem, site[0].where)


@rule("softmax", [LossInput], "Give the loss the model's raw output, and leave the softmax or sigmoid to it.")
def softmax_twice(run: Run) -> Iterator[Seen]:
    """A softmax or a sigmoid before a loss that takes logits.

    Example:
        - loss = F.cross_entropy(logits.softmax(-1), targets)
        + loss = F.cross_entropy(logits, targets)
    """
    for site in _sites(run):
        if site[0].expects == LOGITS and all(map(_is_distribution, site)):
            yield _at(site, "takes a softmax of what a softmax has made.")
        elif site[0].expects == LOGITS and all(one.activation == "sigmoid" for one in site):
            yield _at(site, "takes logits, and gets what a sigmoid has made.")


def _is_distribution(one: LossInput) -> bool:
    return one.activation == "softmax" or ("classes" in one.normalised and 0 <= one.low < one.high)


@rule(
    "softmax", [LossInput], "Take the softmax over the classes, as a rule the last axis. For one unit, use a sigmoid."
)
def softmax_over_the_wrong_axis(run: Run) -> Iterator[Seen]:
    """A softmax over the batch, or over one unit.

    Example:
        - loss = F.nll_loss(logits.log_softmax(0), targets)
        + loss = F.nll_loss(logits.log_softmax(1), targets)
    """
    for site in _sites(run):
        if all(map(_is_of_one_unit, site)):
            yield _at(site, "rests on a softmax over one unit, which is always 1.")
        elif all(list(one.normalised) == ["examples"] for one in site):
            yield _at(site, "gets a prediction that sums to one over the batch, not over the classes.")


def _is_of_one_unit(one: LossInput) -> bool:
    return one.classes == 1 or (one.expects == PROBABILITIES and one.low > _ALL_BUT_ONE and one.shape[-1:] == (1,))


@rule("softmax", [LossInput], "Move the axis of the classes with transpose or permute. A view keeps the old order.")
def view_in_place_of_a_transpose(run: Run) -> Iterator[Seen]:
    """Logits whose classes a view has mixed with other positions.

    Example:
        - loss = F.cross_entropy(logits.view(batch, classes, length), targets)
        + loss = F.cross_entropy(logits.transpose(1, 2), targets)
    """
    for site in _sites(run):
        if all(one.viewed_from for one in site):
            shapes = f"{list(site[0].viewed_from)} as {list(site[0].shape)}"
            yield _at(site, f"gets a view of {shapes}, which mixes the classes of different positions.")


@rule("logits", [LossInput], "Give logits to cross_entropy or with from_logits=True. Give nll_loss a log_softmax.")
def misread_logits(run: Run) -> Iterator[Seen]:
    """Logits that are read as probabilities or as log-probabilities.

    Example:
        - loss = F.nll_loss(logits, targets)
        + loss = F.cross_entropy(logits, targets)
    """
    for site in _sites(run):
        expects, low, high = site[0].expects, min(one.low for one in site), max(one.high for one in site)
        if (expects == PROBABILITIES and (low < -1e-3 or high > 1.001)) or (
            expects == LOG_PROBABILITIES and high > 1e-3
        ):
            yield _at(site, f"takes {expects}, and gets values from {low:.3g} to {high:.3g}.")


@rule("broadcast", [LossInput], "Give the prediction and the target the same shape, with squeeze or reshape.")
def broadcast(run: Run) -> Iterator[Seen]:
    """A column of predictions against a vector of targets.

    Example:
        - loss = ((model(x) - y) ** 2).mean()
        + loss = ((model(x).squeeze(1) - y) ** 2).mean()
    """
    for site in _sites(run, of_classes=False):
        if all(map(_is_crossed, site)):
            shape, target = list(site[0].shape), list(site[0].target_shape)
            square = [shape[0] or target[0]] * 2
            yield _at(site, f"broadcasts a prediction of shape {shape} with a target of {target} to {square}.")


def _is_crossed(one: LossInput) -> bool:
    flat, column = sorted([tuple(one.shape), tuple(one.target_shape)], key=len)
    return len(flat) == 1 and column[1:] == (1,) and flat[0] != 1 and flat[0] in (column[0], None)


@rule("penalty", [Regularizer], "Add it to the loss once, as a tensor: sum(model.losses), get_regularization_loss().")
def miscounted_regularizer(run: Run) -> Iterator[Seen]:
    """A regularization loss that gives no gradient, or is in the loss twice.

    Not: One that is added by hand.

    Example:
        - loss = mse(y, model(x, training=True))
        + loss = mse(y, model(x, training=True)) + sum(model.losses)
    """
    for name, events in grouped(run.all(Regularizer), lambda one: one.name).items():
        _, where, times = max(events, key=lambda one: one.times)
        if times != 1:
            yield Seen(name, f"is in the loss {times} times." if times else "gives the loss no gradient.", where)


@rule("ascent", [Update], "Check the sign of the loss and of the update, or lower the learning rate.")
def climbing(run: Run) -> Iterator[Seen]:
    """Updates that go up the gradient, or a loss that runs away, up or down.

    Not: `maximize=True`. A GAN's losses. A policy's loss.

    Example:
        - weight.data += learning_rate * weight.grad
        + weight.data -= learning_rate * weight.grad
    """
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    require(any(update.gradients for update in run.updates), "no update's gradients were seen")
    for name, updates in run.updates_by.items():
        if len(updates) < _ENOUGH_STEPS or any(update.maximizes for update in updates):
            continue
        uphill = sum(_slope(before, after) > 0 for before, after in zip(updates, updates[1:]))
        losses = np.array([run.loss_of(update) for update in updates], float)
        if uphill >= 0.9 * (len(updates) - 1):
            problem = f"moves the weights up the gradient, in {uphill} of {len(updates) - 1} updates."
            yield Seen(name, problem, updates[0].where)
        elif len(run.updates_by) == 1 and not run.is_policy and np.isfinite(losses).all():
            yield from _running_away(losses, run.gradients[updates[0].sources[-1]].where)


def _slope(before: Update, after: Update) -> float:
    """The update times the gradient, over their samples."""
    slope = 0.0
    with np.errstate(all="ignore"):
        for name, gradient in after.gradients.items():
            if gradient[NORM] and name in before.weights and name in after.weights:
                slope += (after.weights[name] - before.weights[name])[SAMPLE] @ gradient[SAMPLE]
    return slope


def _running_away(losses: np.ndarray, where: str) -> Iterator[Seen]:
    start, quarters = float(np.median(losses[:3])), [float(np.median(part)) for part in np.array_split(losses, 4)]
    falls, end = -np.diff(quarters), quarters[-1]
    course = f"from {start:.3g} to {end:.3g} in {len(losses)} updates"
    # A loss that has a floor slows down as it nears it.
    speeds_up = start < 0 and end < min(2 * start, -3) and falls[2] > 1.5 * max(falls[:2])
    if (falls > 0).all() and (speeds_up or (end < -50 * max(abs(start), 1) and falls[2] > falls[0] / 2)):
        yield Seen("the loss", f"falls without a floor, {course}, as one with the wrong sign does.", where)
    elif start > 0 and end > 10 * start and (falls < 0).all():
        yield Seen("the loss", f"climbs {course}. The learning rate may be too high.", where, sure=end > 1000 * start)
