#!/usr/bin/env bash
# Step 0: what this machine has, and which pins suit its driver. Step 4 checks it against the recipe.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

mkdir -p "$SPA_STORE"
echo "Results go in $SPA_WORK (SPA_WORK), and environments and caches in $SPA_STORE (SPA_STORE):"
df -h "$SPA_WORK" "$SPA_STORE"
free -g
if ! nvidia-smi --id="$SPA_GPUS" --query-gpu=index,name,memory.total,memory.used,driver_version --format=csv; then
    [[ "${SPA_RECIPE:-qwen3-8b}" != qwen3-8b ]] ||
        fail "nvidia-smi cannot see GPUs $SPA_GPUS. Set SPA_GPUS, or choose a recipe for CPUs with SPA_RECIPE."
    echo "No GPU, so ${#GPU_LIST[@]} CPU processes will do the work."
fi
choose_pins
verify
