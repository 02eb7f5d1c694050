"""Installs what one of the suite's extras names: its newest releases, or exactly its lower bounds.

uv's `--resolution lowest-direct` would pass over a bound in silence if that release capped another package.
"""

import argparse
import subprocess
import sys

from extras import EXTRAS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", choices=[f"{age}-{extra}" for age in ("oldest", "newest") for extra in EXTRAS])
    age, _, extra = parser.parse_args().environment.partition("-")
    wanted = [each.replace(">=", "==") if age == "oldest" else each for each in EXTRAS[extra]]
    return subprocess.call([sys.executable, "-m", "uv", "pip", "install", "--quiet", *wanted])


if __name__ == "__main__":
    sys.exit(main())
