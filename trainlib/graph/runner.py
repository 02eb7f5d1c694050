"""`Session.run` without its overhead, for runs that repeat."""

from __future__ import annotations

import copy
import functools
import math
import statistics
import time
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from trainlib.core import _tf
from trainlib.core.arguments import Feeds
from trainlib.graph.preparable import Preparable
from trainlib.graph.servers import watched
from trainlib.graph.structure import leaves

# Preparing costs as much as a few dozen runs.
_RUNS_BEFORE_PREPARING = 32
# Below this, handing work to the thread pool costs more than running ops side by side gains.
# Above it, that depends on the graph and the machine, so both ways get some runs and the faster one stays.
_INLINE_BELOW_SECS = 0.0005
_TRIAL_RUNS = 16
# Above this, the overhead is about 1%: not worth a second copy of the compiled graph.
_PREPARE_BELOW_SECS = 0.025
_MAX_PLANS = 256
_PLAIN_VALUES = (np.ndarray, np.generic, int, float, list, tuple)


class Runner:
    """Runs fetches on a session, through a callable prepared once when the same ones keep coming."""

    def __init__(self, session: tf.Session, *, prepare: bool = True, max_wait_secs: float = 7200) -> None:
        self.session = session
        self.max_wait_secs = max_wait_secs
        self._prepare = prepare and not session.sess_str
        self._plans: dict[tuple[int, ...], _Plan] = {}

    def run(
        self, fetches: Sequence[Any], feeds: Feeds, options: tf.RunOptions | None = None, run_metadata: Any = None
    ) -> list[Any]:
        """Like `Session.run` on a list of fetches."""
        if options is not None or run_metadata is not None or not self._prepare:
            run = functools.partial(self.session.run, list(fetches), feeds, options=options, run_metadata=run_metadata)
            return watched(self.session, run, self.max_wait_secs)
        # Plans are filed under their leaves, so this finds one only if nothing is nested.
        plan = self._plans.get((len(fetches), *map(id, fetches), *map(id, feeds)))
        if plan is not None:
            return plan.run(feeds)
        flat = leaves(fetches)
        key = (len(flat), *map(id, flat), *map(id, feeds))
        plan = self._plans.get(key)
        if plan is None:
            plan = _Plan(self.session, flat, list(feeds))
            if len(self._plans) < _MAX_PLANS:
                self._plans[key] = plan
        values = iter(plan.run(feeds))
        return [_nest_like(fetch, values) for fetch in fetches]


class _Plan:
    """One combination of fetches and feeds. It holds on to them, so that their ids stay theirs."""

    def __init__(self, session: tf.Session, fetches: list[Any], feed_keys: list[Any]) -> None:
        self._session = session
        self._fetches = fetches
        self._feed_keys = feed_keys
        self._runs = 0
        self._fastest = math.inf
        self._callable: Callable[..., list[Any]] | None = None
        self._positions: list[int] = []
        self._array_positions: list[int] = []
        self._feed_types: list[tuple[Any, Any]] = []
        self._valid_shapes: list[tuple[int, ...]] = []

    def run(self, feeds: Feeds) -> list[Any]:
        if self._callable is not None:
            arrays = self._as_arrays(feeds) if feeds else []
            if arrays is not None:
                values = self._callable(*arrays)
                for position in self._array_positions:
                    # Unlike Session.run, a callable hands out a variable's own memory, which the next step changes.
                    values[position] = copy.copy(values[position])
                values.append(None)
                return [values[position] for position in self._positions]
        started = time.perf_counter()
        values = self._session.run(self._fetches, feeds)
        self._fastest = min(self._fastest, time.perf_counter() - started)
        self._runs += 1
        if self._runs == _RUNS_BEFORE_PREPARING and self._fastest < _PREPARE_BELOW_SECS:
            self._prepare()
        return values

    def _as_arrays(self, feeds: Feeds) -> list[Any] | None:
        """The feeds as arrays; None for any that `Session.run` has to convert, or to word an error for."""
        arrays = []
        for (dtype, _), value in zip(self._feed_types, feeds.values()):
            if not isinstance(value, _PLAIN_VALUES):
                return None
            try:
                array = np.asarray(value, dtype, order="C")
            except Exception:
                return None
            if isinstance(value, int) and array.item() != value:
                return None
            arrays.append(array)
        shapes = [array.shape for array in arrays]
        if shapes != self._valid_shapes:
            if not all(static.is_compatible_with(shape) for (_, static), shape in zip(self._feed_types, shapes)):
                return None
            self._valid_shapes = shapes
        return arrays

    def _prepare(self) -> None:
        graph = self._session.graph
        if not all(isinstance(item, _tf.GRAPH_ELEMENTS) for item in self._fetches + self._feed_keys):
            return
        fetches = [graph.as_graph_element(fetch) for fetch in self._fetches]
        feeds = [graph.as_graph_element(key) for key in self._feed_keys]
        preparable = Preparable(self._session, fetches, feeds)
        if not preparable.is_same:
            return
        tensors = {fetch.name: fetch for fetch in fetches if not isinstance(fetch, tf.Operation)}
        positions = {name: position for position, name in enumerate(tensors)}
        self._positions = [positions.get(fetch.name, -1) for fetch in fetches]
        self._array_positions = [positions[name] for name, tensor in tensors.items() if tensor.shape.ndims != 0]
        self._feed_types = [(feed.dtype.as_numpy_dtype, feed.shape) for feed in feeds]
        targets = [fetch for fetch in fetches if isinstance(fetch, tf.Operation)]
        prepare = functools.partial(_tf.prepare_callable, self._session, list(tensors.values()), targets, feeds)
        if not preparable.needs_no_threads:
            self._callable = prepare(inline=False)
        elif self._fastest < _INLINE_BELOW_SECS:
            self._callable = prepare(inline=True)
        else:
            self._callable = self._trial([prepare(inline=True), prepare(inline=False)])

    def _trial(self, candidates: list[Callable[..., list[Any]]]) -> Callable[..., list[Any]]:
        """A callable that uses each candidate for a while, and then puts the fastest in its own place."""
        times: list[list[float]] = [[] for _ in candidates]

        def run(*arrays: Any) -> list[Any]:
            turn = sum(map(len, times)) // _TRIAL_RUNS
            started = time.perf_counter()
            values = candidates[turn](*arrays)
            times[turn].append(time.perf_counter() - started)
            if len(times[-1]) == _TRIAL_RUNS:
                self._callable = candidates[times.index(min(times, key=statistics.median))]
            return values

        return run


def _nest_like(structure: Any, values: Iterator[Any]) -> Any:
    if isinstance(structure, dict):
        nested = copy.copy(structure)
        for key, item in structure.items():
            nested[key] = _nest_like(item, values)
        return nested
    if isinstance(structure, (list, tuple)):
        items = [_nest_like(item, values) for item in structure]
        return type(structure)(*items) if hasattr(structure, "_fields") else type(structure)(items)
    return next(values)
