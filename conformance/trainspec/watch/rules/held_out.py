"""Whether validation sees other examples than training, and of the same kind."""

from __future__ import annotations

import collections
from typing import Iterator

import numpy as np

from trainspec.watch.events import Forward, Update
from trainspec.watch.rules.registry import Seen, rule
from trainspec.watch.run import Run, batches_of, examples_of, grouped

_ENOUGH_EXAMPLES = 16


def _entries(run: Run) -> Iterator[tuple[list[Forward], list[list[Forward]]]]:
    """For each part of a model that is fed data: its training calls, and those of each source of validation."""
    sources = run.validations()
    for entry, trained in grouped([one for one in run.trained if one.batch], lambda one: one.entry).items():
        yield trained, [calls for calls in sources if calls[0].entry == entry and batches_of(calls)]


def _is_a_set(calls: list[Forward]) -> bool:
    """Whether they are known to go through one set of data."""
    return calls[0].is_validation or bool(calls[0].epoch)


@rule(
    "overlap", [Forward, Update], "Split the data once, before any shuffle or copy, and validate on the held-out part."
)
def trained_on_validation(run: Run) -> Iterator[Seen]:
    """Validation examples that were trained on.

    Not: A training metric beside a real validation. Duplicates in categorical data. A later refit.
    """
    for trained, sources in _entries(run):
        first_trained = {example: one.number for one in reversed(trained) for example in examples_of([one])}
        # Where examples have duplicates, as with a few categorical columns, any split has some on both sides.
        by_chance = 0.05 + 4 * _share_of_duplicates(run, trained)
        overlapping = []
        for calls in sources:
            known = {x for one in calls for x in examples_of([one]) if first_trained.get(x, np.inf) < one.number}
            count = len(set(examples_of(calls)))
            if len(known) >= max(4, by_chance * count):
                overlapping.append((calls, known, count))
        for calls, known, count in overlapping:
            is_mixed = run.epochs >= 2 and len(known) < 0.95 * count and _has_mixed_batch(calls, known)
            if is_mixed or len(overlapping) == len(sources):
                problem = f"is validated on examples that it was trained on: {len(known)} of {count}."
                yield Seen(calls[0].model, problem, calls[0].where, is_mixed or _is_a_set(calls))


def _share_of_duplicates(run: Run, trained: list[Forward]) -> float:
    """Among the examples of the first epoch. A step may use its batch more than once."""
    epoch = trained[0].epoch
    if epoch:
        first = [one for one in trained if one.epoch and one.epoch.number == epoch.number]
    else:
        first = trained[: max(1, len(trained) // max(run.epochs, 1))]
    batches = {(run.step_of[one.number], tuple(examples_of([one]))) for one in first}
    examples = [example for _, batch in batches for example in batch]
    return 1 - len(set(examples)) / max(len(examples), 1)


def _has_mixed_batch(calls: list[Forward], known: set[int]) -> bool:
    """Without a loader, one line may measure on both sets in turn. Then no fixed batch has examples of both."""
    return _is_a_set(calls) or any(batch & known and batch - known for batch in _recurring(calls))


def _recurring(calls: list[Forward]) -> list[frozenset[int]]:
    batches = collections.Counter(frozenset(batch.digests) for batch in batches_of(calls))
    return [batch for batch, times in batches.items() if times > 1]


@rule("scaling", [Forward, Update], "Put the validation data through the same scaling as the training data.")
def scaled_differently(run: Run) -> Iterator[Seen]:
    """Validation inputs that are scaled differently. Not: A series with a trend."""
    for trained, sources in _entries(run):
        ours = _moments(trained)
        measured = [(calls, theirs) for calls, theirs in zip(sources, map(_moments, sources)) if ours and theirs]
        # With one source in order, the others probe something else.
        if not all(_are_unlike(ours, theirs) for _, theirs in measured):
            continue
        for calls, theirs in measured:
            problem = (
                f"is trained on inputs of mean {ours[0]:.3g} and deviation {ours[1]:.3g}, "
                f"and validated on {theirs[0]:.3g} and {theirs[1]:.3g}."
            )
            # What never comes back may be samples that the model is making, as in diffusion.
            is_validation = _is_a_set(calls) or bool(_recurring(calls))
            yield Seen(calls[0].model, problem, calls[0].where, is_validation and ours[2] > 0)


def _moments(calls: list[Forward]) -> list[float]:
    batches = [batch for batch in batches_of(calls) if batch.moments]
    is_enough = sum(batch.size for batch in batches) >= _ENOUGH_EXAMPLES
    return list(np.median([batch.moments for batch in batches], 0)) if is_enough else []


def _are_unlike(ours: list[float], theirs: list[float]) -> bool:
    (mean, deviation, within), (its_mean, its_deviation, its_within) = ours, theirs
    with np.errstate(all="ignore"):
        ratios = np.array([its_deviation / deviation, its_within / within if within else its_deviation / deviation])
    # A series with a trend moves its mean, and varies little within an example.
    is_shifted = abs(mean - its_mean) > 1.5 * max(deviation, its_deviation) and within > deviation / 2
    return bool(is_shifted or (ratios > 1.8).all() or (ratios < 1 / 1.8).all())
