#!/usr/bin/env bash
# Step 8: explore the training tasks.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 06 "$SFT_MERGED/config.json"
bash "$ROOT/exploration/webshop/my_generate_response_webshop.sh"
verify "$EXPLORED/explore/webshop_traj_0.json"
