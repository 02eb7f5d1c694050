#!/usr/bin/env bash
# Run tox environments: all of them, or those named. Results and the report go to build/.
# What follows -- goes to `trainspec run`.
set -euo pipefail
cd "$(dirname "$0")/.."

if command -v pyenv >/dev/null; then
    # pyenv's shims hide every version that is not selected.
    PATH="$(dirname "$(python3 -c 'import sys; print(sys.executable)')"):$(printf '%s:' "$(pyenv root)"/versions/3.*/bin)$PATH"
fi
if ! python3 -c 'import tox_uv' 2>/dev/null; then
    tools=$(mktemp -d)
    trap 'rm -rf "$tools"' EXIT
    python3 -m venv "$tools"
    "$tools/bin/pip" install --quiet tox tox-uv
    PATH="$tools/bin:$PATH"
fi

environments=
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    environments+="${environments:+,}$1"
    shift
done
python3 -m tox run --skip-missing-interpreters false -e "${environments:-ALL}" "$@"
