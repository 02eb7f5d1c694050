#!/usr/bin/env bash
# trainlib's branch coverage by the suite alone. For ci/mutation_test.py, it also notes each case's lines and time.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p build
export COVERAGE_FILE="$PWD/build/coverage" PYTHONPATH="$PWD/ci${PYTHONPATH:+:$PYTHONPATH}"
trainspec run -- -n auto --cov=trainlib --cov-config="$PWD/pyproject.toml" --cov-context=test --cov-report= \
    -p coverage_contexts --junitxml="$PWD/build/cases.xml" "$@"
coverage report --show-missing --skip-covered
coverage json --quiet -o - | python -c '
import json, sys
totals = json.load(sys.stdin)["totals"]
print("{covered_branches} of {num_branches} branches are covered.".format(**totals))
sys.exit(totals["covered_branches"] < 0.95 * totals["num_branches"])'
