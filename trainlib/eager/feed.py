"""A place in a `tf.data.Dataset` that a checkpoint can hold: the epoch, the batch, and its RNG state."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from typing import Any, Iterator, Mapping

import tensorflow as tf

from trainlib.eager import datasets
from trainlib.eager.source import Source, idle
from trainlib.eager.step import TrainStep

_NOT_SAVEABLE = (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError, tf.errors.InvalidArgumentError)


def length_of(name: str, dataset: tf.data.Dataset) -> int:
    """Its batches, or one of TensorFlow's negative constants."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            f"{name} must be a tf.data.Dataset of whole batches, such as Dataset.from_tensor_slices(arrays).batch(32), "
            f"not a {type(dataset).__name__}."
        )
    length = int(dataset.cardinality())
    if length == 0:
        raise ValueError(f"{name} is empty.")
    return length


class Feed:
    """Makes each epoch's iterator, and saves and restores its place.

    Attributes:
        epoch: Those that are finished.
        position: The batches taken in this epoch.
    """

    def __init__(self, dataset: tf.data.Dataset, step: TrainStep) -> None:
        self.length = length_of("dataset", dataset)
        self.epoch = self.position = 0
        self.source, self._step = Source(dataset), step
        self._is_saveable = True
        self.iterator: tf.data.Iterator = None
        self._reseeded = datasets.ReseededDataset(self.source.dataset)
        period = tf.data.UNKNOWN_CARDINALITY if datasets.stages_of_type(dataset, "RepeatDataset") else self.length
        self._in_turns = RotatedTurns(len(step.turns), step.accumulate, period)

    @contextlib.contextmanager
    def opened(self, may_repeat: bool) -> Iterator[None]:
        """`may_repeat` says that there may be a second epoch, so that what would stop it is refused now."""
        self._may_repeat = may_repeat
        with self.source.opened():
            if may_repeat:
                self._dataset_from(1)
            self._start_epoch()
            try:
                yield
            finally:
                # Freeing it deletes an unfinished cache, so that must not wait until a later run has begun.
                self.iterator = None

    def check_saveable(self) -> None:
        """Warn now if it is not. A stage that is set up late shows itself only at a later save."""
        stateful = datasets.unsaveable_ops_in(self.source.dataset)
        if stateful:
            self._give_up(f"it calls Python or samples random numbers ({', '.join(stateful)})")
        self._snapshot()

    def end_epoch(self) -> None:
        next(self.iterator, None)  # A cache is complete only once its end has been asked for.
        self.epoch, self.position = self.epoch + 1, 0
        self._start_epoch()

    def first_batch(self) -> Any:
        """Without moving any shuffle on."""
        seeds = self.source.rng_state()
        batch = next(iter(self.source.dataset), None)
        self.source.set_rng_state(seeds)
        return batch

    def place(self) -> dict[str, object]:
        return {"epoch": self.epoch, "position": self.position, "shape": self.source.shape, "start": self._start}

    def tensors(self) -> dict[str, tf.Tensor]:
        """These may hold examples, in the buffers of shuffles and caches."""
        tensors = in_folder("epoch_seeds", self._seeds_at_start)
        # Saving an iterator that fills a cache splits that into shards. TensorFlow can then resume only from the last
        # one, and leaves the cache unreadable if that one is empty.
        while self.position and self._is_saveable and not self.source.unfinished_caches():
            seeds, snapshot = self.source.rng_state(), self._snapshot()
            # A pipeline that repeats may have read ahead into its next epoch in the meantime.
            if _as_bytes(seeds) == _as_bytes(self.source.rng_state()):
                tensors.update(in_folder("seeds", seeds), **snapshot)
                break
        return tensors

    def restore(self, place: Mapping[str, Any], tensors: Mapping[str, tf.Tensor]) -> None:
        self.epoch, self.position = place["epoch"], place["position"]
        if place["shape"] != self.source.shape:
            if self.position:
                warnings.warn("The dataset is not the checkpoint's, so its epoch starts again.", stacklevel=2)
            self.position = 0
            return
        seeds, start = from_folder("epoch_seeds", tensors), place.get("start", 0)
        self.iterator = None
        if "iterator" in tensors:  # It was saved when every cache was whole.
            for cache in self.source.unfinished_caches():
                self.source.set_rng_state(seeds)
                for _ in idle(cache):
                    pass
        self.source.set_rng_state(seeds)
        self._start_epoch(start)
        if "iterator" in tensors:
            try:
                datasets.set_iterator_state(self.iterator, tensors["iterator"])
                self.source.set_rng_state(from_folder("seeds", tensors))
                return
            except tf.errors.OpError:
                warnings.warn("The dataset's stages have changed. It is read up to its place.", stacklevel=2)
                self.source.set_rng_state(seeds)
                self._start_epoch(start)
        for _ in itertools.islice(self.iterator, self.position):
            pass

    def _start_epoch(self, start: int | None = None) -> None:
        """What varies between epochs follows from `start`, the step's count of updates when the epoch began."""
        self._start = int(self._step.updates) if start is None else start
        self._seeds_at_start = self.source.rng_state()
        self.iterator = iter(self._in_turns(self._dataset_from(self._start), self._start))

    def _dataset_from(self, start: int) -> tf.data.Dataset:
        is_unread = self.epoch and not self._may_repeat
        if not (start and self._reseeded.has_seeds) or is_unread or self.length == tf.data.INFINITE_CARDINALITY:
            return self.source.dataset
        try:
            return self._reseeded.copy(start)
        except (ValueError, tf.errors.OpError) as error:
            raise ValueError(
                "The dataset's random ops would draw the same numbers in every epoch, and fit cannot reseed them: "
                f"{_cause_of(error)}. Draw from a tf.random.Generator or with Keras' random layers, "
                "or end the dataset with repeat() and count in steps."
            ) from error

    def _snapshot(self) -> dict[str, tf.Tensor]:
        try:
            return {"iterator": datasets.iterator_state(self.iterator)} if self._is_saveable else {}
        except _NOT_SAVEABLE as error:
            self._give_up(_cause_of(error))
            return {}

    def _give_up(self, cause: str) -> None:
        if self._is_saveable:
            warnings.warn(
                f"The dataset's state cannot be saved: {cause}. A resume will read its epoch again up to the same "
                "batch, with the same shuffles. Whatever else is random in it may differ from an uninterrupted run.",
                stacklevel=2,
            )
        self._is_saveable = False


class RotatedTurns:
    """Reorders a dataset's batches within each cycle of a GAN's turns, so that every batch falls to each network.

    In a fixed order, a cycle whose length shares a factor with the dataset's would keep some from the discriminator.
    """

    def __init__(self, turns: int, accumulate: int, length: int) -> None:
        self._turns, self._accumulate = turns, accumulate
        self._updates_per_epoch = math.ceil(length / accumulate) if length > 0 else None
        self._rotated = functools.lru_cache(turns)(self._rotate)  # Tracing takes longer than a small epoch.

    def __call__(self, dataset: tf.data.Dataset, start: int) -> tf.data.Dataset:
        if math.gcd(self._turns, self._updates_per_epoch or 0) == 1:
            return dataset
        if self._updates_per_epoch is None:
            return self._rotated(dataset, start)
        # In each epoch a batch moves on by one turn. The second term is for those of a last cycle that is short.
        epoch = start // self._updates_per_epoch
        shift = (epoch + epoch // self._turns - start) % self._turns
        return self._rotated(dataset, shift) if shift else dataset

    def _rotate(self, dataset: tf.data.Dataset, shift: int) -> tf.data.Dataset:
        def rotate(number: tf.Tensor, columns: object) -> tf.data.Dataset:
            turns = shift
            if self._updates_per_epoch is None:  # It may repeat with any period, so no fixed pattern is safe.
                seed = [tf.constant(shift, tf.int64), number]
                turns = tf.random.stateless_uniform([], seed, 0, self._turns, tf.int64)
            cycle, batches = tf.data.Dataset.zip(columns), (-turns % self._turns) * self._accumulate
            return cycle.skip(batches).concatenate(cycle.take(batches))

        cycles = dataset.window(self._turns * self._accumulate).enumerate()
        return idle(cycles.flat_map(tf.autograph.experimental.do_not_convert(rotate)))


def _cause_of(error: Exception) -> str:
    return str(getattr(error, "message", error)).rpartition("}} ")[2].partition(" [Op:")[0].rstrip(".")


def in_folder(folder: str, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}


def from_folder(folder: str, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{folder}/")}


def _as_bytes(states: Mapping[str, tf.Tensor]) -> list[bytes]:
    return [tf.io.serialize_tensor(state).numpy() for state in states.values()]
