"""Makes seeded sequences of file operations, and writes down what each gave: TREES RESULTS [plain].

Each folder in TREES gets a sequence of its own, seeded by its name. `plain` leaves out changes of mode and time.
"""

import errno
import json
import mmap
import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

NAMES = ("a", "b", "runs", "last.pt", "link")


def describe(path):
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return "link", os.path.exists(path)
    if stat.S_ISDIR(status.st_mode):
        return "folder", sorted(os.listdir(path))
    # Only a time that was set on purpose is the same in two runs.
    return "file", Path(path).read_bytes().hex(), status.st_mode, status.st_mtime if status.st_mtime < 1.1e9 else None


def write(mode):
    def operation(path, _):
        with open(path, mode) as file:
            return file.write(b"new")

    return operation


def through_a_map(path, _):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        view[:1] = b"M"


def through_a_descriptor(path, _):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        os.unlink(os.path.basename(path), dir_fd=folder)
    finally:
        os.close(folder)


def in_c(path, _):
    with sqlite3.connect(f"{path}.db") as database:
        database.execute("create table if not exists losses (loss)")


def shell(command):
    return lambda *paths: subprocess.run(["sh", "-c", command, "sh", *paths], stderr=subprocess.DEVNULL).returncode


OPERATIONS = [
    *map(write, ("wb", "ab", "xb", "r+b")),
    *(through_a_map, through_a_descriptor, in_c, os.rename, os.replace, shutil.copyfile),
    *map(shell, ('echo more >> "$1"', 'rm -rf "$1"', 'mv -T "$1" "$2"', 'cat "$1" > "$2.copy"')),
    lambda path, _: describe(path),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.makedirs(f"{path}/a/b", exist_ok=True),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.unlink(path),
    lambda path, _: shutil.rmtree(path),
    lambda path, other: os.symlink(other, path),
    lambda path, _: sorted(found.name for found in Path(path).glob("*")),
]
ON_METADATA = [
    lambda path, _: os.chmod(path, 0o750),
    lambda path, _: os.utime(path, (1e9, 1e9 + 1)),
    *map(shell, ('chmod g+w "$1"', 'touch -c -d @1000000002 "$1"')),
]


def play(top, operations):
    draws = random.Random(os.path.basename(top))
    os.chdir(os.path.join(top, "project"))

    def path():
        start = draws.choice(["", "", os.path.join(top, "project"), os.path.join(top, "store"), "../store"])
        return os.path.join(start, *draws.choices(NAMES, k=draws.choice([1, 1, 2, 3])))

    for _ in range(80):
        index, paths = draws.randrange(len(operations)), (path(), path())
        try:
            result = operations[index](*paths)
        except (OSError, ValueError, sqlite3.Error) as error:
            result = errno.errorcode.get(getattr(error, "errno", None), type(error).__name__)
        yield (index, *(one.replace(top, "") for one in (*paths, str(result))))
    for folder, folders, files in sorted(os.walk(top)):
        yield from ((folder.replace(top, ""), name, describe(f"{folder}/{name}")) for name in sorted(folders + files))


if __name__ == "__main__":
    trees, results, *plain = sys.argv[1:]
    chosen = OPERATIONS if plain else OPERATIONS + ON_METADATA
    played = {name: list(play(os.path.join(trees, name), chosen)) for name in sorted(os.listdir(trees))}
    Path(results).write_text(json.dumps(played))
