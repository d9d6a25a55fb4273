"""A tiny random model of each vision-language family, with its own kind of processor and chat template."""

import json

import numpy as np
import PIL.Image
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_PARTS = (
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
)
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    + _PARTS.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}"
    + _PARTS.replace("IMAGE", "<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *_TILES]
_TEXT = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 2048}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": None, "pad_token_id": None}
_TOWER = {"hidden_size": 64, "intermediate_size": 16, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "spatial_merge_size": 2}
_POSITIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}

# Each one's settings for text, and for its tower.
VISION_FAMILIES = {
    "qwen2_5_vl": ({"rope_parameters": _POSITIONS}, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (
        {"rope_parameters": _POSITIONS | {"mrope_interleaved": True}, "head_dim": 32},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    ),
    "idefics3": (
        {"model_type": "llama"},
        _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
    ),
}


def save_vision_model(family, folder):
    pieces = ByteLevelBPETokenizer()
    text = "What is this? It is a red square. User: What Assistant: Compare and"
    pieces.train_from_iterator([text] * 3, 330, show_progress=False, special_tokens=_MARKERS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, pad_token=_MARKERS[0], eos_token=_MARKERS[2]
    )
    is_smol = family == "idefics3"
    tokenizer.add_tokens(_SMOL_TOKENS if is_smol else list(_QWEN_TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = _SMOL_TEMPLATE if is_smol else _QWEN_TEMPLATE
    tokenizer.save_pretrained(folder)
    if is_smol:
        own = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 0}
        processor = {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
        processor |= {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    else:
        own = {name: tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        processor |= {"size": {"shortest_edge": 64, "longest_edge": 4096}, "temporal_patch_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    text, tower = VISION_FAMILIES[family]
    text = _TEXT | text | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(tower), **own)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))
