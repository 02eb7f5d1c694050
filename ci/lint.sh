#!/usr/bin/env bash
# ruff on all code, mypy on the source.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff check .
ruff format --check .
mypy
