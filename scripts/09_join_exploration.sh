#!/usr/bin/env bash
# Step 9: join the explored episodes.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
skip_unless "$EXPLORES" "the recipe uses no explored episodes"
require 08 "$EXPLORED"/explore/*.json
python "$ROOT/prm/data_org.py"
verify "$EXPLORED/exploration.json" "$EXPLORED/exploration_tiny.json"
