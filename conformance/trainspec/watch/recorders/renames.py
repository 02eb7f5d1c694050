"""Lets a rename go through that only the sandbox refuses.

Without privileges, an overlay cannot rename a folder that was there before, or move anything to another overlay. Early
Landlock forbids all moves between folders. `mv` and `shutil.move` then copy, and so does this.
"""

from __future__ import annotations

import errno
import functools
import os
from typing import Callable, Union

Path = Union[str, bytes, "os.PathLike[str]"]


def install() -> None:
    for name in ("rename", "replace"):
        # Like the built-in function, a partial does not become a method where pathlib's classes hold it.
        original = getattr(os, name)
        setattr(os, name, functools.update_wrapper(functools.partial(_rename, original), original))


def _rename(rename: Callable[..., None], src: Path, dst: Path, **folders: int | None) -> None:
    try:
        rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folder is not None for folder in folders.values()):
            raise
        _move_by_copying(rename, os.path.abspath(os.fsdecode(src)), os.path.abspath(os.fsdecode(dst)))


def _move_by_copying(rename: Callable[..., None], source: str, target: str) -> None:
    import shutil  # Rarely needed, and every Python process of the script loads this module.

    draft = os.path.join(os.path.dirname(target), f".moving-{os.getpid()}")
    is_folder = os.path.isdir(source) and not os.path.islink(source)
    remove: Callable[[str], None] = shutil.rmtree if is_folder else os.unlink
    if is_folder:
        shutil.copytree(source, draft, symlinks=True)
    else:
        shutil.copy2(source, draft, follow_symlinks=False)
    try:
        rename(draft, target)
    except OSError:
        remove(draft)
        raise
    remove(source)
