#!/usr/bin/env bash
# Step 13: PPO.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Live rounds start vLLM, which only SPA has.
vllm="$(environment_folder SPA)/bin/vllm"
use_environment RL_train SPA
[[ ! -x "$vllm" ]] || export SPA_SET="'vllm.command=[\"$vllm\", \"serve\"]' ${SPA_SET:-}"

require 06 "$SFT_MERGED/config.json"
[[ -z "$TRAINS_ON_STORED" ]] || require 12 "$TRAINING_FILE"
require_gpus
bash "$ROOT/ppo/train_ppo_qwen3_8b.sh" "$@"
checkpoint="$(python -m spa_rl.manual print_checkpoint)"
verify "$checkpoint"/*model*.safetensors
