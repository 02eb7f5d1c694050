"""Record the signatures of an original's functions that trainlib has too. Run it in that target's environment.

tox run -e tf_gan --notest && .tox/tf_gan/bin/python ci/record_signatures.py tf_gan
"""

from __future__ import annotations

import functools
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from trainspec.spec.signatures import MODULES, signature_of
from trainspec_fixtures import golden

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "trainspec_fixtures" / "golden"


def functions_of(target: str) -> dict[str, Any]:
    found = {}
    for path in ("", *MODULES):
        module: Any = importlib.import_module(f"trainspec.targets.{target}")
        module = functools.reduce(lambda outer, name: getattr(outer, name, None), filter(None, path.split(".")), module)
        names = (name for name in dir(module) if not name.startswith("_") and callable(getattr(module, name)))
        found.update({f"{path}.{name}".lstrip("."): getattr(module, name) for name in names})
    return found


def main(target: str) -> None:
    original = functions_of(target)
    shared = sorted(original.keys() & functions_of("trainlib").keys())
    recorded = {"version": golden.FORMAT_VERSION, **{name: signature_of(original[name]) for name in shared}}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items())
    (FOLDER / f"{target}.signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
