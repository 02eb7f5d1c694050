"""A NumPy .npz of plain arrays with a JSON header, read without pickle and within a size limit."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from pathlib import Path
from typing import Any, Dict, Mapping

import numpy as np

from trainspec.harness.outputs import replacing
from trainspec.spec.errors import UsageError

MAX_MEGABYTES = 512
# What takes little room in a file can take much in memory, so the limit bounds these too.
_HEADER_SHARE, _IN_MEMORY_FACTOR, _ITEM_BYTES = 1 / 16, 10, 16
# A .npy header and two zip records. A string is charged as much in memory.
_OBJECT_BYTES = 300
# An array in the header: its shape, and the keys of its data and of its strings' lengths.
Entry = Dict[str, Any]


def check_limit(max_megabytes: float) -> None:
    if not max_megabytes > 0:
        raise UsageError(f"--max-mb must be positive, not {max_megabytes:g}.")


class _Archive:
    """Writing and reading keep the same accounts, so what is written can be read."""

    def __init__(self, max_megabytes: float, subject: str, advice: str) -> None:
        check_limit(max_megabytes)
        self.subject, self.advice = subject, advice
        self.max_megabytes, self._scale = max_megabytes, max(max_megabytes, MAX_MEGABYTES)
        self._in_memory = 0

    def check(self, size: float, megabytes: float, what: str = "") -> None:
        if size > 1e6 * megabytes:
            amount = f"{size / 1e6:.3g} MB{what}, which is over the limit of {megabytes:g} MB"
            raise UsageError(f"{self.subject} takes {amount}. {self.advice}")

    def check_header(self, size: int, text: bytes = b"") -> None:
        items = sum(map(text.count, b",[{"))
        self.check(max(size, _ITEM_BYTES * items), _HEADER_SHARE * self._scale, " of header")

    def spend(self, size: int) -> None:
        self._in_memory += size
        self.check(self._in_memory, _IN_MEMORY_FACTOR * self._scale, " in memory")


def is_uniform(array: np.ndarray) -> bool:
    return bool(array.size and (array == array.flat[0]).all())


class Writer(_Archive):
    """An array that is all one value, or all one row, is stored as that, and a repeat only once."""

    def __init__(self, max_megabytes: float) -> None:
        super().__init__(max_megabytes, "The recording", "Record fewer --steps, or raise --max-mb.")
        self._arrays: dict[str, np.ndarray] = {}
        self._keys: dict[tuple[str, bytes], str] = {}
        self._entries: set[str] = set()
        self._stored = 0

    def add(self, array: np.ndarray) -> Entry:
        entry: Entry = {"shape": list(array.shape)}
        if array.dtype.kind in "OSU":
            strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
            entry["lengths"] = self._store(np.array([len(string) for string in strings], np.int64))
            entry["data"] = self._store(np.frombuffer(b"".join(strings), np.uint8))
            size = sum(_OBJECT_BYTES + len(string) for string in strings)
        else:
            array = stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            if is_uniform(array):
                stored = array.ravel()[:1]
            elif array.ndim > 1 and (array == array[:1]).all():
                stored = array[:1]
            entry["data"], size = self._store(stored.ravel()), array.nbytes
        if str(entry) not in self._entries:
            self._entries.add(str(entry))
            self.spend(size)
        return entry

    def _store(self, flat: np.ndarray) -> str:
        key = self._keys.setdefault((flat.dtype.str, hashlib.sha256(flat.tobytes()).digest()), str(len(self._keys)))
        if key not in self._arrays:
            self._arrays[key] = flat
            self._stored += flat.nbytes + _OBJECT_BYTES
            self.check(self._stored, self.max_megabytes)
        return key

    def write(self, path: Path, header: Mapping[str, object]) -> None:
        """Whole or not at all. The header may hold arrays anywhere."""
        text = json.dumps(header, default=self.add).encode()
        self.check_header(len(text) + _OBJECT_BYTES, text)
        self.check(self._stored + len(text) + _OBJECT_BYTES, self.max_megabytes)
        with replacing(path) as file:
            np.savez(file, **self._arrays, header=np.frombuffer(text, np.uint8))  # type: ignore[arg-type]


class Reader(_Archive):
    """Bad bytes raise errors of many kinds."""

    def __init__(self, file: io.BufferedReader, max_megabytes: float) -> None:
        advice = "If it was recorded with a larger --max-mb, give that here too."
        super().__init__(max_megabytes, f"Unpacked, {file.name}", advice)
        # Opening a zip file makes an object of each record in its directory.
        self.check_header(zipfile._EndRecData(file)[zipfile._ECD_SIZE])  # type: ignore[attr-defined]
        file.seek(0)
        self._file = np.load(file, allow_pickle=False)
        members = self._file.zip.infolist()
        self.check(sum(member.file_size for member in members), max_megabytes)
        # zipfile unpacks the other methods without a bound.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it is compressed by a method that NumPy does not use")
        self._flats: dict[str, np.ndarray] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def read(self) -> Any:
        """The header, with its arrays in their places."""
        self.check_header(self._file.zip.getinfo("header.npy").file_size)
        text = self._flat("header").tobytes()
        self.check_header(len(text), text)
        # Python takes quadratic time over a long integer. Cut short, it is still too large for any use.
        header = json.loads(text, object_hook=self._array, parse_int=lambda digits: int(digits[:18]))
        unread = set(self._file.files) - set(self._flats)
        if unread:
            raise ValueError(f"nothing uses its entry {min(unread)}")
        return header

    def _flat(self, key: str) -> np.ndarray:
        if key not in self._flats:
            self._flats[key] = flat = self._file[key]
            if flat.dtype.kind not in "biufc" or flat.ndim != 1:
                raise ValueError("an entry is no flat array of numbers")
        return self._flats[key]

    def _array(self, entry: Entry) -> np.ndarray | Entry:
        if not (isinstance(entry.get("shape"), list) and isinstance(entry.get("data"), str)):
            return entry
        if str(entry) not in self._arrays:
            self._arrays[str(entry)] = self._unpacked(entry)
        return self._arrays[str(entry)]

    def _unpacked(self, entry: Entry) -> np.ndarray:
        shape, data = entry["shape"], self._flat(entry["data"])
        if "lengths" in entry:
            lengths, text = self._flat(entry["lengths"]), io.BytesIO(data.tobytes())
            self.spend(_OBJECT_BYTES * lengths.size + data.nbytes)
            if lengths.dtype.kind != "i" or (lengths < 0).any() or lengths.sum(dtype=float) != data.nbytes:
                raise ValueError("strings do not fit their lengths")
            return np.array([text.read(length) for length in lengths.tolist()], object).reshape(shape)
        size = np.prod(shape, dtype=float)
        self.spend(int(size) * data.itemsize)
        if data.size == size:
            return data.reshape(shape)
        return np.broadcast_to(data.reshape(() if data.size == 1 else shape[1:]), shape)
