#!/usr/bin/env bash
# Steps 0 to 14 in order. `run_all.sh 10` starts at step 10, and `run_all.sh 5 7` also stops after step 7.
set -euo pipefail
first=$((10#${1:-0})) last=$((10#${2:-14}))

for script in "$(dirname "${BASH_SOURCE[0]}")"/[01][0-9]_*.sh; do
    name="$(basename "$script")"
    step=$((10#${name:0:2}))
    ((first <= step && step <= last)) || continue
    echo "== $name"
    bash "$script" || {
        status=$?
        echo "Step $step failed. When it is put right, go on with: $0 $step" >&2
        exit "$status"
    }
done
