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

# With neither variable, the recipe says how many devices to use.
export SPA_GPUS="${SPA_GPUS:-${CUDA_VISIBLE_DEVICES:-}}"
[[ -z "$SPA_GPUS" ]] || export CUDA_VISIBLE_DEVICES="$SPA_GPUS"
export PYTORCH_ALLOC_CONF="${PYTORCH_ALLOC_CONF:-expandable_segments:True}"

# with_ranks STAGE SCRIPT...: torchrun would open its port on every interface, so our own launcher starts the ranks.
with_ranks() {
    python -m spa_rl.manual launch_ranks "$@"
}
