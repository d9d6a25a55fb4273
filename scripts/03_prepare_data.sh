#!/usr/bin/env bash
# Step 3: fetch those of WebShop's files that are missing, import the shop, and check the expert episodes.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
python "$ROOT/envs/webshop/import_shop.py"
verify
