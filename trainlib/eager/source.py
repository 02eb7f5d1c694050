"""The state of a `tf.data.Dataset` that outlives its iterators: its RNG state, and its caches on disk."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator, Mapping

import tensorflow as tf

from trainlib.core.logdir import files
from trainlib.core.logdir.lock import Lock
from trainlib.eager import datasets


def idle(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Its iterators read nothing until they are asked, and so do not run ahead while their state is being restored."""
    options = tf.data.Options()
    options.experimental_warm_start = False
    return dataset.with_options(options)


class Source:
    """TensorFlow saves a shuffle's generator only through an iterator that still reads that shuffle, and a pipeline
    lets go of its input before its last batch is out. So each shuffle gets an iterator of its own, which is never read.

    An RNG state is a dict: of those iterators by their number, and of the variables that the dataset's functions write.

    Attributes:
        shape: What must be the same for a saved state to fit.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset, cached = idle(dataset), datasets.cached_stages(dataset)
        owners = {str(place): stage for place, stage in enumerate(datasets.seeded_stages(dataset))}
        self.shuffles = {name: iter(idle(stage)) for name, stage in owners.items()}
        self._variables: dict[str, tf.Variable] = {}
        for stage in datasets.stages_of(dataset):
            for variable in datasets.variables_written_by(stage):
                name = f"variable_{len(self._variables)}"
                owners[name], self._variables[name] = stage, variable
        self._first = {name: self._read(name) for name, stage in owners.items() if stage in cached}
        self._own_caches: dict[str, tf.data.Dataset] = {}
        self.shape = f"{int(dataset.cardinality())} {len(self.shuffles)} {tf.nest.flatten(dataset.element_spec)}"

    def rng_state(self) -> dict[str, tf.Tensor]:
        """A resume may fill a cache again, and must do that in the first epoch's order."""
        later = [name for name in [*self.shuffles, *self._variables] if name not in self._first]
        return {**self._first, **{name: self._read(name) for name in later}}

    def set_rng_state(self, state: Mapping[str, tf.Tensor]) -> None:
        """Sets what `state` has."""
        self._first.update({name: state[name] for name in self._first if name in state})
        for name, iterator in self.shuffles.items():
            if name in state:
                datasets.set_iterator_state(iterator, state[name])
        for name, variable in self._variables.items():
            if name in state:
                variable.assign(state[name])

    def unfinished_caches(self) -> list[tf.data.Dataset]:
        """Those on disk that this run is still to fill."""
        return [cache for prefix, cache in self._own_caches.items() if not _is_whole(prefix)]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """For one run, which gets the caches that are still to be filled, unless somebody else has begun them."""
        with contextlib.ExitStack() as stack:
            for prefix, cache in datasets.file_caches_in(self.dataset).items():
                if "://" not in prefix and stack.enter_context(_claimed(prefix)):
                    self._own_caches[prefix] = cache
            yield

    def _read(self, name: str) -> tf.Tensor:
        if name in self.shuffles:
            return datasets.iterator_state(self.shuffles[name])
        return self._variables[name].read_value()


def _is_whole(prefix: str) -> bool:
    return os.path.exists(f"{prefix}.index")


def _unfinished_files(prefix: str) -> list[str]:
    """Those of the shards that have a lock file. Without one, `cache_1.index` is another cache's."""
    folder, base = os.path.split(os.path.abspath(prefix))
    pattern = re.compile(rf"{re.escape(base)}_(\d+)\.(index|data-\d+-of-\d+|lockfile)(\.temp\w+)?")
    found = [each for each in map(pattern.fullmatch, files.list_names(folder)) if each]
    locked = {each[1] for each in found if each[2] == "lockfile"}
    # The lock files come last, so that a kill during their removal leaves the rest to be found.
    found.sort(key=lambda each: each[2] == "lockfile")
    return [os.path.join(folder, each[0]) for each in found if each[1] in locked]


@contextlib.contextmanager
def _claimed(prefix: str) -> Iterator[bool]:
    """Yield whether this run is the one to fill the cache, and if so clear what a killed `fit` has left of it.

    TensorFlow's lock files do not tell whether their writer lives. So `fit` holds a real lock, in a folder beside the
    cache that stays for as long as there are unfinished files. Files without that folder are somebody else's.
    """
    folder, is_whole = f"{prefix}.trainlib", _is_whole(prefix)
    lock, is_ours = Lock(folder), False
    if os.path.isdir(folder) or not (is_whole or _unfinished_files(prefix)):
        # TensorFlow will say so, if another run is writing there or nobody can.
        with contextlib.suppress(OSError):
            lock.hold()
            is_ours = True
    try:
        if is_ours:
            for path in _unfinished_files(prefix):
                files.remove(path)
        yield is_ours and not is_whole
    finally:
        lock.release()
        if is_ours and not _unfinished_files(prefix):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
