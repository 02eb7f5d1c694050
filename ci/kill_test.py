"""Kills a run again and again at random moments, and compares its end with an uninterrupted run's.

Exits 1 unless the two are bit-identical, SIGTERM and SIGINT lost no step, and no temporary file is left.
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile

from trainspec.harness.loading import load_target
from trainspec.harness.options import DEFAULT_TARGET
from trainspec.suite.api.interruptions import check_survives, random_kills
from trainspec.suite.api.runs import ENTRIES, Run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each entry point (default 50)")
    parser.add_argument("--entry", choices=ENTRIES, action="append", help="may be repeated (default: all)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    options = parser.parse_args()
    target = load_target(options.target)
    for entry in options.entry or ENTRIES:
        print(f"{entry}, seed {options.seed}:", flush=True)
        with tempfile.TemporaryDirectory() as logdir:
            try:
                last_step = check_survives(Run(target, entry, logdir), random_kills(options.kills, options.seed), print)
            except AssertionError as failure:
                print(f"FAIL {entry}: {failure}")
                return 1
        print(f"PASS {entry}: {options.kills} kills, bit-identical at step {last_step}, none lost to SIGTERM or SIGINT")
    return 0


if __name__ == "__main__":
    sys.exit(main())
