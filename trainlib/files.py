"""File operations on a logdir, local or remote."""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import Iterable, Iterator

import tensorflow.compat.v1 as tf

gfile = tf.io.gfile
UNFINISHED = ".trainlib-unfinished"
_GLOB_CHARACTERS = set("[*?\\") - {os.sep}


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turn a failure to write into an `OSError` that names the path."""
    try:
        yield
    except (tf.errors.AbortedError, tf.errors.UnavailableError):
        raise  # A preempted server: the loop recovers from these.
    except tf.errors.OpError as error:
        cause = next((line for line in error.message.splitlines() if path in line), error.message)
        raise OSError(f"Cannot write to {path}: {cause.strip()}") from error
    except (RuntimeError, IndexError, ValueError, MemoryError) as error:
        # The event writer reports a failed write as one of these.
        if "tfevents" not in str(error):
            raise
        raise OSError(f"Cannot write to {path}: {str(error).splitlines()[0]}") from error


def list_names(directory: str) -> list[str]:
    return [name.rstrip("/") for name in gfile.listdir(directory)] if gfile.isdir(directory) else []


def write_atomically(path: str, content: str | bytes) -> None:
    temporary = path + UNFINISHED
    with gfile.GFile(temporary, "wb") as file:
        file.write(content)
    gfile.rename(temporary, path, overwrite=True)


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)


def flush_to_disk(paths: Iterable[str]) -> None:
    for path in paths:
        # Remote paths have no such step, and some file systems refuse it.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def readable_prefix(prefix: str) -> Iterator[str]:
    """A name for a checkpoint that TensorFlow will not take for a glob pattern, as it does "lr[0.1]/model"."""
    directory, name = os.path.split(prefix)
    if _GLOB_CHARACTERS.isdisjoint(prefix):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as alias:
        for file in list_names(directory or "."):
            if file.startswith(f"{name}."):
                source, link = os.path.join(directory, file), os.path.join(alias, "checkpoint" + file[len(name) :])
                if os.name == "posix" and os.path.exists(source):
                    os.symlink(os.path.abspath(source), link)
                else:
                    gfile.copy(source, link)
        yield os.path.join(alias, "checkpoint")
