#!/usr/bin/env bash
# Use examples/project as its owner would, with our wheel: green as it is, and red with a fault planted.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/venv"
PATH="$scratch/venv/bin:$PATH"
unset TOX_WORK_DIR PYTHONPATH
pip wheel --quiet --no-deps --wheel-dir "$scratch" "$root/conformance"
TRAINSPEC=$(echo "$scratch"/trainspec-*.whl)
export TRAINSPEC
cp -r "$root/examples/project" "$scratch/project"
cd "$scratch/project"
pip install --quiet "$TRAINSPEC" tox --editable .

# The status, a line that must be in the output, and the command.
expect() {
    local wanted=$1 line=$2 status=0
    shift 2
    "$@" >"$scratch/log" 2>&1 || status=$?
    if [ "$status" -ne "$wanted" ] || ! grep -q "$line" "$scratch/log"; then
        cat "$scratch/log"
        echo "ci/example.sh: '$*' should exit $wanted and print '$line'. It exits $status." >&2
        exit 1
    fi
    echo "$* exits $status, as it should."
}

expect 0 '^PASS adapter:Adapter .* 1 known deviation' pytest -n auto --trainspec-json=good.json
expect 0 '^PASS adapter:Adapter .* numpy 1\.26' tox
expect 0 'numpy: 1.* -> 2' trainspec diff build/numpy1.json build/numpy2.json

sed -i 's/("step_count", "first_moments"/("first_moments"/' tinytrainer.py
cause="^Cause: the optimizer's step count restarted at the resume"
expect 1 "$cause" pytest -n auto --trainspec-json=bad.json
expect 1 '^Broke' trainspec diff good.json bad.json
expect 1 "$cause" tox run -e numpy1 -- --quick
expect 1 "$cause" tox run -e numpy2 -- --quick
