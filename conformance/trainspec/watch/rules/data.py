"""Whether training sees all of its examples, in new orders, with their own targets."""

from __future__ import annotations

import collections
from typing import Iterator

import numpy as np

from trainspec.watch.events import Coverage, FirstInput, Forward, Loader, Seeded, Targets, Update, WorkerRng
from trainspec.watch.rules.registry import Reach, Seen, require, rule, some, too_few
from trainspec.watch.run import Run, batches_of, distinct_batches, examples_of, grouped

_ENOUGH_STEPS, _ENOUGH_EXAMPLES, _ENOUGH_IN_A_BATCH = 10, 16, 8
_ONE_EPOCH, _NO_LOADER = "no second epoch was seen", "no DataLoader with a length fed the training"


@rule("same-batch", [Forward, Update], "Make the iterator once, outside the loop, advance the index, and seed once.")
def same_batch(run: Run) -> Iterator[Seen]:
    """One batch in every step, where there is more data.

    Not: Training on the whole set at once.

    Example:
          loader = DataLoader(dataset, 32)
        - for step in range(steps):
        -     train_on(next(iter(loader)))
        + for batch in loader:
        +     train_on(batch)
    """
    require(run.steps >= _ENOUGH_STEPS, too_few(_ENOUGH_STEPS))
    require(batches_of(run.trained), "no model was called with a batch")
    reseeded = [seed.where for seed, times in collections.Counter(run.all(Seeded)).items() if times >= run.steps / 2]
    # A model may get a fixed input beside its batch, such as positions or a set of queries.
    if run.has_new_batches and not reseeded:
        return
    for entry, calls in grouped(run.trained, lambda one: one.entry).items():
        batches = batches_of(calls)
        if len(batches) < _ENOUGH_STEPS or len({tuple(sorted(batch.digests)) for batch in batches}) > 1:
            continue
        loaded = max((one.epoch.batches for one in calls if one.epoch), default=0)
        pool = max(batch.cut_from for batch in batches_of(one for one in run.forwards.values() if one.entry == entry))
        evidence = ""
        if loaded > 1:
            evidence = f"though its loader has {loaded}"
        elif pool >= 4 * batches[0].size:
            evidence = f"out of {pool}"
        elif reseeded:
            evidence = f"as {reseeded[0]} sets the same seed each time"
        remark = evidence or "which is right only if that is all the data"
        problem = f"gets one batch of {batches[0].size} examples in all {run.steps} steps, {remark}."
        yield Seen(calls[0].model, problem, calls[0].where, sure=bool(evidence))


@rule(
    "augmentation",
    [Loader],
    "Seed once at the start, or add the epoch to the seed. Each worker needs its own seed.",
    Reach.PART,
)
def same_augmentation(run: Run) -> Iterator[Seen]:
    """Augmentation that repeats in each epoch or worker of PyTorch's `DataLoader`.

    Not: Data made from a seed.

    Example:
          def __getitem__(self, index):
        -     torch.manual_seed(index)
              return self.transform(self.images[index])
    """
    require(run.epochs > 1 or any(isinstance(one, WorkerRng) for one in run.others), _ONE_EPOCH)
    for loader in (one for one in run.all(Loader) if one.loader in run.trained_loaders):
        calls = [one for one in _first_fit(run, loader.loader) if one.batch]
        epochs = _by_epoch([one for one in calls if one.entry == calls[0].entry], loader.varies)
        first, second = epochs[:2] if len(epochs) > 1 else (set(), set())
        count, repeated = sum(map(len, second)), sum(map(len, first & second))
        states = [one for one in run.others if isinstance(one, WorkerRng) and one.dataset == loader.dataset]
        if loader.augments and count >= _ENOUGH_EXAMPLES and repeated >= 0.98 * count:
            problem = f"is random, yet gives the second epoch the very examples of the first ({repeated} of {count})."
            yield Seen("the augmentation", problem, loader.where)
        elif len(set(states)) < len(states):
            ((state, times),) = collections.Counter(states).most_common(1)
            problem = f"samples from {state.generator}, which {times} workers or epochs start in the same state."
            yield Seen("the augmentation", problem, loader.where)


@rule("augmentation", [Loader], "Assign what each transform returns, and return that.")
def augmentation_without_effect(run: Run) -> Iterator[Seen]:
    """A note: a dataset takes random numbers for its examples, which never differ.

    Example:
        - self.transform(image)
        + image = self.transform(image)
    """
    for loader in some((one for one in run.all(Loader) if one.loader in run.trained_loaders), _NO_LOADER):
        if loader.wastes_rng:
            problem = "takes random numbers for each example, yet always gives the same one. Is an augmentation lost?"
            yield Seen("the dataset", problem, loader.where, sure=False)


def _first_fit(run: Run, loader: int) -> list[Forward]:
    """The calls on its batches that the first optimizer learns from. A sweep rightly starts again with one seed."""
    for updates in run.updates_by.values():
        calls = [
            one for update in updates for one in run.forwards_of(update) if one.epoch and one.epoch.loader == loader
        ]
        if calls:
            return calls
    return []


def _by_epoch(calls: list[Forward], as_batches: bool) -> list[set[frozenset[int]]]:
    """Each epoch's examples. A dataset that samples anew each time may only be pairing them, so there batches count."""
    epochs = [distinct_batches(some) for some in grouped(calls, lambda one: one.epoch and one.epoch.number).values()]
    if as_batches:
        return epochs
    return [{frozenset([example]) for batch in batches for example in batch} for batches in epochs]


def _for_training(run: Run) -> list[Coverage]:
    loaders = (one for one in run.all(Coverage) if one.loader in run.trained_loaders)
    return some(loaders, _NO_LOADER)


@rule(
    "coverage", [Coverage], "Return the number of examples from __len__. Give a weighted sampler one weight for each."
)
def never_drawn(run: Run) -> Iterator[Seen]:
    """Examples beyond a dataset's length, or out of its sampler's reach.

    Not: A length that `min` caps. Subsets.

    Example:
        - sampler = WeightedRandomSampler(class_weights, len(dataset))
        + sampler = WeightedRandomSampler(class_weights[labels], len(dataset))
    """
    seen = (one for one in _for_training(run) if one.epochs or one.held)
    for loader in some(seen, "no whole epoch was seen"):
        theirs = [one for rank in run.replicas for one in rank.all(Coverage) if one.where == loader.where]
        drawn = [index for one in (loader, *theirs) for epoch in one.epochs for index in epoch]
        reach = max(drawn, default=loader.size) + 1
        if loader.held:
            problem = f"holds {loader.held} examples, but its length is {loader.size}, so the rest are never used."
            yield Seen("the dataset", problem, loader.where)
        elif not loader.is_subset and reach <= loader.size / 2 and len(drawn) >= max(_ENOUGH_EXAMPLES, 2 * reach):
            problem = f"picks only from the first {reach} of {loader.size} examples, in {len(drawn)} samples."
            yield Seen("the sampler", problem, loader.where, loader.shuffles)


@rule("coverage", [Coverage], "Return the number of batches from a batch sampler's __len__, not that of examples.")
def wrong_length(run: Run) -> Iterator[Seen]:
    """A loader's length, by which schedules and validations are timed, is off twofold.

    Not: A close estimate.

    Example:
          def __len__(self):
        -     return len(self.examples)
        +     return math.ceil(len(self.examples) / self.batch_size)
    """
    for one in some(
        (one for one in _for_training(run) if one.length and one.given), "no epoch ran to its loader's end"
    ):
        if max(one.length, one.given) >= 2 * min(one.length, one.given) + 2:
            yield Seen("the loader", f"has a length of {one.length}, but gives {one.given} batches.", one.where)


@rule("coverage", [Coverage], "Look for a break in the loop, and for a limit on an epoch's batches.")
def epochs_cut_short(run: Run) -> Iterator[Seen]:
    """A note: each epoch stops at the same batch, before the loader's end.

    Example:
          for index, batch in enumerate(loader):
              train_on(batch)
        -     if index == 10:
        -         break
    """
    taken = []
    for loader in _for_training(run):
        epochs = grouped((one.epoch for one in _first_fit(run, loader.loader) if one.epoch), lambda one: one.number)
        taken.append((loader, [max(one.taken for one in calls) for calls in epochs.values()][:-1]))
    for loader, counts in some((pair for pair in taken if len(pair[1]) > 1), "no third epoch was seen"):
        is_its_length = loader.length in {one.epoch.batches for one in run.trained if one.epoch}
        if len(set(counts)) == 1 and 1 < counts[0] < 0.9 * loader.length and is_its_length and not loader.given:
            problem = f"has {loader.length} batches, of which each epoch takes only the first {counts[0]}."
            yield Seen("the loader", problem, loader.where, sure=False)


@rule(
    "shuffling",
    [Coverage],
    "Call sampler.set_epoch(epoch) before each epoch, and seed once, outside the loop.",
    Reach.ALL,
)
def same_order_each_epoch(run: Run) -> Iterator[Seen]:
    """A loader that shuffles, and gives each epoch the same order.

    Example:
          for epoch in range(epochs):
        +     sampler.set_epoch(epoch)
              train_one_epoch(loader)
    """
    orders = []
    for loader in _for_training(run):
        begun = {one.epoch.number for one in _first_fit(run, loader.loader) if one.epoch}
        orders.append((loader, loader.epochs[: len(begun)]))
    for loader, (first, *later) in some((pair for pair in orders if len(pair[1]) > 1), _ONE_EPOCH):
        if loader.shuffles and len(set(first)) >= _ENOUGH_EXAMPLES and all(list(one) == list(first) for one in later):
            yield Seen("the loader", f"shuffles, yet gives {len(later) + 1} epochs the same order.", loader.where)


def _classified(run: Run) -> list[list[tuple[Forward, Targets]]]:
    """For each classifier, its trained calls with their targets."""
    trained = {one.number: one for one in run.trained}
    pairs = [(trained[one.forward], one) for one in run.all(Targets) if one.forward in trained]
    found = [] if run.samples_actions else grouped(pairs, lambda pair: (pair[0].entry, pair[0].where)).values()
    return some((calls for calls in found if len(calls) >= _ENOUGH_STEPS), "no classifier's logits were seen")


@rule("shuffling", [Targets], "Shuffle the training examples, over the whole set.")
def batches_of_one_class(run: Run) -> Iterator[Seen]:
    """A classifier's batches each hold one class, as those of sorted data do.

    Not: A rare class.

    Example:
        - loader = DataLoader(ImageFolder(root, transform), batch_size=32)
        + loader = DataLoader(ImageFolder(root, transform), batch_size=32, shuffle=True)
    """
    large = [[pair for pair in calls if len(pair[1].classes) >= _ENOUGH_IN_A_BATCH] for calls in _classified(run)]
    for calls in some(filter(None, large), f"the batches have fewer than {_ENOUGH_IN_A_BATCH} examples"):
        batches = [targets.classes for _, targets in calls]
        pure = [classes[0] for classes in batches if len(set(classes)) == 1]
        counts = collections.Counter(pure)
        if len(pure) >= max(_ENOUGH_STEPS, len(batches) / 2) and len(counts) > 1:
            problem = f"gets a single class in {len(pure)} of {len(batches)} batches."
            yield Seen(calls[0][0].model, problem, calls[0][0].where)


@rule("targets", [Targets], "Shuffle the inputs and the labels with one permutation.")
def changing_targets(run: Run) -> Iterator[Seen]:
    """A classifier's examples get unrelated targets when they come again.

    Not: Duplicates. In-batch negatives.

    Example:
        - x, y = x[torch.randperm(len(x))], y[torch.randperm(len(y))]
        + order = torch.randperm(len(x))
        + x, y = x[order], y[order]
    """
    require(run.epochs > 1, _ONE_EPOCH)
    histories = [(calls, _targets_by_example(calls)) for calls in _classified(run)]
    comparable = (pair for pair in histories if _come_again(pair[1]) and not _are_by_place(pair[0]))
    for calls, seen in some(comparable, "too few examples with targets of their own came a second time"):
        repeated = [targets for targets in seen if len(targets) > 1]
        changed = sum(targets[0] != targets[1] for targets in repeated)
        shares = np.bincount(np.concatenate(seen)) / sum(map(len, seen))
        if changed >= max(0.7 * float(1 - shares @ shares), 0.1) * len(repeated):
            problem = f"gets another target for {changed} of {len(repeated)} examples when they come again."
            yield Seen(calls[0][0].model, problem, calls[0][0].where)


def _targets_by_example(calls: list[tuple[Forward, Targets]]) -> list[list[int]]:
    seen: dict[int, list[int]] = collections.defaultdict(list)
    for call, targets in calls:
        for example, target in zip(examples_of([call]), targets.classes):
            seen[example].append(target)
    return list(seen.values())


def _come_again(seen: list[list[int]]) -> bool:
    """Once an epoch. Otherwise the inputs have duplicates, which may well have other targets."""
    times = [len(targets) for targets in seen if len(targets) > 1]
    return len(times) >= max(4 * _ENOUGH_EXAMPLES, 0.8 * len(seen)) and bool(
        np.ptp(np.quantile(times, [0.1, 0.9])) <= 1
    )


def _are_by_place(calls: list[tuple[Forward, Targets]]) -> bool:
    """With in-batch negatives, an example's target is its place in the batch."""
    return all(len(set(targets.classes)) == len(targets.classes) for _, targets in calls)


@rule("learning", [Targets], "Check that the labels belong to the inputs, their scale, and the learning rate.")
def at_the_base_rate(run: Run) -> Iterator[Seen]:
    """A note: a classifier does no better than one that knows only how common each class is.

    Example:
        - images, labels = read(sorted(files)), read_labels(files)
        + images, labels = read(files), read_labels(files)
    """
    require(run.steps >= 4 * _ENOUGH_STEPS, too_few(4 * _ENOUGH_STEPS))
    for calls in _classified(run):
        counts = np.bincount([target for _, targets in calls for target in targets.classes])
        shares = counts[counts > 0] / counts.sum()
        base, loss = float(-shares @ np.log(shares)), np.mean([one.loss for _, one in calls[-len(calls) // 4 :]])
        if loss >= 0.98 * base > 0 and counts.sum() >= 20 * len(shares):
            evidence = f"its cross-entropy is {loss:.3g}, and the classes' frequencies alone give {base:.3g}"
            problem = f"has learnt nothing beyond the base rate in {run.steps} steps: {evidence}."
            yield Seen(calls[0][0].model, problem, calls[0][0].where, sure=False)


@rule("scaling", [FirstInput], "Divide by 255 once. ToTensor does it, and so may a layer of the model.")
def scaled_twice(run: Run) -> Iterator[Seen]:
    """8-bit inputs that are divided by 255 twice, also if they are then normalised.

    Example:
        - image = ToTensor()(picture) / 255
        + image = ToTensor()(picture)
    """
    for model, where, low, high, spread, is_image, _ in run.all(FirstInput):
        is_tiny = low >= 0 and (0.5 if is_image else 0.99) < 255 * high < 1.001
        if is_tiny or (is_image and 0 < spread < 0.03 and low < -0.4 and high < 0):
            problem = f"gets inputs from {low:.3g} to {high:.3g}, as if they had been divided by 255 twice."
            yield Seen(model, problem, where)


@rule(
    "layout", [FirstInput], "Move the channels to the front with permute or transpose. A reshape keeps the old order."
)
def reshaped_images(run: Run) -> Iterator[Seen]:
    """Colour images whose channels were moved to the front by a reshape.

    Example:
        - images = images.reshape(-1, 3, height, width)
        + images = images.permute(0, 3, 1, 2)
    """
    for one in some((one for one in run.all(FirstInput) if one.is_image), "the inputs are no images"):
        if one.is_interleaved:
            problem = "gets images whose rows hold red, green and blue in turn, as a reshape of [H, W, 3] leaves them."
            yield Seen(one.model, problem, one.where)
