"""A tiny random model of each family, in which whatever sets the family apart changes the figures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 2048}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_STRETCHED = {"rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": 64}
_VISION = {"hidden_size": 16, "intermediate_size": 16}

# Each has its `model_type`, and its settings.
FAST = {
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **_STRETCHED}}),
    "qwen2": ("qwen2", {}),
    "llama 3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}},
    ),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS),
    "phi-3": ("phi3", {"partial_rotary_factor": 0.5}),
    "olmo-2": ("olmo2", {}),
}
PLAIN = {
    "mistral with a window": ("mistral", {"sliding_window": 5}),
    "qwen3 with a window": ("qwen3", {"use_sliding_window": True, **_WINDOW}),
    "llama dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5 with vision": (
        "qwen3_5",
        _HYBRID | {"vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}},
    ),
    "qwen3-next": ("qwen3_next", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3-moe with a router's loss": ("qwen3_moe", _EXPERTS | {"output_router_logits": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "router_jitter_noise": 0.1}),
    "phi-moe": ("phimoe", {"num_local_experts": 4, "router_jitter_noise": 0.5}),
    "gemma-2": (
        "gemma2",
        {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4, **_WINDOW},
    ),
    "gemma-3": ("gemma3_text", _WINDOW),
    "gemma-3 with vision": (
        "gemma3",
        _WINDOW | {"vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}},
    ),
    "phi": ("phi", {"resid_pdrop": 0.1}),
    "granite": ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}),
}
FAMILIES = FAST | PLAIN


def save_tiny_model(family, folder, vocabulary=40, **options):
    model_type, own = FAMILIES[family]
    tokens = {"vocab_size": vocabulary, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    settings = _SIZES | _HEADS | tokens | {"attention_dropout": 0.1} | own | options
    torch.manual_seed(0)
    if vision := settings.pop("vision_config", None):
        config = AutoConfig.for_model(model_type, text_config=settings, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    # As they start, biases are 0 and logits are too small for a cap or a scale to show.
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder
