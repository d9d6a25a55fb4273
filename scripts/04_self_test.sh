#!/usr/bin/env bash
# Step 4: toy files, quick tests, and the doctor's check of this machine against the recipe.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

use_environment SPA
require 01 "$MODEL_FOLDER/config.json"
python "$ROOT/scripts/make_demo_data.py"
python "$ROOT/tests/run_all.py"
python -m spa_rl.manual doctor
verify data/demo/{webshop_sft,exploration,inference_results}_demo.json
