"""A recorded run, and its file: a NumPy .npz of plain arrays with a JSON header, read without pickle."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainspec.errors import UsageError
from trainspec.models.sketch import sketch
from trainspec.models.sources import Source
from trainspec.scenario import Step

FORMAT = "trainspec-recording"
VERSION = 1


class Initial(NamedTuple):
    """A variable at the start.

    Attributes:
        essential: Whether runs cannot be compared without it: the step uses it, and it is not a local variable.
    """

    value: np.ndarray
    essential: bool


@dataclasses.dataclass
class Recording:
    """All that is needed to repeat a run, and what the run did.

    Attributes:
        environment: The versions that made it, in words.
        trace: Sketches of the variables. A step's loss is an array, with an entry for each train op that has a value.
        draws: For each step, what each source held.
        hidden: The sources that could not be recorded.
        constants: Sketches of the graph's data constants.
    """

    environment: str
    initial: dict[str, Initial]
    trace: list[Step]
    draws: list[dict[Source, np.ndarray]]
    hidden: list[str]
    constants: dict[str, np.ndarray]


def is_uniform(array: np.ndarray) -> bool:
    return bool(array.size and (array == array.flat[0]).all())


class Packer:
    """Turns arrays into entries of the file. One that is all one value takes no room, nor does a repeat."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._keys: dict[tuple[str, bytes], str] = {}

    @property
    def size(self) -> int:
        # Each entry also takes a .npy header and two zip records.
        return sum(array.nbytes + 300 for array in self.arrays.values())

    def add(self, array: Any) -> dict[str, Any]:
        array = np.asarray(array)
        entry: dict[str, Any] = {"shape": list(array.shape)}
        if array.dtype.kind in "OSU":
            strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
            entry["lengths"] = self._store(np.array([len(string) for string in strings], np.int64))
            array = np.frombuffer(b"".join(strings), np.uint8)
        else:
            array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            array = array.ravel()[:1] if is_uniform(array) else array.ravel()
        return {**entry, "data": self._store(array)}

    def _store(self, flat: np.ndarray) -> str:
        key = self._keys.setdefault((flat.dtype.str, hashlib.sha256(flat.tobytes()).digest()), str(len(self._keys)))
        self.arrays.setdefault(key, flat)
        return key


def _unpack(entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> np.ndarray:
    data, shape = arrays[entry["data"]], entry["shape"]
    if "lengths" in entry:
        parts = np.split(data, np.cumsum(arrays[entry["lengths"]]))[:-1]
        return np.array([part.tobytes() for part in parts], object).reshape(shape)
    return np.full(shape, data[0]) if data.size == 1 else data.reshape(shape)


def save(recording: Recording, path: Path, max_bytes: float) -> None:
    """Write the file whole or not at all."""
    packer, sources, trace = Packer(), list(recording.draws[0]), recording.trace
    header = {
        "format": FORMAT,
        "version": VERSION,
        "environment": recording.environment,
        "initial": {name: [packer.add(value), essential] for name, (value, essential) in recording.initial.items()},
        "losses": packer.add([step.loss for step in trace]),
        "trace": {key: packer.add([step.variables[key] for step in trace]) for key in trace[0].variables},
        "sources": sources,
        "draws": [[packer.add(draws[source]) for source in sources] for draws in recording.draws],
        "hidden": recording.hidden,
        "constants": {name: packer.add(value) for name, value in recording.constants.items()},
    }
    packer.arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    check_size(packer.size, max_bytes, len(trace))
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez(file, **packer.arrays)  # type: ignore[arg-type]
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if partial.exists():
            partial.unlink()


def check_size(size: int, max_bytes: float, steps: int) -> None:
    if size > max_bytes:
        fewer = " Record fewer --steps, or raise --max-mb." if steps > 1 else " Raise --max-mb."
        raise UsageError(
            f"With {steps} of the steps, the recording takes {size / 1e6:.3g} MB, "
            f"which is over the limit of {max_bytes / 1e6:g} MB.{fewer}"
        )


def load(path: Path) -> Recording:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a complete zip archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["format"] != FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if header["version"] != VERSION:
                    raise UsageError(
                        f"{path} is a version {header['version']} recording, and this trainspec reads version "
                        f"{VERSION}. Upgrade trainspec, or record again with this one."
                    )
                return _from_header(header, dict(archive))
    except UsageError:
        raise
    except Exception as error:  # What zipfile and NumPy raise on bad bytes is of many kinds.
        raise UsageError(f"{path} is damaged, or is no recording ({type(error).__name__}: {error}).") from error


def _from_header(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Recording:
    initial = {name: Initial(_unpack(entry, arrays), needed) for name, (entry, needed) in header["initial"].items()}
    losses, sources = _unpack(header["losses"], arrays), [Source(*fields) for fields in header["sources"]]
    courses = {key: _unpack(entry, arrays) for key, entry in header["trace"].items()}
    trace = [Step(at + 1, loss, {key: c[at] for key, c in courses.items()}) for at, loss in enumerate(losses)]
    draws = [{s: _unpack(row[at], arrays) for at, s in enumerate(sources)} for row in header["draws"]]
    start = sketch({name: value for name, (value, _) in initial.items()})
    expected = {key: (len(trace), *value.shape) for key, value in start.items()}
    if not trace or len(draws) != len(trace) or expected != {key: course.shape for key, course in courses.items()}:
        raise ValueError("its parts do not fit together")
    constants = {name: _unpack(entry, arrays) for name, entry in header["constants"].items()}
    return Recording(str(header["environment"]), initial, trace, draws, list(header["hidden"]), constants)
