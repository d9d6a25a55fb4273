# Sourced by every script. docs/server.md explains the SPA_* variables.
set -euo pipefail

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# Paths are made absolute before we leave the folder that they start from.
if [[ "${SPA_STORE:-/}" != /* ]]; then SPA_STORE="$PWD/$SPA_STORE"; fi
for name in SPA_RECIPE SPA_MODEL; do
    if [[ -e "${!name:-}" && "${!name}" != /* ]]; then export "$name=$PWD/${!name}"; fi
done
mkdir -p "${SPA_WORK:=$ROOT}"
cd "$SPA_WORK"
export SPA_WORK="$PWD"
export SPA_STORE="${SPA_STORE:-$SPA_WORK/store}"
source "$ROOT/scripts/caches.sh"

export SPA_GPUS="${SPA_GPUS:-${CUDA_VISIBLE_DEVICES:-0,1,2,3}}"
export CUDA_VISIBLE_DEVICES="$SPA_GPUS"
IFS=, read -ra GPU_LIST <<<"$SPA_GPUS"
export PYTORCH_ALLOC_CONF="${PYTORCH_ALLOC_CONF:-expandable_segments:True}"
# torchrun would leave each rank one thread, and DeepSpeed would give each of them all.
threads=$(($(getconf _NPROCESSORS_ONLN) / ${#GPU_LIST[@]}))
RANK_THREADS="${OMP_NUM_THREADS:-$((threads > 0 ? threads : 1))}"

with_deepspeed() {
    # On a machine with no GPU, DeepSpeed takes LOCAL_SIZE for the number of devices.
    OMP_NUM_THREADS="$RANK_THREADS" LOCAL_SIZE="${#GPU_LIST[@]}" env -u CUDA_VISIBLE_DEVICES \
        deepspeed --quiet --include="localhost:$SPA_GPUS" --master_port="${SPA_PORT:-29500}" "$@"
}

with_torchrun() {
    local ranks="$1"
    shift
    OMP_NUM_THREADS="$RANK_THREADS" \
        torchrun --nproc_per_node="$ranks" --master_addr=127.0.0.1 --master_port="${SPA_PORT:-6603}" "$@"
}
