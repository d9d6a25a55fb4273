#!/usr/bin/env bash
# Step 13: PPO. Its hyper-parameters are the recipe's, and any flag given here overrides them.
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/settings.sh"

ranks="$(python -m spa_rl.manual print_ranks)"
with_ranks "$ranks" "$ROOT/ppo/step_ppo.py" --data_file prm/sampled_data_rl_training_webshop_qwen3.json "$@"
