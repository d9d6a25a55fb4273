#!/usr/bin/env bash
# Step 6: merge the SFT adapter. The result is the baseline.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 05 "$SFT/adapter_model.safetensors"
python "$ROOT/ppo/merge.py" --base_model_path "$MODEL_FOLDER" --adapter_path "$SFT" --output_dir "$SFT_MERGED"
verify "$SFT_MERGED/config.json"
