#!/usr/bin/env bash
# Runs the behaviour tier on the GPU, from a checkout, with the Python at hand. It installs nothing.
#
#   ci/gpu.sh [TARGET...]    by default, each built-in target whose framework is installed
#
# PYTHON names the interpreter (default python3), and RESULTS the output folder (default build/gpu).
# It needs NumPy, pytest and a framework. pytest-xdist and Hypothesis are used if they are there, and the
# report is written if Jinja and fastjsonschema are.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
results=${RESULTS:-$root/build/gpu}
export PYTHONPATH="$root:$root/conformance:$root/fixtures${PYTHONPATH:+:$PYTHONPATH}"

installed() {
    "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))' "$1"
}
keras_3() {
    installed keras && "$python" -c 'from importlib.metadata import version; exit(version("keras") < "3")'
}

targets=("$@")
if [ $# -eq 0 ]; then
    if installed tensorflow; then targets+=(trainlib); fi
    if installed tensorflow && keras_3; then targets+=(keras); fi
    if installed lightning || installed pytorch_lightning; then targets+=(lightning); fi
    for name in torch accelerate optax; do
        if installed $name; then targets+=($name); fi
    done
    if installed transformers && installed accelerate; then targets+=(transformers); fi
    if [ ${#targets[@]} -eq 0 ]; then
        echo "ci/gpu.sh: $python has neither TensorFlow nor PyTorch. Install one, or set PYTHON." >&2
        exit 2
    fi
fi

files=()
worst=0
for target in "${targets[@]}"; do
    file="$results/${target//[^[:alnum:]_]/-}.json"
    rm -f "$file" "$results/report.html"
    status=0
    "$python" -m trainspec run --target "$target" --device gpu --strict-deviations --json "$file" || status=$?
    # No GPU, a target that would not load, or a crash: the command has said which.
    if [ "$status" -gt 1 ]; then exit "$status"; fi
    if [ "$status" -ne 0 ]; then worst=1; fi
    if [ -f "$file" ]; then files+=("$file"); fi
done
if [ ${#files[@]} -gt 0 ] && installed jinja2 && installed fastjsonschema; then
    "$python" -m trainspec report "${files[@]}" --html "$results/report.html"
fi
exit "$worst"
