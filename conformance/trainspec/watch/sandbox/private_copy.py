"""Where no overlay can be mounted, the script runs in a copy of its folder.

The copy of the path P is at root + P. What is not worth copying is a symbolic link to the real thing, which the
kernel is told to keep read-only.
"""

from __future__ import annotations

import os
import shutil
from typing import Iterable

from trainspec.watch.sandbox.paths import entries, parents


def copy(paths: Iterable[str], root: str) -> None:
    for path in paths:
        for folder in parents(path):
            _link_entries(folder, root)
        if os.path.isdir(path) and not os.path.islink(path):
            _link_entries(path, root)
            continue
        if os.path.islink(root + path):
            os.unlink(root + path)
        if os.path.islink(path):
            target = os.readlink(path)
            os.symlink(root + target if os.path.isabs(target) else target, root + path)
        else:
            shutil.copy2(path, root + path)


def _link_entries(folder: str, root: str) -> None:
    """Turn the link to a real folder into a folder of links."""
    place = root + folder.rstrip(os.sep)
    if os.path.islink(place):
        os.unlink(place)
    if not os.path.exists(place):
        os.mkdir(place)
        for path in entries(folder):
            os.symlink(path, root + path)
