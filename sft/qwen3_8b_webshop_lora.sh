#!/usr/bin/env bash
# Step 5: LoRA SFT. Its hyper-parameters are the recipe's, and any flag given here overrides them.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/settings.sh"

model_path="Qwen/Qwen3-8B"

# Unless the line above was edited, a recipe that was chosen or changed names its own model.
# The name is in two pieces here, so that a `sed` of the line above does not change it too.
if [[ -n "${SPA_MODEL:-}" || "$model_path" != Qwen/Qwen3"-8B" || -z "${SPA_RECIPE:-}${SPA_SET:-}" ]]; then
    set -- --model_name_or_path "${SPA_MODEL:-$model_path}" "$@"
fi
with_ranks sft "$ROOT/sft/train_sft_lora_qwen3.py" "$@"
