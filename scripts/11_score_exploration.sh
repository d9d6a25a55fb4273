#!/usr/bin/env bash
# Step 11: give each explored turn its value, on every GPU.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
skip_unless "$TRAINS_ON_STORED" "the recipe trains on live episodes alone"
require 09 "$EXPLORED/exploration.json"
require 10 "$PRM/config.json"
require_gpus
with_ranks prm "$ROOT/prm/inference_prm.py" "$@"
verify "$SCORED"
