#!/usr/bin/env bash
# Step 13: PPO. Its hyper-parameters are the recipe's, and any flag given here overrides them.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/settings.sh"

with_ranks ppo "$ROOT/ppo/step_ppo.py" --data_file prm/sampled_data_rl_training_webshop_qwen3.json "$@"
