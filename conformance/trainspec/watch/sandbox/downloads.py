"""Keeps the models and data that a script has downloaded, so that the next run need not fetch them again."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterator

from trainspec.watch.sandbox.paths import Layout, with_parents

VARIABLES = (
    "HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "KERAS_HOME",
    "TRITON_CACHE_DIR", "CUDA_CACHE_PATH",
)  # fmt: skip


def caches() -> list[tuple[str, str]]:
    """Each library's folder, and a pattern for what it downloads there. A variable may name a user's own folder."""

    def folder(variable: str, default: str) -> str:
        return os.path.realpath(os.path.expanduser(os.environ.get(variable) or default))

    general = folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face, keras = folder("HF_HOME", f"{general}/huggingface"), folder("KERAS_HOME", "~/.keras")
    return [
        (folder("HF_HUB_CACHE", f"{hugging_face}/hub"), "*s--*"),
        (folder("HF_DATASETS_CACHE", f"{hugging_face}/datasets"), "*/*/*.*.*"),
        (folder("TORCH_HOME", f"{general}/torch"), "hub"),
        (keras, "datasets"),
        (keras, "models"),
    ]


def keep(layout: Layout, before: float) -> None:
    """Copy the new files to the real caches, if they were complete by that time. No real file is replaced."""
    for path, real in _written(layout):
        if not os.path.lexists(real) and path.lstat().st_ctime <= before:
            draft = f"{real}.{os.getpid()}.partial"
            try:
                real.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, draft, follow_symlinks=False)
                os.rename(draft, real)
            except OSError:  # The cache is full or read-only, so the next run downloads again.
                with contextlib.suppress(OSError):
                    os.unlink(draft)
                return


def _written(layout: Layout) -> Iterator[tuple[Path, Path]]:
    for cache, pattern in caches():
        for top in with_parents(cache):
            written = Path(layout.layer(top), os.path.relpath(cache, top))
            for found in written.glob(pattern):
                # In a copy, a link leads back to the real cache.
                if found.is_dir() and os.path.realpath(found) == str(found):
                    for folder, _, names in os.walk(found):
                        for name in names:
                            path = Path(folder, name)
                            if path.is_file() or path.is_symlink():
                                yield path, Path(cache, path.relative_to(written))
