#!/usr/bin/env bash
# Step 0: what this machine has, and which pins suit its driver. Step 4 checks it against the recipe.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

mkdir -p "$SPA_STORE"
echo "Results go in $SPA_WORK (SPA_WORK), and environments and caches in $SPA_STORE (SPA_STORE):"
df -h "$SPA_WORK" "$SPA_STORE"
free -g || echo "The size of the RAM is not known."
nvidia-smi ${SPA_GPUS:+--id="$SPA_GPUS"} --query-gpu=index,name,memory.total,memory.used,driver_version --format=csv \
    2>/dev/null || echo "No GPU is attached. Steps 0 to 4 need none, and a recipe for CPUs needs none at all."
choose_pins
verify
