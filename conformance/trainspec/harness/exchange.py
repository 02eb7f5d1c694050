"""What workers tell the controller through files, because a worker may die at any moment."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

# Written once a worker has collected: "cases" by node id, "versions", "paths", the "declared" dialects, the
# "misspelt" --case options and the "unsupported" requirements.
COLLECTION = "collection.json"
# Why the target would not load.
LOAD_ERROR = "load-error.json"


def loading_marker(folder: Path, worker: str) -> Path:
    """Exists while the worker imports the target."""
    return folder / f"{worker}.loading"


def stack_dump(folder: Path, worker: str) -> Path:
    """Gets the worker's stacks when a time limit ends it."""
    return folder / f"{worker}.stacks"


def post(folder: Path, name: str, content: Any) -> None:
    temporary = folder / f"{name}.{os.getpid()}"
    temporary.write_text(json.dumps(content), encoding="utf-8")
    temporary.replace(folder / name)


def read(folder: Path, name: str) -> Any:
    return json.loads((folder / name).read_text(encoding="utf-8")) if (folder / name).exists() else None
