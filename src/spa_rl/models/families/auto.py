"""Deciding which models take the fast path: packed passes, lean layers, logits in chunks, and our own KV cache.

That path assumes full causal attention in every layer, and logits that are a plain product with the head's weight.
Whatever is listed here must have a case in `tests/test_families.py`.
"""

from transformers import PretrainedConfig

_FAST_FAMILIES = ("llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe")
# The other kinds depend on the longest episode in a pass.
_FAST_POSITIONS = ("default", "linear", "llama3", "yarn")


def auto(config: PretrainedConfig) -> bool:
    return fast_path_obstacle(config) is None


def fast_path_obstacle(config: PretrainedConfig) -> str | None:
    if config.model_type not in _FAST_FAMILIES:
        return f"the {config.model_type} family"
    if getattr(config, "sliding_window", None):
        return "a sliding window"
    if (positions := config.rope_parameters["rope_type"]) not in _FAST_POSITIONS:
        return f"{positions} rotary positions"
    if getattr(config, "output_router_logits", False):
        return "a router's loss"
    if getattr(config, "quantization_config", None):
        return "quantised weights"
    return None
