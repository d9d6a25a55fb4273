# Sourced by every script, and when an environment of step 2 is activated.
# A rented machine's home folder is often on a small disk, so caches go in SPA_STORE unless they have a place already.
export PIP_CACHE_DIR="${PIP_CACHE_DIR:-$SPA_STORE/cache/pip}"
export MODELSCOPE_CACHE="${MODELSCOPE_CACHE:-$SPA_STORE/cache/modelscope}"
export VLLM_CACHE_ROOT="${VLLM_CACHE_ROOT:-$SPA_STORE/cache/vllm}"
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$SPA_STORE/cache/triton}"
export FLASHINFER_WORKSPACE_BASE="${FLASHINFER_WORKSPACE_BASE:-$SPA_STORE/cache/flashinfer}"
# HF_HOME itself stays, since the login token is there.
if [ -z "${HF_HOME:-}" ]; then
    export HF_HUB_CACHE="${HF_HUB_CACHE:-$SPA_STORE/cache/huggingface/hub}"
    export HF_XET_CACHE="${HF_XET_CACHE:-$SPA_STORE/cache/huggingface/xet}"
fi

# Xet downloads would go past the mirror.
if [ -n "${HF_ENDPOINT:-}" ]; then
    export HF_HUB_DISABLE_XET="${HF_HUB_DISABLE_XET:-1}"
fi
