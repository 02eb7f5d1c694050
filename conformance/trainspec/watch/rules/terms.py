"""Whether each term of the loss trains something."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from trainspec.watch.events import Term, Update
from trainspec.watch.rules.registry import Seen, require, rule, some, too_few
from trainspec.watch.run import Run, grouped
from trainspec.watch.summaries import moved

# For each entry of a term. Rounding leaves less, and a term that is merely small has more.
_NOTHING, _ENOUGH_STEPS = 1e-6, 10
_SUBJECT = "a term of the loss"
_OWN_COPY = "Give the teacher or the reference its own frozen copy of the weights, and compare it with the student."


@rule("loss-term", [Term], "Keep it a tensor from the model to the loss: no detach, item, argmax, round or threshold.")
def term_without_gradient(run: Run) -> Iterator[Seen]:
    """A term that is detached, or has a gradient of zero.

    Not: Hinges. A weight of zero. Constants.

    Example:
        - loss = task_loss + entropy_loss.item()
        + loss = task_loss + entropy_loss
    """
    for where, terms in grouped(run.all(Term), lambda one: one.where).items():
        varies = len({one.value for one in terms}) > 1
        # One line may make several terms.
        lost = {one.updates for one in terms if one.gradient is None and one.is_detached}
        if lost == {one.updates for one in terms}:
            yield Seen(_SUBJECT, "comes from the model's output, but has lost its gradient.", where)
        elif varies and all(one.gradient == 0 and one.value > 100 * _NOTHING for one in terms):
            yield Seen(_SUBJECT, "has a gradient of zero, though its value changes.", where)
        elif varies and all(one.gradient is None and one.is_comparison and one.value > 100 * _NOTHING for one in terms):
            yield Seen(_SUBJECT, "trains nothing, as no trained weight goes into it.", where, sure=False)


@rule("loss-term", [Term, Update], _OWN_COPY)
def compared_with_itself(run: Run) -> Iterator[Seen]:
    """A term that compares the student, or the teacher, with itself.

    Not: A reference that the policy starts at.

    Example:
        - distillation = F.mse_loss(student_logits, student_logits.detach())
        + distillation = F.mse_loss(student_logits, teacher_logits.detach())
    """
    for where, terms in grouped(run.all(Term), lambda one: one.where).items():
        late = [one for one in terms if _has_moved(run, one.updates)]
        is_nil = all(one.gradient is None and one.is_comparison and one.value < 10 * _NOTHING for one in terms)
        if is_nil and len({one.updates for one in terms}) > 1:
            yield Seen(_SUBJECT, "is always zero, and no trained weight goes into it.", where)
        elif late and all(one.is_detached and one.gradient is not None and one.gradient < _NOTHING for one in late):
            if any(one.gradient or one.value < _NOTHING for one in late):
                problem = f"still has no gradient after {late[-1].updates} updates: it compares the model with itself."
                yield Seen(_SUBJECT, problem, where)


@rule("loss-term", [Update], _OWN_COPY)
def constant_loss(run: Run) -> Iterator[Seen]:
    """A loss that keeps one value while the weights move, as DPO's does if the reference is the policy.

    Example:
          with torch.no_grad():
        -     reference_log_probs = log_probs(policy, batch)
        +     reference_log_probs = log_probs(reference, batch)
    """
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    known = [updates for updates in run.updates_by.values() if None not in map(run.loss_of, updates)]
    for updates in some(known, "the loss's value was not seen"):
        losses = np.array([run.loss_of(update) for update in updates])
        # A policy's surrogate is often built to be 0 or 1 at the weights that sampled.
        is_surrogate = abs(losses[0] - np.round(losses[0])) < 1e-3
        if len(losses) >= _ENOUGH_STEPS and np.ptp(losses) <= 1e-6 * abs(losses[0]) and not is_surrogate:
            if _has_moved(run, run.steps) and run.has_new_batches:
                problem = f"is {losses[0]:.4g} in all {len(losses)} updates, though the weights move."
                yield Seen("the loss", problem, run.gradients[updates[0].sources[-1]].where)


def _has_moved(run: Run, updates: int) -> bool:
    """By enough to show in the outputs. In a warm-up, a policy stays at its reference for a while."""
    if not 1 < updates <= len(run.updates):
        return False
    first, last = (run.updates_by[run.updates[0].optimizer][:updates][at].weights for at in (0, -1))
    return bool(moved(first, last, by=1e-4))
