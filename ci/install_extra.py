"""Installs what one of the suite's extras names: its newest releases, or with --oldest exactly its lower bounds.

uv's `--resolution lowest-direct` would pass over a bound in silence if that release capped another package.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import tomllib

PROJECT = Path(__file__).resolve().parents[1] / "conformance/pyproject.toml"


def main() -> int:
    extras = tomllib.loads(PROJECT.read_text("utf-8"))["project"]["optional-dependencies"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extra", choices=extras)
    parser.add_argument("--oldest", action="store_true")
    options = parser.parse_args()
    wanted = [each.replace(">=", "==") if options.oldest else each for each in extras[options.extra]]
    return subprocess.call([sys.executable, "-m", "uv", "pip", "install", "--quiet", *wanted])


if __name__ == "__main__":
    sys.exit(main())
