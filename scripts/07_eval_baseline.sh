#!/usr/bin/env bash
# Step 7: evaluate the baseline.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 06 "$SFT_MERGED/config.json"
require_gpus
MODEL_PATH="$SFT_MERGED" SAVE_PATH="$BASELINE" bash "$ROOT/eval/qwen3_8b_eval_webshop.sh"
verify "$BASELINE/metrics.json"
