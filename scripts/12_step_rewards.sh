#!/usr/bin/env bash
# Step 12: step rewards from progress and grounding.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
skip_unless "$TRAINS_ON_STORED" "the recipe trains on live episodes alone"
require 11 "$SCORED"
python "$ROOT/prm/rl_data_org.py" "$@"
verify "$TRAINING_FILE"
