"""The files of TensorFlow's checkpoints: their names, the state file that lists them, and whether they are whole."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from typing import Iterator, NamedTuple

import tensorflow.compat.v1 as tf
from google.protobuf import text_encoding, text_format

from trainlib.core import _tf
from trainlib.core.logdir import files
from trainlib.core.logdir.files import gfile

STATE = "checkpoint"
# A checkpoint of format version 1 has no index. It is one file without a suffix, or several shards.
_PART = re.compile(r"(?P<stem>.+?)(?P<suffix>\.index|\.meta|\.data-\d{5}-of-\d{5}|-\d{5}-of-\d{5}|)")
_NUMBERED = re.compile(r"(?P<basename>.+)-(?P<step>\d+)")
_SHARD_PATTERN = re.compile(r"-\?{5}-of-\d{5}$")
_GLOB_CHARACTERS = set("[*?\\") - {os.sep}


class Stored(NamedTuple):
    """One checkpoint's files in a directory, as `stem` plus each of `suffixes`."""

    directory: str
    stem: str
    suffixes: tuple[str, ...] = ()

    @property
    def paths(self) -> list[str]:
        """The files that make it count come first."""
        ordered = sorted(self.suffixes, key=lambda suffix: (suffix.startswith(".data"), suffix == ".meta"))
        return [os.path.join(self.directory, self.stem + suffix) for suffix in ordered]

    @property
    def is_finished(self) -> bool:
        return any(not suffix.startswith((".data", ".meta")) for suffix in self.suffixes)

    @property
    def was_finished(self) -> bool:
        """The graph is written last, so data with a graph and no index is no unfinished save."""
        return self.is_finished or (".meta" in self.suffixes and len(self.suffixes) > 1)

    @property
    def name(self) -> str:
        """As the state file gives it."""
        shard = next((suffix for suffix in self.suffixes if suffix.startswith("-")), "")
        return self.stem + re.sub(r"^-\d{5}", "-?????", shard)


def stem_of(path: str) -> str:
    return _SHARD_PATTERN.sub("", os.path.basename(path))


def step_of(path: str) -> int:
    numbered = _NUMBERED.fullmatch(stem_of(path))
    return int(numbered["step"]) if numbered else 0


def basename_of(stem: str) -> str:
    numbered = _NUMBERED.fullmatch(stem)
    return numbered["basename"] if numbered else stem


def scan(directory: str) -> dict[str, Stored]:
    """The checkpoints in a directory by stem, whole or not."""
    found: dict[str, Stored] = {}
    for file in files.list_names(directory):
        part = _PART.fullmatch(file)
        if part and (part["suffix"] or (_NUMBERED.fullmatch(file) and not gfile.isdir(os.path.join(directory, file)))):
            stem, suffixes = part["stem"], found[part["stem"]].suffixes if part["stem"] in found else ()
            found[stem] = Stored(directory, stem, (*suffixes, part["suffix"]))
    return found


def written_at(path: str) -> float:
    try:
        # TensorFlow gives a local file's time in whole seconds, in which several checkpoints can be written.
        return gfile.stat(path).mtime_nsec / 1e9 if "://" in path else os.stat(path).st_mtime
    except (tf.errors.NotFoundError, FileNotFoundError):
        return 0.0


def parse_state(content: bytes | None) -> _tf.CheckpointState | None:
    """The `CheckpointState`, or None if the file is missing or damaged."""
    state = _tf.CheckpointState()
    try:
        text_format.Merge(content or b"", state)
    except (text_format.ParseError, UnicodeDecodeError):
        return None
    return state if state.model_checkpoint_path else None


def state_line(field: str, name: str) -> str:
    return f'{field}: "{text_encoding.CEscape(name.encode(), as_utf8=False)}"\n'


def check_is_prefix(path: str) -> None:
    """Refuse what people give in place of a checkpoint's name: its folder, or one of its files."""
    if gfile.exists(f"{path}.index"):
        return
    if gfile.isdir(path):
        raise ValueError(f"{path} is a directory. Pass a checkpoint in it, as tf.train.latest_checkpoint gives it.")
    part = _PART.fullmatch(path)
    if part and part["suffix"].startswith(".") and gfile.exists(f"{part['stem']}.index"):
        raise ValueError(f"{path} is one of a checkpoint's files. Pass {part['stem']}.")


@contextlib.contextmanager
def readable_prefix(prefix: str) -> Iterator[str]:
    """A name for a checkpoint that TensorFlow will not take for a glob pattern, as it does "lr[0.1]/model"."""
    directory, stem = os.path.dirname(prefix), stem_of(prefix)
    if _GLOB_CHARACTERS.isdisjoint(os.path.join(directory, stem)):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as alias:
        for suffix in scan(directory or ".").get(stem, Stored(directory, stem)).suffixes:
            source, link = os.path.join(directory, stem + suffix), os.path.join(alias, "model" + suffix)
            if os.name == "posix" and os.path.exists(source):
                os.symlink(os.path.abspath(source), link)
            else:
                gfile.copy(source, link)
        yield os.path.join(alias, "model" + os.path.basename(prefix)[len(stem) :])


def contents_of(prefix: str) -> tuple[dict[str, list[int]], dict[str, tf.DType]]:
    """The shape and the dtype of each tensor in a checkpoint, by name."""
    with readable_prefix(prefix) as readable:
        reader = tf.train.NewCheckpointReader(readable)
        return reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()


def damage_in(checkpoint: Stored) -> str | None:
    """What is wrong with a checkpoint's contents, or None. Raises if its files cannot be read just now.

    TensorFlow's errors do not tell the two apart. So it is damaged only if every byte can be read and it still fails.
    """
    if _complaint_about(checkpoint) is None:
        return None
    for path in checkpoint.paths:
        if not path.endswith(".meta"):
            with files.reading(path), gfile.GFile(path, "rb") as file:
                while file.read(2**24):
                    pass
    return _complaint_about(checkpoint)


def _complaint_about(checkpoint: Stored) -> str | None:
    try:
        with readable_prefix(os.path.join(checkpoint.directory, checkpoint.name)) as prefix:
            reader = tf.train.NewCheckpointReader(prefix)
            for name in reader.get_variable_to_dtype_map():
                # Reading verifies the checksum. These two errors come after that, from what NumPy cannot hold.
                with contextlib.suppress(tf.errors.InternalError, tf.errors.UnimplementedError):
                    reader.get_tensor(name)
    except (MemoryError, OSError, tf.errors.ResourceExhaustedError, tf.errors.UnavailableError):
        raise
    except Exception as error:  # The type depends on the damage and on the TensorFlow version.
        return str(error).strip().partition("\n")[0]
    return None
