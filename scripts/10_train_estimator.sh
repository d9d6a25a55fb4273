#!/usr/bin/env bash
# Step 10: train the progress estimator.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 06 "$SFT_MERGED/config.json"
require 09 "$EXPLORED/exploration.json" "$EXPLORED/exploration_tiny.json"
with_ranks "${#GPU_LIST[@]}" "$ROOT/prm/train_our_progress_model.py" "$@"
verify "$PRM/config.json" "$PRM/summary.json"
