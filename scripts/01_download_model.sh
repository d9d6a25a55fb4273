#!/usr/bin/env bash
# Step 1: download the model into SPA_MODEL. SPA_MODEL_SOURCE=modelscope:Qwen/Qwen3-8B takes it from ModelScope.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

activate SPA
# The downloader is part of the package.
command -v spa-rl >/dev/null || bash "$ROOT/scripts/02_create_environments.sh"
use_environment SPA

# Given a folder, `download` only checks that the model in it is whole.
{ [[ -s "$SPA_MODEL/tokenizer_config.json" ]] && spa-rl download "$SPA_MODEL" --out "$SPA_MODEL"; } ||
    spa-rl download "${SPA_MODEL_SOURCE:-Qwen/Qwen3-8B}" --out "$SPA_MODEL"
verify "$SPA_MODEL/config.json" "$SPA_MODEL/tokenizer_config.json"
