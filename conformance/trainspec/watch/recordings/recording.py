"""A recorded run, and what its file holds."""

from __future__ import annotations

import dataclasses
import itertools
import json
import textwrap
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from trainspec.harness.inputs import validate
from trainspec.spec.errors import UsageError
from trainspec.watch.comparing.replay import Noise
from trainspec.watch.comparing.snapshots import UPDATE, Snapshot, Trace, by_tensor
from trainspec.watch.events import Settings, Tensors
from trainspec.watch.recordings import migrations
from trainspec.watch.recordings.archive import Reader, Writer
from trainspec.watch.summaries import WIDE

VERSION = 3
_SCHEMA = Path(__file__).with_suffix(".schema.json")
FREE, ANCHORED = "free", "anchored"
# What a summary takes in memory, in all the forms that a comparison gives it.
_SUMMARY_BYTES = 1000
# An update is slow to validate, and an old header can list one in three bytes. So it counts as this much header.
_UPDATE_BYTES = 320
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
        noise: What the first perturbation did to each trace.
    """

    initial: Tensors
    essential: Sequence[str]
    samples: Sequence[Samples]
    hidden: Sequence[str]
    constants: Tensors
    streams: Sequence[Stream]
    weights: Sequence[str]
    noise: Mapping[str, Noise]


@dataclasses.dataclass
class Recording:
    """Attributes:
    environment: The versions that made it, in words.
    steps: How many were asked for.
    traces: The FREE run. A function also has its ANCHORED one.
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

    def tables(trace: Trace) -> Iterator[object]:
        for (stage, name), rows in by_tensor(trace).items():
            writer.spend(_SUMMARY_BYTES * len(rows))
            yield [stage, names_index([name]), np.array(list(rows)), _narrowed(list(rows.values()))]

    free, inputs = recording.traces[FREE], recording.inputs
    writer.check_header(_UPDATE_BYTES * len(free))
    header = {
        "format": migrations.FORMAT,
        "version": VERSION,
        "environment": recording.environment,
        "steps": recording.steps,
        "updates": [[one.optimizer, one.step, one.rng, list(map(settings_index, one.settings))] for one in free],
        "traces": {key: list(tables(trace)) for key, trace in recording.traces.items()},
        "names": list(names),
        "settings": list(map(json.loads, settings)),
    }
    if inputs:
        sources = list(inputs.samples[0])
        header["inputs"] = {
            **inputs._asdict(),
            "sources": sources,
            "samples": [[samples[source] for source in sources] for samples in inputs.samples],
            "noise": {run: [[*key, one] for key, one in noise.items()] for run, noise in inputs.noise.items()},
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
            stored = reader.read()
            if stored["format"] == migrations.FORMAT and stored["version"] > VERSION:
                raise UsageError(
                    f"{path} is a version {stored['version']} recording, and this trainspec reads versions 1 to "
                    f"{VERSION}. Upgrade trainspec, or record again with this one."
                )
            header = migrations.upgraded_header(stored)
            reader.check_header(_UPDATE_BYTES * len(header["updates"]))
            validate(header, _SCHEMA)
            recording = _recording(header, reader)
    except UsageError:
        raise
    except Exception as error:  # What zipfile, json and NumPy raise on bad bytes is of many kinds.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}"[:1000], 200)
        raise UsageError(f"{path} is damaged, or is no recording ({cause}).") from error
    if (stored["format"], stored["version"]) == (migrations.SCRIPT_FORMAT, 1):
        recording.notes.append("The recording holds no hyperparameters. Record again to compare those too.")
    return recording


def _recording(header: Mapping[str, Any], reader: Reader) -> Recording:
    names, settings, updates = header["names"], [], []
    for kind, owners, values, forecast in header["settings"]:
        values = {key: value if isinstance(value, str) else float(value) for key, value in values.items()}
        settings.append(Settings(kind, names[owners], values, dict(forecast)))
    for optimizer, step, rng, indices in header["updates"]:
        updates.append(Snapshot(optimizer, step, {}, rng, [settings[index] for index in indices]))
        reader.spend(sum(100 * len(one.owners) * (1 + len(one.forecast or ())) for one in updates[-1].settings))
    reader.spend(sum(_SUMMARY_BYTES * len(table) for tables in header["traces"].values() for *_, table in tables))
    traces: dict[str, Trace] = {}
    for key, tables in header["traces"].items():
        traces[key] = trace = [update._replace(parts={}) for update in updates]
        # A table has a row for each of its updates, and within that for each of its names.
        for stage, index, places, table in tables:
            _require(table.dtype.kind == "f" and len(table) == len(places) * len(names[index]))
            if table.size:
                for (at, name), row in zip(itertools.product(places, names[index]), table.reshape(len(table), -1)):
                    trace[at].parts.setdefault(stage, {})[name] = row
    inputs = _inputs(header["inputs"], traces) if "inputs" in header else None
    return Recording(header["environment"], header["steps"], traces, inputs)


def _inputs(header: Mapping[str, Any], traces: Mapping[str, Trace]) -> Inputs:
    initial, constants, steps = header["initial"], header["constants"], len(traces[FREE])
    sources, streams = [Source(*one) for one in header["sources"]], [Stream(*one) for one in header["streams"]]
    samples = [dict(zip(sources, values)) for values in header["samples"]]
    noise = {run: {(stage, name): one for stage, name, one in tables} for run, tables in header["noise"].items()}
    _require(len(samples) == steps and all(len(one) == len(sources) for one in (*header["samples"], *samples)))
    _require(all((source.dtype == "string") == (one[source].dtype == object) for one in samples for source in sources))
    _require(all(one.dtype.kind == "f" and one.size <= 2 * WIDE for one in constants.values()))
    _require(all(one.dtype.kind == "f" and one.shape == (steps, 2) for run in noise.values() for one in run.values()))
    _require(all(one.dtype != object for one in initial.values()))
    _require(all(initial[name].dtype.kind in "fc" for name in header["weights"]))
    traced = {name for name, one in initial.items() if one.size}
    _require(all(traced <= one.tensors(UPDATE).keys() for trace in traces.values() for one in trace))
    return Inputs(initial, header["essential"], samples, header["hidden"], constants, streams, header["weights"], noise)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("its parts do not fit together")
