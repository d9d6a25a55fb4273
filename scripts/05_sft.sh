#!/usr/bin/env bash
# Step 5: LoRA SFT on the expert episodes.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 01 "$MODEL_FOLDER/config.json"
require_gpus
# Only step 3 replaces a shop that exists.
[[ -d envs/webshop/shop ]] || python "$ROOT/envs/webshop/import_shop.py"
bash "$ROOT/sft/qwen3_8b_webshop_lora.sh" "$@"
verify "$SFT/adapter_model.safetensors"
