#!/usr/bin/env bash
# Step 10: train the progress estimator.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
skip_unless "$FITS_CREDIT$TRAINS_ON_STORED" "the recipe uses no estimator"
require 06 "$SFT_MERGED/config.json"
require 09 "$EXPLORED/exploration.json" "$EXPLORED/exploration_tiny.json"
require_gpus
with_ranks prm "$ROOT/prm/train_our_progress_model.py" "$@"
verify "$PRM/config.json" "$PRM/summary.json"
