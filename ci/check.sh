#!/usr/bin/env bash
# What every change must pass, in a new virtual environment outside the checkout.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/venv"
PATH="$scratch/venv/bin:$PATH"
export TOX_WORK_DIR="$scratch/tox"
before=$(git status --porcelain)

# The README's test command, in two halves so that lint fails early.
pip install --quiet -e ".[dev]"
ci/lint.sh
pytest -n auto -q --json "$scratch/results.json"

# The reference implementation supports everything: an unsupported case would be a check that silently does not run.
if grep -q '"outcome": "unsupported"' "$scratch/results.json"; then
    echo "trainlib has unsupported cases." >&2
    exit 1
fi
trainspec mutants --skip-classic
# The original settles the core level. At the safety level it spends minutes hanging, which is left to the matrix.
ci/test.sh tf_contrib -- --level core

if [ "$(git status --porcelain)" != "$before" ]; then
    echo "The tests wrote into the checkout:" >&2
    git status --short >&2
    exit 1
fi
