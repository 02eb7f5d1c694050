"""Where no overlay can be mounted, the script runs in a copy of its folder.

The copy of the path P is at root + P. What is not worth copying is a symlink to the real thing, which the
kernel is told to keep read-only.
"""

from __future__ import annotations

import os
import shutil
from typing import Iterable

from trainspec.watch.sandbox import downloads
from trainspec.watch.sandbox.paths import Layout, entries, is_real_folder, is_under, nearby, parents, with_parents

MOST_LINKS = 20_000
_CACHE_BYTES = 2**20


def make(layout: Layout) -> None:
    root = layout.layer("/")
    caches = [cache for cache, _ in downloads.caches()]
    variables = [os.environ[name] for name in downloads.VARIABLES if os.path.isabs(os.environ.get(name, ""))]
    copy([layout.folder], root, most_links=None)
    # The folders above each are laid out, so that what is not there yet can be made.
    new_files = [os.path.join(folder, "entry") for folder in (layout.folder, *variables)]
    for path in (*new_files, *layout.named, *caches):
        links = [os.path.split(one) for one in with_parents(path) if os.path.islink(one)]
        above = [*parents(os.path.realpath(path)), *(os.path.join(os.path.realpath(top), name) for top, name in links)]
        copy([one for one in above if os.path.isdir(one) and not is_under(one, *layout.unguarded)], root)
    copy(nearby([layout.folder, *layout.named], layout.unguarded), root)
    copy(nearby(caches, layout.unguarded, _CACHE_BYTES), root)


def copy(paths: Iterable[str], root: str, most_links: int | None = MOST_LINKS) -> None:
    """What lies in or below a folder of more than `most_links` entries stays read-only."""
    for path in paths:
        is_folder = is_real_folder(path)
        folders = with_parents(path) if is_folder else parents(path)
        if not all(_link_entries(folder, root, most_links) for folder in folders) or is_folder:
            continue
        if os.path.islink(root + path):
            os.unlink(root + path)
        if os.path.islink(path):
            target = os.readlink(path)
            os.symlink(root + target if os.path.isabs(target) else target, root + path)
        else:
            shutil.copy2(path, root + path)


def _link_entries(folder: str, root: str, most: int | None) -> bool:
    """Turn the link to a real folder into a folder of links. Return False if it has too many entries."""
    place = root + folder.rstrip(os.sep)
    if is_real_folder(place):
        return True
    found = entries(folder, None if most is None else most + 1)
    if most is not None and len(found) > most:
        return False
    if os.path.islink(place):
        os.unlink(place)
    os.mkdir(place)
    for path in found:
        os.symlink(path, root + path)
    return True
