"""Pairs a recording's variables and sources with those of a model that was built elsewhere."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

import numpy as np

from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.replay import Incomparable, new_names
from trainspec.watch.events import Tensors
from trainspec.watch.findings import listed
from trainspec.watch.recordings.recording import PARAMETER, Inputs, Samples, Source, Stream
from trainspec.watch.run import grouped
from trainspec.watch.runners.graph.model import Model
from trainspec.watch.runners.graph.session import Session


def traced_variables(session: Session) -> tuple[Tensors, list[str]]:
    """Those worth tracing, and the essential ones. A local one that the step does not use may be counting epochs."""
    values = session.read()
    traced = [one for one in map(session.model.variables.__getitem__, values) if one.used or one.collection != "local"]
    essential = [one.name for one in traced if one.used and (one.trainable or one.collection != "local")]
    return {one.name: values[one.name] for one in traced}, essential


def match_variables(
    recorded: Inputs, present: Tensors, essential: Sequence[str], renames: Mapping[str, str]
) -> dict[str, str]:
    """The model's name for each recorded variable. One that is not essential may be on one side alone."""
    pairs = {old: new for old, new in new_names(list(recorded.initial), renames).items() if new in present}
    taken = set(pairs.values())
    if len(taken) < len(pairs):
        raise UsageError("--rename gives two recorded variables the same name.")
    missing = [name for name in recorded.essential if name not in pairs]
    extra = [name for name in essential if name not in taken]
    if missing or extra:
        sides = [("recording", missing), ("model", extra)]
        facts = " ".join(f"Only the {side} has {listed(names)}." for side, names in sides if names)
        raise Incomparable(facts + (" Pair them with --rename OLD=NEW." if missing and extra else ""))
    for old, new in pairs.items():
        then, now = recorded.initial[old].shape, present[new].shape
        if then != now:
            raise Incomparable(f"{new} has shape {now}, and was recorded with shape {then}.")
    return pairs


def match_sources(first: Samples, model: Model) -> tuple[dict[Source, Source], list[str]]:
    """The recorded source for each of the model's, and sentences on the sources that have no partner.

    Op names differ between versions and libraries. Sources of one kind, type and shape pair off in the order of
    their creation. Inputs, which users name, pair by name first.
    """
    pairs: dict[Source, Source] = {}
    for by_name in (True, False):
        taken = set(pairs.values())
        queues = grouped([old for old in first if old not in taken], functools.partial(_group, by_name=by_name))
        for new in [source for source in model.sources if source not in pairs and (source.is_input or not by_name)]:
            queue, shape = queues.get(_group(new, by_name), []), model.graph.get_tensor_by_name(new.name).shape
            partner = next((old for old in queue if shape.is_compatible_with(first[old].shape)), None)
            if partner:
                pairs[new] = partner
                queue.remove(partner)
    sentences = []
    for side, sources, paired in [
        ("recording", list(first), set(pairs.values())),
        ("model", model.sources, set(pairs)),
    ]:
        # A recording of version 1 has no parameters.
        alone = [source for source in sources if source not in paired and source.kind != PARAMETER]
        names = [f"input {one.name}" if one.is_input else f"{one.kind} random op {one.name}" for one in alone]
        if names:
            sentences.append(f"Only the {side} has the {listed(names)}.")
    return pairs, sentences


def _group(source: Source, by_name: bool) -> tuple[object, ...]:
    return source.is_input or source.kind, source.dtype, source.phase, by_name and source.name


def unmatched_streams(recorded: Sequence[Stream], present: Sequence[Stream]) -> list[str]:
    """A sentence, if the seeded random ops of the two sides do not give the same numbers."""
    then, now = (sorted(streams, key=lambda s: (s.op_type, s.dtype)) for streams in (recorded, present))
    if [(s.op_type, s.dtype) for s in then] != [(s.op_type, s.dtype) for s in now]:
        old, new = (listed([stream.name for stream in streams]) or "none" for streams in (recorded, present))
        where = "in a conditional, a loop or a tf.function"
        return [f"Of random ops {where}, the recording has {old}, and the model {new}."]
    other = [
        new.name
        for old, new in zip(then, now)
        if len(old.sample) != len(new.sample) or not np.allclose(old.sample, new.sample, rtol=0.01, atol=0.01)
    ]
    return [f"Under the same seed, this TensorFlow samples other numbers for {listed(other)}."] if other else []
