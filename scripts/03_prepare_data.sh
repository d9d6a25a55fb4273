#!/usr/bin/env bash
# Step 3: check the shop's files, the task lists and the expert episodes, and import the shop.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
python "$ROOT/envs/webshop/import_shop.py"
verify
