#!/usr/bin/env bash
# Step 11: give each explored turn its value, on every GPU.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 09 "$EXPLORED/exploration.json"
require 10 "$PRM/config.json"
with_ranks "${#GPU_LIST[@]}" "$ROOT/prm/inference_prm.py" "$@"
verify "$SCORED"
