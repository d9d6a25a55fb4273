#!/usr/bin/env bash
# Step 2: make the conda environments SPA and RL_train, with the driver's pins. With SPA_CONDA=none, check the current one.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

create() {
    local name="$1" folder="$SPA_STORE/envs/$1" by_name="$HOME/.conda/envs"
    "$CONDA" env create --yes --prefix "$folder" --file "$ROOT/requirements/$name.yml"
    # The link lets `conda activate NAME` find it, with no change to conda's settings.
    if [[ "$CONDA" == *micromamba ]]; then
        by_name="$("$CONDA" info --json | awk -F'"' '$2 == "base environment" { print $4 }')/envs"
    fi
    mkdir -p "$by_name"
    [[ "$by_name/$name" -ef "$folder" ]] || ln -sfT "$folder" "$by_name/$name"
}

install() {
    local name="$1" folder hooks
    folder="$(environment_folder "$name")"
    # NVIDIA's wheels for 12 and 13 write the same files, and pip would leave a mixture.
    [[ -z "$(find "$folder"/lib/python3*/site-packages -maxdepth 1 -name 'nvidia_nccl_cu*' ! -name "*_cu$CUDA-*")" ]] ||
        fail "$name was made for another CUDA than $CUDA. Keep it by setting SPA_CUDA, or remove it and run this again:" \
            "$CONDA env remove --prefix '$folder'"
    # pip unpacks gigabytes of wheels in TMPDIR.
    mkdir -p "$SPA_STORE/tmp"
    (activate "$name" && TMPDIR="$SPA_STORE/tmp" python -m pip install --quiet -r "$ROOT/requirements/$name$PINS" --editable "$ROOT")
    # spaCy's models are not pip packages. Its own libraries have just come from pip.
    "$CONDA" install --yes --quiet --no-deps --prefix "$folder" --override-channels --channel conda-forge \
        spacy-model-en_core_web_lg=3.8.0
    # For commands that are typed in the environment, and go through no script.
    hooks="$folder/etc/conda/activate.d"
    mkdir -p "$hooks"
    {
        printf '[ -n "${SPA_STORE:-}" ] || export SPA_STORE=%q\n' "$SPA_STORE"
        cat "$ROOT/scripts/caches.sh"
    } >"$hooks/spa-rl.sh"
}

# A recipe for CPUs needs no CUDA, so an environment that already has spa-rl will do.
if (use_environment SPA && [[ -z "$FOR_GPUS" ]]) 2>/dev/null; then
    use_environment SPA
    python -m spa_rl.manual check_packages
    verify
    exit
fi

choose_pins
export CONDA_PKGS_DIRS="${CONDA_PKGS_DIRS:-$SPA_STORE/cache/conda}"
for name in SPA RL_train; do
    if [[ "$CONDA" != none ]]; then
        [[ -n "$(environment_folder "$name")" ]] || create "$name"
        install "$name"
    fi
    (
        activate "$name"
        python -c "import deepspeed, spa_rl; from transformers import Qwen3ForCausalLM" ||
            fail "Install conda and run this again, or: pip install -r requirements/SPA$PINS --editable ."
    )
    [[ "$CONDA" != none ]] || break
done
verify
