# Sourced by the numbered scripts: environments, and checks before and after a step.
source "$(dirname "${BASH_SOURCE[0]}")/settings.sh"

SFT=ckt/qwen3_8b_webshop_sft
SFT_MERGED=ckt/qwen3_8b_webshop_sft_merged
PRM=ckt/qwen3_8b_webshop_prm
MERGED=ckt/qwen3_8b_webshop_merged
EXPLORED=exploration/webshop/exploration_outputs
SCORED=prm/exploration_inference_results_webshop.json
TRAINING_FILE=prm/sampled_data_rl_training_webshop_qwen3.json
BASELINE=eval/webshop_eval_qwen3_baseline
FINAL=eval/webshop_eval_qwen3

CONDA="${SPA_CONDA:-$(command -v "${CONDA_EXE:-conda}" || command -v micromamba || echo none)}"

fail() {
    echo "Error: $*" >&2
    exit 2
}

# require STEP FILE...: the files that an earlier step makes.
require() {
    local step="$1" file
    shift
    for file; do [[ -s "$file" ]] || fail "$file is missing in $SPA_WORK. Run scripts/${step}_*.sh first."; done
}

# verify FILE...: what this step should have made.
verify() {
    local file
    for file; do [[ -s "$file" ]] || fail "The step ended without making $file. Read its messages above."; done
    echo "Done: $(basename "$0" .sh)"
}

# Sets CUDA to the newest that the driver runs, and PINS to the ending of its files in requirements/.
choose_pins() {
    local driver reason first_gpu="${SPA_GPUS%%,*}"
    if [[ -n "${SPA_CUDA:-}" ]]; then
        CUDA="$SPA_CUDA" reason="as SPA_CUDA says"
    elif ! driver="$(nvidia-smi --id="${first_gpu:-0}" --query-gpu=driver_version --format=csv,noheader 2>&1)"; then
        # Machines are often set up before their GPUs are attached, and newer drivers run CUDA 12 too.
        CUDA=12 reason="since no driver answers. They run on driver 525 or newer"
    elif [[ ! "$driver" =~ ^[0-9]+\. ]]; then
        fail "nvidia-smi gave '$driver' for the driver's version. Set SPA_CUDA to 12 or 13."
    elif ((${driver%%.*} < 525)); then
        fail "Driver $driver is too old: CUDA 12 needs 525. Update it, or set SPA_CUDA=12 to install all the same."
    else
        CUDA=$((${driver%%.*} < 580 ? 12 : 13)) reason="for driver $driver"
    fi
    case "$CUDA" in
        12) PINS=-cuda12.txt ;;
        13) PINS=.txt ;;
        *) fail "SPA_CUDA is $CUDA. It must be 12 or 13." ;;
    esac
    echo "Pins: CUDA $CUDA (requirements/SPA$PINS), $reason."
}

# The one in SPA_STORE, or else one of that name that conda knows.
environment_folder() {
    [[ "$CONDA" != none ]] || return 0
    if [[ -d "$SPA_STORE/envs/$1/conda-meta" ]]; then
        echo "$SPA_STORE/envs/$1"
    else
        "$CONDA" env list --json | awk -F'"' -v ending="/$1$" '$2 ~ ending && !found++ { print $2 }'
    fi
}

# activate NAME...: the first of these conda environments that exists. With none, the current Python or `.venv`.
activate() {
    local name folder
    for name; do
        folder="$(environment_folder "$name")"
        [[ -n "$folder" ]] || continue
        set +u # Activation scripts read unset variables.
        if [[ "$CONDA" == *micromamba ]]; then
            eval "$("$CONDA" shell hook --shell bash)" && micromamba activate "$folder"
        else
            eval "$("$CONDA" shell.bash hook)" && conda activate "$folder"
        fi
        set -u
        return
    done
    command -v spa-rl >/dev/null || PATH="$ROOT/.venv/bin:$PATH"
}

# Also sets what the recipe decides: the variables of `describe_recipe` in src/spa_rl/manual/preparation.py.
use_environment() {
    local facts
    activate "$@"
    command -v spa-rl >/dev/null || fail "spa-rl is not installed here. Run scripts/02_create_environments.sh first."
    facts="$(python -m spa_rl.manual describe_recipe)"
    eval "$facts"
    # The tiny model has no name. The steps find it where step 1 builds it.
    MODEL_FOLDER="${SPA_MODEL:-$MODEL_FOLDER}"
    [[ -z "$MODEL_SOURCE${SPA_MODEL_SOURCE:-}" ]] || export SPA_MODEL="$MODEL_FOLDER"
}

require_gpus() {
    [[ -z "$FOR_GPUS" ]] || nvidia-smi ${SPA_GPUS:+--id="$SPA_GPUS"} --query-gpu=name --format=csv >/dev/null 2>&1 ||
        fail "This step needs the recipe's GPUs, and nvidia-smi cannot see them. Attach them, or check SPA_GPUS."
}

# skip_unless VALUE REASON: end the step at once if the value is empty.
skip_unless() {
    [[ -z "$1" ]] || return 0
    echo "Skipped: $(basename "$0" .sh), because $2."
    exit 0
}
