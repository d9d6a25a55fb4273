#!/usr/bin/env bash
# Steps 0 to 14 with a tiny model on two CPU processes. `make rehearse` installs what it needs first.
set -euo pipefail
scripts="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"

# The settings of a real run may be exported in this shell. The rehearsal must not write into that run's folders.
unset SPA_MODEL SPA_MODEL_SOURCE SPA_GPUS SPA_SET SPA_STORE
export SPA_RECIPE=rehearsal SPA_WORK="${1:-$scripts/../runs/rehearsal}" CUDA_VISIBLE_DEVICES=
exec bash "$scripts/run_all.sh"
