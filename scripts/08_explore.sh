#!/usr/bin/env bash
# Step 8: explore the training tasks.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
skip_unless "$EXPLORES" "the recipe uses no explored episodes"
require 06 "$SFT_MERGED/config.json"
require_gpus
bash "$ROOT/exploration/webshop/my_generate_response_webshop.sh"
verify "$EXPLORED/explore/webshop_traj_0.json"
