"""The state of a `tf.data.Dataset` that outlives its iterators: its RNG state, and its caches on disk."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator, Mapping

import tensorflow as tf

from trainlib.core import _tf
from trainlib.core._tf import Tensor
from trainlib.core.logdir import files
from trainlib.core.logdir.lock import Lock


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
        self.dataset, cached = idle(dataset), set(map(id, _tf.cached_parts(dataset)))
        seeded = {str(place): part for place, part in enumerate(_tf.seeded_parts(dataset))}
        written = [(part, variable) for part in _tf.parts_of(dataset) for variable in _tf.variables_written_by(part)]
        self.shuffles = {name: iter(idle(part)) for name, part in seeded.items()}
        self._variables = {f"variable_{place}": variable for place, (_, variable) in enumerate(written)}
        parts = {**seeded, **{name: part for name, (part, _) in zip(self._variables, written)}}
        self._first = {name: self._read(name) for name, part in parts.items() if id(part) in cached}
        self._own_caches: dict[str, tf.data.Dataset] = {}
        self.shape = f"{int(dataset.cardinality())} {len(self.shuffles)} {tf.nest.flatten(dataset.element_spec)}"

    def rng_state(self) -> dict[str, Tensor]:
        """A resume may fill a cache again, and must do that in the first epoch's order."""
        later = [name for name in [*self.shuffles, *self._variables] if name not in self._first]
        return {**self._first, **{name: self._read(name) for name in later}}

    def set_rng_state(self, state: Mapping[str, Tensor]) -> None:
        """Sets what `state` has."""
        self._first.update({name: state[name] for name in self._first if name in state})
        # From the last stage to the first, since an iterator's state includes that of its input.
        for name, iterator in self.shuffles.items():
            if name in state:
                _tf.set_iterator_state(iterator, state[name])
        for name, variable in self._variables.items():
            if name in state:
                variable.assign(state[name])

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """For a resume. TensorFlow cannot go on with a cache that a killed run left, or read one that has gone."""
        for prefix, cache in self._own_caches.items():
            if not _is_whole(prefix) and cache.cardinality() != tf.data.INFINITE_CARDINALITY:
                self.set_rng_state({name: state[name] for name in self._first if name in state})
                for _ in idle(cache):
                    pass
        self.set_rng_state(state)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """For one run."""
        with contextlib.ExitStack() as stack:
            for prefix, cache in _tf.file_caches_in(self.dataset).items():
                if "://" not in prefix and stack.enter_context(_claimed(prefix)):
                    self._own_caches[prefix] = cache
            # Whenever an iterator of an unfinished cache is freed, it deletes files. A later run's must not be there.
            stack.callback(self.shuffles.clear)
            yield

    def _read(self, name: str) -> Tensor:
        return _tf.iterator_state(self.shuffles[name]) if name in self.shuffles else self._variables[name].read_value()


def _is_whole(prefix: str) -> bool:
    return os.path.exists(f"{prefix}.index")


def _unfinished_files(prefix: str) -> list[str]:
    """Those of the shards that have a lock file. Without one, `cache_1.index` is another cache's."""
    folder, base = os.path.split(os.path.abspath(prefix))
    names = files.list_names(folder)
    shards = {name.rpartition(".")[0] for name in names if re.fullmatch(rf"{re.escape(base)}_\d+\.lockfile", name)}
    found = [name for name in names if re.sub(r"\.(index|data-\d+-of-\d+|lockfile)(\.temp\w+)?$", "", name) in shards]
    # The lock files come last, so that a kill during the removal leaves the rest to be found.
    return [os.path.join(folder, name) for name in sorted(set(found) - shards, key=lambda name: name.endswith("file"))]


@contextlib.contextmanager
def _claimed(prefix: str) -> Iterator[bool]:
    """Yield whether this run is the one to fill the cache, and if so clear what an earlier `fit` left unfinished.

    TensorFlow's lock files do not tell whether their writer lives. So `fit` holds a real lock, in a folder beside the
    cache that stays for as long as there are unfinished files. Files without that folder are somebody else's.
    """
    folder = f"{prefix}.trainlib"
    lock = Lock(folder)
    if _is_whole(prefix):
        with contextlib.suppress(tf.errors.OpError):  # The cache may be read-only.
            files.remove(folder)
        yield False
        return
    is_free = os.path.isdir(folder) or not _unfinished_files(prefix)
    if is_free:
        try:
            lock.hold()
        except OSError:  # TensorFlow will say so, if another run is writing there or nobody can.
            is_free = False
    if not is_free:
        yield False
        return
    try:
        for path in _unfinished_files(prefix):
            files.remove(path)
        yield True
    finally:
        lock.release()
        if not _unfinished_files(prefix):
            files.remove(folder)
