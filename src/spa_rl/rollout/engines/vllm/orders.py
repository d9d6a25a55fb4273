"""Requests to a server other than sampling: to load a version of the policy, to sleep and to wake."""

from pathlib import Path

import httpx

from spa_rl.rollout.engines.vllm.failures import refusal, require_success
from spa_rl.rollout.engines.vllm.servers import Server

_SLEEP_REMEDY = "Sleeping needs a vLLM that takes --enable-sleep-mode. Or set vllm.share_devices=false."


def load_adapter(server: Server, name: str, folder: Path) -> None:
    with server.loading:
        if server.adapter != name:
            unload_adapter(server)
            response = server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
            if "already been loaded" not in response.text:
                _require_obeyed(
                    server,
                    response,
                    f"It must be able to read {folder}, and run with --enable-lora, a large enough --max-lora-rank "
                    "and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
                )
            server.adapter = name


def unload_adapter(server: Server) -> None:
    if server.adapter:
        server.post("/v1/unload_lora_adapter", {"lora_name": server.adapter}, timeout=10)
        server.adapter = None


def load_weights(server: Server, folder: Path) -> None:
    with server.loading:
        if server.weights != folder:
            remedy = f"It must be able to read {folder}, and run with VLLM_SERVER_DEV_MODE=1 and no --enable-lora."
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            _require_obeyed(server, server.post("/collective_rpc", call), remedy)
            # The model keeps its name, so the cached keys and image features of the old weights would be used.
            for route in ("/reset_prefix_cache?reset_running_requests=true", "/reset_encoder_cache"):
                _require_obeyed(server, server.post(route, {}), remedy)
            server.weights = folder


def sleep(server: Server) -> None:
    """Level 1 keeps the weights in RAM. Level 2 needs them loaded again, which a server with LoRA cannot be asked."""
    _require_obeyed(server, server.post("/sleep?level=1", {}), _SLEEP_REMEDY)


def wake(server: Server) -> None:
    _require_obeyed(server, server.post("/wake_up", {}), "If its GPU is full, lower vllm.gpu_share.")


def _require_obeyed(server: Server, response: httpx.Response, remedy: str) -> None:
    """vLLM answers 500 both when it refuses and when it is dying. Only its health tells which."""
    if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR and server.is_healthy():
        raise refusal(response, remedy)
    require_success(response, remedy)
