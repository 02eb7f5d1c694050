"""Whether each update gets the gradient that is meant for it. Only PyTorch keeps gradients between calls."""

from __future__ import annotations

from typing import Iterator

from trainspec.watch.events import Clipped, Gradient, Unscaled, Update
from trainspec.watch.rules.registry import Seen, require, rule, too_few
from trainspec.watch.run import Run, distinct_batches, examples_of, grouped
from trainspec.watch.summaries import NORM

_FEW = 3


@rule(
    "gradients", [Update], "Call the optimizer's zero_grad() once for each update: after step(), or before backward()."
)
def never_cleared(run: Run) -> Iterator[Seen]:
    """PyTorch gradients that are never cleared.

    Not: Accumulation. Gradient checkpointing.

    Example:
        + optimizer.zero_grad()
          loss.backward()
          optimizer.step()
    """
    require(run.steps >= _FEW, too_few(_FEW))
    for name, updates in run.updates_by.items():
        # Two steps on one gradient are some methods' way.
        pairs = [(set(one.sources), set(later.sources)) for one, later in zip(updates, updates[1:])]
        piled = [len(later) for earlier, later in pairs if earlier & later and later - earlier]
        if len(piled) >= max(2, len(pairs) // 4):
            problem = f"applies old gradients again: {len(piled)} updates did, one of them a sum of {max(piled)}."
            yield Seen(name, problem, updates[-1].where)


@rule("gradients", [Update], "Clear the gradients only after step(), or before the first backward() of an update.")
def cleared_too_soon(run: Run) -> Iterator[Seen]:
    """Gradients that are cleared before their update.

    Not: Closures.

    Example:
          loss.backward()
        - optimizer.zero_grad()
          optimizer.step()
        + optimizer.zero_grad()
    """
    for name, updates in run.updates_by.items():
        cleared = [update for update in updates if update.was_cleared]
        if len(cleared) > len(updates) / 2:
            yield Seen(
                name, f"finds its gradients cleared, in {len(cleared)} of {len(updates)} steps.", cleared[0].where
            )
    if len(run.updates_by) > 1:
        return
    applied = {number for update in run.updates for number in update.sources}
    # Where a line's gradients are now applied and now not, they were meant to add up.
    for where, gradients in grouped(run.gradients.values(), lambda one: one.where).items():
        lost = [gradient for gradient in gradients if gradient.number not in applied]
        is_regular = len({run.step_of[gradient.number] for gradient in lost}) >= max(_FEW, 0.9 * run.steps)
        batches = [tuple(examples_of(run.forwards[n] for n in one.forwards if n in run.forwards)) for one in gradients]
        # L-BFGS and sharpness-aware training call a closure on one batch several times.
        is_closure = sum(one == later for one, later in zip(batches, batches[1:])) >= run.steps / 2
        if is_regular and len(lost) < len(gradients) and not is_closure:
            problem = f"is cleared before an update applies it, {len(lost)} times of {len(gradients)}."
            yield Seen("the gradient", problem, where)


@rule(
    "gradients", [Update], "Clear each optimizer's gradients just before its own backward(), or detach the other net."
)
def leaking(run: Run) -> Iterator[Seen]:
    """Gradients that leak from one optimizer's loss into another's.

    Example:
          discriminator_loss(discriminator(generator(noise))).backward()
          discriminator_optimizer.step()
        + generator_optimizer.zero_grad()
          generator_loss(discriminator(generator(noise))).backward()
          generator_optimizer.step()
    """
    require(len(run.updates_by) > 1, "there is one optimizer")
    applied = {name: {n for update in updates for n in update.sources} for name, updates in run.updates_by.items()}
    first_user: dict[int, str] = {}
    leaks: dict[tuple[str, str], list[int]] = {}
    for update in run.updates:
        for number in update.sources:
            other = first_user.setdefault(number, update.optimizer)
            if other != update.optimizer and update.sources[-1] not in applied[other]:
                leaks.setdefault((update.optimizer, other), []).append(number)
    for (name, other), numbers in leaks.items():
        if len(numbers) >= _FEW:
            problem = f"adds to its own gradient one that was taken for {other}, at {run.gradients[numbers[0]].where}."
            yield Seen(name, problem, run.updates_by[name][0].where)


@rule("gradients", [Update], "Step when (index + 1) % accumulation == 0, and go on adding up when it is not.")
def inverted_accumulation(run: Run) -> Iterator[Seen]:
    """An optimizer that steps after each micro-batch but every Nth.

    Not: A short last cycle of an epoch.

    Example:
        - if (index + 1) % accumulation:
        + if (index + 1) % accumulation == 0:
              optimizer.step()
    """
    require(run.steps >= 3 * _FEW, too_few(3 * _FEW))
    for name, updates in run.updates_by.items():
        doubles = [at for at, update in enumerate(updates) if len(update.sources) == 2]
        periods = {later - at for at, later in zip(doubles, doubles[1:])}
        if len(doubles) < _FEW or len(periods) > 2 or 1 in periods or any(len(one.sources) > 2 for one in updates):
            continue
        calls = run.forwards_of(updates[doubles[0]])
        # A penalty that is added now and then comes from a line of its own, or on the same batch.
        is_alike = len({run.gradients[number].where for number in updates[doubles[0]].sources}) == 1
        singles = [call.epoch for one in updates if len(one.sources) == 1 for call in run.forwards_of(one)]
        is_amid_epoch = min(periods) > 2 or any(epoch and epoch.taken < epoch.batches for epoch in singles)
        if is_alike and is_amid_epoch and len(distinct_batches(calls)) == 2 and len(singles) >= _FEW:
            problem = f"adds up two micro-batches in one of every {min(periods)} updates, and one in the others."
            yield Seen(name, problem, updates[0].where)


@rule("clipping", [Clipped], "Clip between backward() and step(). With a GradScaler, call unscale_(optimizer) first.")
def clipped_at_the_wrong_moment(run: Run) -> Iterator[Seen]:
    """In PyTorch, clipping before `backward`, after the step, or before unscaling.

    Not: A limit in scaled units.

    Example:
          scaler.scale(loss).backward()
        + scaler.unscale_(optimizer)
          clip_grad_norm_(model.parameters(), 1.0)
    """
    waiting: list[Clipped] = []
    scaled: dict[Clipped, float] = {}
    is_unscaled = False
    for event in run.events:
        if isinstance(event, Clipped) and event.is_fresh and not is_unscaled:
            waiting.append(event)
        elif isinstance(event, Unscaled):
            scaled.update((clip, event.scale) for clip in waiting if event.scale > max(1.0, 100 * clip.limit))
            is_unscaled = True
        elif isinstance(event, (Gradient, Update)):
            waiting, is_unscaled = [], False
    for clip, scale in scaled.items():
        problem = f"to {clip.limit:g} comes before unscaling, so the real limit is {clip.limit / scale:.3g}."
        yield Seen("clipping", problem, clip.where)
    # A gradient that is zero from the start looks like one that has been cleared.
    if not any(one[NORM] for update in run.updates for one in update.gradients.values()):
        return
    for where, clips in grouped(run.all(Clipped), lambda one: one.where).items():
        if len(clips) >= _FEW and not any(clip.is_fresh for clip in clips) and clips[0].limit < float("inf"):
            problem = f"has no effect: none of its {len(clips)} calls met a gradient that was yet to be applied."
            yield Seen("clipping", problem, where)
