#!/bin/sh
# Checks that a model recorded with tf.contrib trains the same with trainlib on a current TensorFlow.
#   ci/upgrade.sh record FILE     in the TensorFlow 1.14 environment
#   ci/upgrade.sh compare FILE    in the current one
set -eu

model="$(dirname "$0")/upgrade_model.py"

case "$#:${1:-}" in
2:record)
    mkdir -p "$(dirname "$2")"
    trainspec record "$model:build" -o "$2"
    ;;
2:compare)
    trainspec compare "$model:build" "$2"

    echo "With another decay rate, which first applies in step 9:"
    status=0
    output=$(trainspec compare "$model:build_with_slower_decay" "$2") || status=$?
    echo "$output"
    case "$status:$output" in
    1:*"First difference at step 9,"*) ;;
    *)
        echo "Expected status 1 and a first difference at step 9, got status $status." >&2
        exit 1
        ;;
    esac
    ;;
*)
    echo "usage: $0 record|compare FILE" >&2
    exit 2
    ;;
esac
