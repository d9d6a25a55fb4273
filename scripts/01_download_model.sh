#!/usr/bin/env bash
# Step 1: download the recipe's model, or build a tiny one if it names none.
# SPA_MODEL_SOURCE=modelscope:Qwen/Qwen3-8B takes the model from ModelScope.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

activate SPA
# The downloader is part of the package.
command -v spa-rl >/dev/null || bash "$ROOT/scripts/02_create_environments.sh"
use_environment SPA

if [[ -z "${SPA_MODEL:-}" ]]; then
    python -m spa_rl.manual build_tiny_model
else
    # Given a folder, `download` only checks that the model in it is whole.
    { [[ -s "$SPA_MODEL/tokenizer_config.json" ]] && spa-rl download "$SPA_MODEL" --out "$SPA_MODEL"; } ||
        spa-rl download "${SPA_MODEL_SOURCE:-${MODEL_SOURCE:-$SPA_MODEL}}" --out "$SPA_MODEL"
fi
verify "$MODEL_FOLDER/config.json" "$MODEL_FOLDER/tokenizer_config.json"
