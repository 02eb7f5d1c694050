"""A recorded run, and what its file holds."""

from __future__ import annotations

import collections
import dataclasses
import json
import textwrap
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from trainspec.harness.inputs import validate
from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.snapshots import Snapshot, Trace
from trainspec.watch.events import Settings, Tensors
from trainspec.watch.recordings import migrations
from trainspec.watch.recordings.archive import OBJECT_BYTES, Reader, Writer

VERSION = 3
_SCHEMA = Path(__file__).with_suffix(".schema.json")
FREE, ANCHORED = "free", "anchored"
NOISE_OF = {FREE: "noise", ANCHORED: "anchored noise"}
FEED, PIPELINE, PYTHON = "feed", "pipeline", "py_func"
# What a random sample is made from, such as its limits or its logits. It is recorded, and never replayed.
PARAMETER = "parameter"


class Source(NamedTuple):
    """An input or a random op of a graph, in one phase of a step."""

    name: str
    kind: str
    dtype: str
    phase: int

    @property
    def is_input(self) -> bool:
        return self.kind in (FEED, PIPELINE, PYTHON)


# What each source held in one step.
Samples = Dict[Source, np.ndarray]


class Stream(NamedTuple):
    """A random op that is seeded, since it cannot be fed. Its `sample` shows whether two environments agree on it."""

    name: str
    op_type: str
    dtype: str
    sample: list[float]


class Inputs(NamedTuple):
    """All that is needed to repeat a function's run.

    Attributes:
        essential: The variables without which runs cannot be compared.
        hidden: The sources that could not be recorded.
        constants: Summaries of the graph's data constants.
        weights: The variables that reruns anchor and perturb.
    """

    initial: Tensors
    essential: Sequence[str]
    samples: Sequence[Samples]
    hidden: Sequence[str]
    constants: Tensors
    streams: Sequence[Stream]
    weights: Sequence[str]


@dataclasses.dataclass
class Recording:
    """Attributes:
    environment: The versions that made it, in words.
    steps: How many were asked for.
    traces: The FREE run. A function also has its ANCHORED one, and for each the noise that a perturbation made.
    notes: What to tell the user about it. They are not stored.
    """

    environment: str
    steps: int
    traces: dict[str, Trace]
    inputs: Inputs | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def save(recording: Recording, path: Path, max_megabytes: float) -> None:
    writer = Writer(max_megabytes)
    # Most lists of names, and most settings, are the same in every step.
    names: dict[tuple[str, ...], int] = {}
    settings: dict[str, int] = {}

    def names_index(some: Iterable[str]) -> int:
        return names.setdefault(tuple(some), len(names))

    def settings_index(one: Settings) -> int:
        entry = [one.kind, names_index(one.owners), one.values, list((one.forecast or {}).items())]
        return settings.setdefault(json.dumps(entry), len(settings))

    def tables(trace: Trace) -> list[object]:
        rows: dict[tuple[str, str], dict[int, np.ndarray]] = collections.defaultdict(dict)
        for at, snapshot in enumerate(trace):
            for stage, tensors in snapshot.parts.items():
                writer.spend(OBJECT_BYTES * len(tensors))
                for name, values in tensors.items():
                    rows[stage, name][at] = values
        found: list[object] = []
        for (stage, name), course in rows.items():
            places = len(trace) if len(course) == len(trace) else list(course)
            found.append([stage, names_index([name]), places, writer.add(_narrowed(list(course.values())))])
        return found

    updates = [
        [one.optimizer, one.step, one.rng, list(map(settings_index, one.settings))] for one in recording.traces[FREE]
    ]
    header: dict[str, object] = {"format": migrations.FORMAT, "version": VERSION, "environment": recording.environment}
    header.update(
        steps=recording.steps, updates=updates, traces={key: tables(one) for key, one in recording.traces.items()}
    )
    header.update(names=list(names), settings=list(map(json.loads, settings)))
    inputs = recording.inputs
    if inputs:
        sources = list(inputs.samples[0])
        header["inputs"] = {
            **inputs._asdict(),
            "initial": {name: writer.add(value) for name, value in inputs.initial.items()},
            "sources": sources,
            "samples": [[writer.add(samples[source]) for source in sources] for samples in inputs.samples],
            "constants": {name: writer.add(value) for name, value in inputs.constants.items()},
        }
    writer.write(path, header)


def _narrowed(rows: list[np.ndarray]) -> np.ndarray:
    """In float32, if that loses nothing."""
    table = np.array(rows, np.float64)
    with np.errstate(over="ignore"):
        narrow = table.astype(np.float32)
    return narrow if (narrow == table).all() else table


def load(path: Path, max_megabytes: float) -> Recording:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            reader = Reader(file, max_megabytes)
            stored = reader.header()
            if stored["format"] == migrations.FORMAT and stored["version"] > VERSION:
                raise UsageError(
                    f"{path} is a version {stored['version']} recording, and this trainspec reads versions 1 to "
                    f"{VERSION}. Upgrade trainspec, or record again with this one."
                )
            header = migrations.upgraded_header(stored)
            validate(header, _SCHEMA)
            recording = _recording(header, reader)
            _require(not reader.unread, f"nothing uses its entry {min(reader.unread, default='')}")
    except UsageError:
        raise
    except Exception as error:  # What zipfile, json and NumPy raise on bad bytes is of many kinds.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}"[:1000], 200)
        raise UsageError(f"{path} is damaged, or is no recording ({cause}).") from error
    if stored["format"] == migrations.SCRIPT_FORMAT:
        recording.traces[FREE] = list(map(migrations.upgraded_snapshot, recording.traces[FREE]))
        if stored["version"] == 1:
            recording.notes.append("The recording holds no hyperparameters. Record again to compare those too.")
    return recording


def _recording(header: Mapping[str, Any], reader: Reader) -> Recording:
    names = header["names"]
    settings = [
        Settings(
            kind, names[owners], {k: v if isinstance(v, str) else float(v) for k, v in values.items()}, dict(later)
        )
        for kind, owners, values, later in header["settings"]
    ]
    updates = []
    for optimizer, step, rng, indices in header["updates"]:
        updates.append(Snapshot(optimizer, step, {}, rng, [settings[index] for index in indices]))
        reader.spend(sum(100 * len(one.owners) * (1 + len(one.forecast or ())) for one in updates[-1].settings))
    traces: dict[str, Trace] = {}
    for key, tables in header["traces"].items():
        parts: list[dict[str, dict[str, np.ndarray]]] = [{} for _ in updates]
        widths: dict[tuple[str, str], int] = {}
        for stage, index, places, entry in tables:
            # A table has a row for each of its updates, listed or counted, and within that for each of its names.
            table = reader.array(entry)
            places = range(places) if isinstance(places, int) else places
            reader.spend(OBJECT_BYTES * len(table))
            _require(table.dtype.kind == "f" and len(table) == len(places) * len(names[index]))
            if not table.size:
                continue
            rows = iter(table.reshape(len(table), -1))
            for at in places:
                for name, row in zip(names[index], rows):
                    _require(widths.setdefault((stage, name), len(row)) == len(row))
                    parts[at].setdefault(stage, {})[name] = row
        traces[key] = [update._replace(parts=part) for update, part in zip(updates, parts)]
    inputs = _inputs(header["inputs"], reader) if "inputs" in header else None
    _require(not inputs or len(inputs.samples) == len(updates))
    return Recording(header["environment"], header["steps"], traces, inputs)


def _inputs(header: Mapping[str, Any], reader: Reader) -> Inputs:
    sources = [Source(*fields) for fields in header["sources"]]
    samples = [dict(zip(sources, map(reader.array, entries))) for entries in header["samples"]]
    _require(all(len(entries) == len(sources) for entries in (*header["samples"], *samples)))
    _require(all((source.dtype == "string") == (one[source].dtype == object) for one in samples for source in sources))
    initial, constants = (
        {name: reader.array(one) for name, one in header[key].items()} for key in ("initial", "constants")
    )
    _require(all(value.dtype != object for value in (*initial.values(), *constants.values())))
    _require(all(initial[name].dtype.kind in "fc" for name in header["weights"]))
    streams = [Stream(*fields) for fields in header["streams"]]
    constants = {name: value.ravel() for name, value in constants.items()}
    return Inputs(initial, header["essential"], samples, header["hidden"], constants, streams, header["weights"])


def _require(holds: bool, problem: str = "its parts do not fit together") -> None:
    if not holds:
        raise ValueError(problem)
