#!/usr/bin/env bash
# Step 14: merge PPO's checkpoint, evaluate it, and compare it with step 7.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 07 "$BASELINE/metrics.json" "$BASELINE/episodes.jsonl"
require_gpus
checkpoint="${1:-$(python -m spa_rl.manual print_checkpoint)}"
echo "Checkpoint: $checkpoint"
python "$ROOT/ppo/merge.py" --base_model_path "$SFT_MERGED" --adapter_path "$checkpoint" --output_dir "$MERGED"
MODEL_PATH="$MERGED" SAVE_PATH="$FINAL" bash "$ROOT/eval/qwen3_8b_eval_webshop.sh"
spa-rl compare "$BASELINE" "$FINAL" --json >eval/comparison.json
spa-rl compare "$BASELINE" "$FINAL"
verify "$FINAL/metrics.json" eval/comparison.json
