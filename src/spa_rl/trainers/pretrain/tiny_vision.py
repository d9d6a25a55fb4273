"""A tiny Qwen3-VL in place of the tiny Qwen3, for episodes with images."""

from pathlib import Path

import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from spa_rl.config.model import ModelConfig
from spa_rl.models.vision import Vision
from spa_rl.runtime.files import write_json

_START, _END, _IMAGE, _VIDEO = _TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
# A token for each square of 16 pixels.
_PATCHES = {"patch_size": 8, "temporal_patch_size": 1}
_MERGED = 2
_MOST_PIXELS = 256 * 256
_CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{{% else %}}{_START}{_IMAGE}{_END}{{% endif %}}"
    "{% endfor %}{% endif %}"
)


def save_processor(tokenizer: PreTrainedTokenizerBase, settings: ModelConfig, out: Path) -> Vision:
    tokenizer.add_tokens(list(_TOKENS), special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", _CONTENT)
    tokenizer.save_pretrained(out)
    processor = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    processor_sizes = {"merge_size": _MERGED, "size": {"shortest_edge": 16 * 16, "longest_edge": _MOST_PIXELS}}
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(out / "preprocessor_config.json", processor | processor_sizes | _PATCHES | scaling)
    return Vision(out, "qwen3_vl", settings)


def new_model(text: PretrainedConfig, vision: Vision) -> PreTrainedModel:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")
    heads = ("num_attention_heads", "num_key_value_heads", "head_dim")
    # A head's rotary pairs are dealt out to time, rows and columns.
    third = text.head_dim // 2 // 3
    sections = [text.head_dim // 2 - 2 * third, third, third]
    positions = text.rope_parameters | {"mrope_section": sections, "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "num_position_embeddings": 64}
    joint = {"out_hidden_size": text.hidden_size, "spatial_merge_size": _MERGED, "deepstack_visual_indexes": []}
    start, end, image, video = vision.tokenizer.convert_tokens_to_ids(list(_TOKENS))
    config = transformers.Qwen3VLConfig(
        text_config={name: getattr(text, name) for name in (*sizes, *heads, "eos_token_id")}
        | {"rope_parameters": positions},
        vision_config=tower | joint | _PATCHES,
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )
    model = transformers.Qwen3VLForConditionalGeneration(config)
    model.get_decoder().vision = vision
    return model
