#!/usr/bin/env bash
# Step 2: make the conda environments SPA and RL_train. With SPA_CONDA=none, check the current one.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

for name in SPA RL_train; do
    if [[ "$CONDA" != none ]]; then
        [[ -n "$(environment_folder "$name")" ]] || "$CONDA" env create --yes --file "$ROOT/requirements/$name.yml"
        (activate "$name" && python -m pip install --quiet -r "$ROOT/requirements/$name.txt" --editable "$ROOT")
        # spaCy's models are not pip packages. Its own libraries have just come from pip.
        "$CONDA" install --yes --quiet --no-deps --name "$name" --override-channels --channel conda-forge \
            spacy-model-en_core_web_lg=3.8.0
    fi
    (
        activate "$name"
        python -c "import deepspeed, spa_rl; from transformers import Qwen3ForCausalLM" ||
            fail "Install conda and run this again, or: pip install -r requirements/SPA.txt --editable ."
    )
    [[ "$CONDA" != none ]] || break
done
verify
