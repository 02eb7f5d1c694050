"""Whether validation sees the trained model, and all of its own examples, which are of the kind that it trains on."""

from __future__ import annotations

import collections
from typing import Iterator, Sequence

import numpy as np

from trainspec.watch.events import (
    Coverage,
    Event,
    FirstStepsEnded,
    Forward,
    Gathered,
    Gradient,
    Loader,
    LossValue,
    Targets,
    Update,
)
from trainspec.watch.rules.registry import NO_VALIDATION, Reach, Seen, require, rule, some
from trainspec.watch.run import Run, batches_of, distinct_batches, examples_of, grouped
from trainspec.watch.summaries import moved

_ENOUGH_EXAMPLES = 16


def _entries(run: Run) -> Iterator[tuple[list[Forward], list[list[Forward]]]]:
    """For each part of a model that is fed data: its training calls, and those of each source of validation."""
    sources = some((calls for calls in run.validations() if batches_of(calls)), NO_VALIDATION)
    for entry, trained in grouped([one for one in run.trained if one.batch], lambda one: one.entry).items():
        yield trained, [calls for calls in sources if calls[0].entry == entry]


def _is_a_set(calls: list[Forward]) -> bool:
    """Whether they are known to go through one set of data."""
    return calls[0].is_validation or bool(calls[0].epoch)


@rule(
    "overlap",
    [Forward, Update],
    "Split the data once, before any shuffle or copy, and validate on the held-out part.",
    Reach.PART,
)
def trained_on_validation(run: Run) -> Iterator[Seen]:
    """Validation examples that were trained on.

    Not: A training metric beside a real validation. Duplicates in categorical data. A later refit.

    Example:
        - train, validation = examples, examples[:200]
        + train, validation = examples[200:], examples[:200]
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


@rule("scaling", [Forward, Update], "Put the validation data through the same scaling as the training data.", Reach.ALL)
def scaled_differently(run: Run) -> Iterator[Seen]:
    """Validation inputs that are scaled differently.

    Not: A series with a trend.

    Example:
          train_images = train_images / 255
        + validation_images = validation_images / 255
    """
    for trained, sources in some(
        (pair for pair in _entries(run) if _moments(pair[0])), "the inputs are no real numbers"
    ):
        ours = _moments(trained)
        measured = [(calls, theirs) for calls, theirs in zip(sources, map(_moments, sources)) if ours and theirs]
        # With one source in order, the others probe something else.
        if not all(_are_unlike(ours, theirs) for _, theirs in measured):
            continue
        # The start of an epoch that is not shuffled may be unlike the rest, though hardly by a factor of 10.
        is_shuffled = any(one.shuffles for one in run.all(Coverage) if one.loader in run.trained_loaders)
        for calls, theirs in measured:
            is_typical = FirstStepsEnded not in run.kinds or is_shuffled or not ours[1] / 10 < theirs[1] < ours[1] * 10
            problem = (
                f"is trained on inputs of mean {ours[0]:.3g} and deviation {ours[1]:.3g}, "
                f"and validated on {theirs[0]:.3g} and {theirs[1]:.3g}."
            )
            # What never comes back may be samples that the model is making, as in diffusion.
            is_validation = _is_a_set(calls) or bool(_recurring(calls))
            yield Seen(calls[0].model, problem, calls[0].where, is_validation and ours[2] > 0 and is_typical)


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


@rule("overlap", [Forward, Update], "Fit the scaler on the training examples alone, after the split.")
def scaler_saw_validation(run: Run) -> Iterator[Seen]:
    """A table that was standardised together with its validation examples.

    Example:
        - train, validation = train_test_split(scaler.fit_transform(table))
        + train, validation = train_test_split(table)
        + train, validation = scaler.fit_transform(train), scaler.transform(validation)
    """
    pairs = [(_column_sums(trained), _column_sums(calls)) for trained, sources in _entries(run) for calls in sources]
    tables = [(ours, theirs) for ours, theirs in pairs if ours and theirs and ours[1].shape == theirs[1].shape]
    for (call, ours), (_, theirs) in some(tables, "the inputs are no table of real numbers"):
        # Only centring makes a sum vanish, and here it does so only with both sets.
        is_centred = (np.abs(ours + theirs) < 1e-3 * np.abs(ours)) & (np.abs(ours) > 1e-2)
        if is_centred.sum() >= max(3, len(ours) / 2):
            problem = (
                "gets columns whose mean is 0 over the training and validation examples together, not over its own."
            )
            yield Seen(call.model, problem, call.where)


@rule("scaling", [Forward, Update], "Fit the scaler once, on the training examples, and only transform the others.")
def scaler_fitted_again(run: Run) -> Iterator[Seen]:
    """Validation features that were scaled to a range by themselves.

    Not: Categorical columns. Scaling by example. Standardising is a note, as it may be done for each day or subject.

    Example:
          train = scaler.fit_transform(train)
        - validation = scaler.fit_transform(validation)
        + validation = scaler.transform(validation)
    """
    pairs = [(trained, calls) for trained, sources in _entries(run) for calls in sources]
    tables = (pair for pair in pairs if all(map(_extremes, pair)))
    for trained, calls in some(tables, "the inputs are no table of real numbers"):
        is_held_out = set(examples_of(calls)).isdisjoint(examples_of(trained))
        is_in_range = _is_in_range(trained) and _is_in_range(calls)
        if is_held_out and (is_in_range or (_is_centred(trained) and _is_centred(calls))):
            problem = "is validated on features that were scaled by their own statistics, and not by those of training."
            yield Seen(calls[0].model, problem, calls[0].where, is_in_range)


def _extremes(calls: list[Forward]) -> list[np.ndarray]:
    found = [one.extremes for one in batches_of(calls) if one.extremes is not None]
    return found if len({one.shape for one in found}) == 1 else []


def _is_in_range(calls: list[Forward]) -> bool:
    """Whether the continuous features go from exactly 0 or -1 to exactly 1."""
    lows, highs = np.stack(_extremes(calls), 1)
    low, high = lows.min(0), highs.max(0)
    return _are_most((np.minimum(abs(low), abs(low + 1)) < 1e-6) & (abs(high - 1) < 1e-6))


def _is_centred(calls: list[Forward]) -> bool:
    """Only a table has the sums of its columns."""
    sums = _column_sums(calls)
    return sums is not None and _are_most(np.isfinite(_extremes(calls)[0][0]) & (abs(sums[1]) < 1e-3))


def _are_most(features: np.ndarray) -> bool:
    return bool(features.sum() >= max(2, len(features) / 2))


def _column_sums(calls: list[Forward]) -> tuple[Forward, np.ndarray] | None:
    """Over the calls before the first that repeats an example."""
    seen: set[int] = set()
    sums = []
    for batch in batches_of(calls):
        if batch.columns is None or not seen.isdisjoint(batch.digests):
            break
        seen.update(batch.digests)
        sums.append(batch.columns)
    return (calls[0], np.sum(sums, 0)) if len({one.shape for one in sums}) == 1 else None


@rule(
    "validation",
    [Forward, Update],
    "Validate with drop_last=False, or let the loop take the last, shorter batch.",
    Reach.ALL,
)
def dropped_tail(run: Run) -> Iterator[Seen]:
    """Validation that leaves out its last examples, as they fill no batch.

    Example:
        - loader = DataLoader(validation, batch_size=64, drop_last=True)
        + loader = DataLoader(validation, batch_size=64)
    """
    for calls in some(run.validations(), NO_VALIDATION):
        first, epoch = calls[0], calls[0].epoch
        for loader in run.all(Coverage):
            if epoch and loader.loader == epoch.loader not in run.trained_loaders and loader.dropped:
                total = len(loader.epochs[0]) + loader.dropped
                yield Seen(
                    first.model, f"is not validated on the last {loader.dropped} of {total} examples.", loader.where
                )
        if first.batch and first.batch.first_of and not epoch:
            sizes = [one.size for one in batches_of(_with_step(run, calls, run.step_of[first.number]))]
            total, left = first.batch.first_of, first.batch.first_of - sum(sizes)
            # The last entry of a sequence is a target alone.
            if len(sizes) > 1 and len(set(sizes)) == 1 and 1 < left < sizes[0]:
                yield Seen(first.model, f"is not validated on the last {left} of {total} examples.", first.where)


@rule(
    "validation",
    [Loader],
    "Give validation a dataset of its own, with no transform that is random or works in place. Subsets share one.",
    Reach.ALL,
)
def augmented_validation(run: Run) -> Iterator[Seen]:
    """A classifier is validated only on randomly augmented examples.

    Not: For other models, it is a note.

    Example:
          train = Subset(ImageFolder(root, augment), train_ids)
        - validation = Subset(train.dataset, validation_ids)
        + validation = Subset(ImageFolder(root, center_crop), validation_ids)
    """
    sources = some((calls for calls in run.validations() if calls[0].epoch), NO_VALIDATION)
    loaders = {one.loader: one for one in run.all(Loader) if one.augments and one.varies}
    varying = [loaders.get(calls[0].epoch.loader) for calls in sources if calls[0].epoch]
    if varying[0] and all(varying) and varying[0].loader not in run.trained_loaders:
        problem = "is validated on examples that differ each time that they are read."
        yield Seen(sources[0][0].model, problem, varying[0].where, bool(run.all(Targets)))


def _with_step(run: Run, calls: list[Forward], step: int) -> list[Forward]:
    return [one for one in calls if run.step_of[one.number] == step]


@rule(
    "validation",
    [Forward, Update],
    "Add up the sums and the counts with all_reduce. In Lightning, pass sync_dist.",
    Reach.ALL,
)
def metric_of_one_rank(run: Run) -> Iterator[Seen]:
    """Ranks that validate on parts of the data, and gather nothing.

    Not: If the ranks wait for each other, it is a note.

    Example:
        + torch.distributed.all_reduce(correct)
        + torch.distributed.all_reduce(count)
          accuracy = correct / count
    """
    require(run.replicas, "there is one rank")
    theirs = {example for calls in run.replicas[0].validations() for example in examples_of(calls)}
    for calls in some(run.validations(), NO_VALIDATION):
        ours = set(examples_of(calls))
        exchanges = list(_exchanges(run.events, {one.number for one in calls}, run.has_ended))
        if theirs and len(ours & theirs) < len(ours) / 2 and exchanges and not any(True in one for one in exchanges):
            problem = (
                f"is validated on other examples on each of {len(run.replicas) + 1} ranks, and nothing is gathered."
            )
            # They may have left their results in files.
            yield Seen(calls[0].model, problem, calls[0].where, sure=not all(exchanges))


def _exchanges(events: Sequence[Event], calls: set[int], has_ended: bool) -> Iterator[set[bool]]:
    """For each validation, up to the next gradient: whether the ranks exchanged values, or waited."""
    found: set[bool] | None = None
    for event in events:
        if isinstance(event, Forward) and event.number in calls:
            found = found or set()
        elif isinstance(event, Gathered) and found is not None:
            found.add(event.has_values)
        elif isinstance(event, Gradient) and found is not None:
            yield found
            found = None
    if found is not None and has_ended:
        yield found


@rule("validation", [Forward, Update], "Update the average or the copy after each step, or validate the trained model.")
def validates_a_stale_copy(run: Run) -> Iterator[Seen]:
    """Only a copy of the model is validated, and its weights never change.

    Not: Teachers and target networks.

    Example:
          optimizer.step()
        + averaged_model.update_parameters(model)
    """
    trained, architectures = {one.model for one in run.trained}, {one.architecture for one in run.trained}
    calls = [one for one in run.forwards.values() if one.fingerprint and one.architecture in architectures]
    copies = grouped([one for one in calls if one.model not in trained], lambda one: one.model)
    for model, calls in some(copies.items(), "no copy of a trained model is called"):
        steps = {run.step_of[one.number] for one in calls}
        is_held_out = distinct_batches(calls).isdisjoint(distinct_batches(run.trained))
        if is_held_out and 2 <= len(steps) <= run.steps / 2 and not run.untrained and _recurring(calls):
            if len({one.fingerprint for one in calls}) == 1:
                problem = (
                    f"is validated in place of the trained model, and has the same weights all {len(steps)} times."
                )
                yield Seen(model, problem, calls[0].where)


@rule("validation", [Forward, Update], "Update the average after each step, before it is swapped in for validation.")
def validates_stale_weights(run: Run) -> Iterator[Seen]:
    """Weights are swapped into the model for each validation, and they never change.

    Example:
          optimizer.step()
        + ema.update()
          with ema.average_parameters():
              validate(model)
    """
    sources = some((calls for calls in run.validations() if calls[0].fingerprint), NO_VALIDATION)
    by_entry = grouped((one for calls in sources for one in calls), lambda one: one.entry).values()
    steps = [(calls, sorted({run.step_of[one.number] - 1 for one in calls} - {0})) for calls in by_entry]
    repeated = some((pair for pair in steps if len(pair[1]) >= 3), "there were fewer than 3 validations")
    moving = (pair for pair in repeated if _has_moved(run, pair[0][0].entry, pair[1][0], pair[1][-1]))
    for calls, times in some(moving, "no weight was seen to move between the validations"):
        if len({one.fingerprint for one in calls}) == 1:
            problem = f"is validated with the same weights all {len(times)} times, though training moves them."
            yield Seen(calls[0].model, problem, calls[0].where)


def _has_moved(run: Run, entry: str, start: int, end: int) -> bool:
    first, last = (run.updates[min(step, len(run.updates)) - 1].weights for step in (start, end))
    return any(name.startswith(f"{entry}.") for name in moved(first, last))


@rule(
    "learning",
    [Forward, Update],
    "Look for other scaling or labels in validation, and for stale moving statistics.",
    Reach.ALL,
)
def absurd_validation_loss(run: Run) -> Iterator[Seen]:
    """A note: a validation loss that is not finite, or ten times the loss that training started at.

    Example:
          train_targets = (train_targets - mean) / deviation
        + validation_targets = (validation_targets - mean) / deviation
    """
    validated = {one.number for calls in some(run.validations(), NO_VALIDATION) for one in calls}
    trained, pairs = {one.number for one in run.trained}, []
    for scores in grouped(run.all(LossValue), lambda one: one.function).values():
        starts = [abs(one.value) for one in scores if one.forward in trained]
        pairs += [(max(starts), one) for one in scores if one.forward in validated][-1:] if starts else []
    for start, last in some(pairs, "no validation loss was seen"):
        if not abs(last.value) <= 10 * start:
            problem = f"is {last.value:.3g}, where the training loss was at most {start:.3g}."
            yield Seen("the validation loss", problem, last.where, sure=False)
