#!/usr/bin/env bash
# What every change must pass, in a new virtual environment outside the checkout.
# The whole runs on TensorFlow are left to the tox matrix, or two slow cores would need over 35 minutes.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/venv"
PATH="$scratch/venv/bin:$PATH"
export TOX_WORK_DIR="$scratch/tox"
# Hundreds of processes import the same modules.
unset PYTHONDONTWRITEBYTECODE
before=$(git status --porcelain)

# The README's test command, in two halves so that lint fails early.
pip install --quiet -e ".[dev]"
ci/lint.sh

# These run beside the rest, and use the cores while tests wait for servers, signals and time limits.
(
    ci/example.sh
    # The original settles the core level, and runs on the oldest Python.
    ci/test.sh tf_contrib -- --level core --quick -- --with-slow
    ci/test.sh torch
) >"$scratch/log" 2>&1 &
others=$!

status=0
pytest -n auto --quick --with-slow -q --json "$scratch/results.json" &&
    python ci/check_supported.py "$scratch/results.json" &&
    python ci/run_mutants.py --quick --skip-classic || status=$?
wait "$others" || status=$?
cat "$scratch/log"

if [ "$(git status --porcelain)" != "$before" ]; then
    echo "The tests wrote into the checkout:" >&2
    git status --short >&2
    exit 1
fi
exit "$status"
