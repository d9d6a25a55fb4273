#!/usr/bin/env bash
# Step 8: let the merged SFT model explore the training tasks.
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/settings.sh"

exec python -m spa_rl.manual explore "$@"
