"""Joins the parts, and sees to what they need: no XLA, the user's lines behind AutoGraph's, and a dataset's laps."""

from __future__ import annotations

import sys
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import dataset_ops, iterator_ops

from trainspec.watch.inside import events, places
from trainspec.watch.inside.patching import argument, wrap
from trainspec.watch.inside.tf import sessions
from trainspec.watch.inside.tf.tapes import tapes
from trainspec.watch.inside.witness import witness

_OWN_OPS = ("tensorflow", *(f"keras.src.backend.tensorflow.{part}" for part in ("ops", "nn", "numpy")))


def install() -> None:
    sessions.install()
    if not witness.auditing:
        for name in ("clip_by_global_norm", "clip_by_norm"):
            wrap(tf, name, tf.compat.v1)(_clip)
    if not tf.__version__.startswith("1."):
        tapes.install()
        wrap(type(tf.function(lambda: None)), "__init__")(_without_xla)
        wrap(autograph, "_convert_actual")(_converted)
        wrap(dataset_ops.DatasetV2, "__iter__")(_iterate)
        wrap(iterator_ops.OwnedIterator, "__next__")(_next)
        wrap(tf.saved_model, "save")(witness.muted)


def _clip(clip: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Only the script's own calls. A library's depend on its release, and follow from its settings."""
    files = (frame.f_code.co_filename for frame in places.frames(sys._getframe(2)))
    caller, limit = next(name for name in files if "/autograph/" not in name), argument(args, kwargs, 1, "clip_norm")
    if isinstance(limit, (int, float)) and (places.is_users(caller) or "__autograph_generated" in caller):
        witness.tell(events.Clipped(places.user_line(), float(limit), True, clip.__name__))
    return clip(*args, **kwargs)


def _without_xla(init: Any, *args: Any, **kwargs: Any) -> None:
    between = ("_without_xla", "wrapper", "decorated", "function")
    caller = next(frame for frame in places.frames(sys._getframe()) if frame.f_code.co_name not in between)
    # The libraries' own compiled ops hold nothing to look at, and some work only with XLA.
    if kwargs.get("jit_compile") and not caller.f_globals.get("__name__", "").startswith(_OWN_OPS):
        witness.tell_once(events.Remark("XLA was switched off, so the numbers are those of the uncompiled code."))
        kwargs["jit_compile"] = False
    init(*args, **kwargs)


def _converted(convert: Any, *args: Any, **kwargs: Any) -> Any:
    function = convert(*args, **kwargs)
    for line, origin in getattr(function, "ag_source_map", {}).items():
        places.ORIGINS[line.filename, line.lineno] = origin.loc.filename, origin.loc.lineno
    return function


def _iterate(iterate: Any, dataset: Any) -> Any:
    iterator = iterate(dataset)
    if tf.executing_eagerly():
        with witness.guard():
            iterator._trainspec_lap = events.Lap(id(dataset), next(witness.numbers), max(int(dataset.cardinality()), 0))
    return iterator


def _next(following: Any, iterator: Any) -> Any:
    batch = following(iterator)
    lap = getattr(iterator, "_trainspec_lap", None)
    if lap and tf.executing_eagerly():
        witness.lap = iterator._trainspec_lap = lap._replace(taken=lap.taken + 1)
    return batch
