#!/usr/bin/env bash
# Step 5: LoRA SFT. Its hyper-parameters are the recipe's, and any flag given here overrides them.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/settings.sh"

model_path="Qwen/Qwen3-8B"

with_ranks "${#GPU_LIST[@]}" "$ROOT/sft/train_sft_lora_qwen3.py" --model_name_or_path "${SPA_MODEL:-$model_path}" "$@"
