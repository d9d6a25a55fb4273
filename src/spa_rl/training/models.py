"""Loading models, giving them LoRA, and merging it back."""

from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification, PreTrainedModel

from spa_rl.chat import Renderer
from spa_rl.config import LoraSettings, ModelSettings, Recipe
from spa_rl.errors import UserError

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
USE_BF16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported()


def check_model(name: str, recipe: Recipe) -> None:
    """Refuse a model that cannot serve the recipe, without reading its weights."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            estimator = AutoModelForTokenClassification.from_config(config)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the model {name} ({str(error).splitlines()[0]}). "
            "Set model.name to the Hugging Face name or the folder of a chat model such as Qwen3."
        ) from error
    # The engine attends to the whole episode, so a sliding window is a limit too.
    for limit in filter(None, (getattr(config, key, None) for key in ("max_position_embeddings", "sliding_window"))):
        if recipe.model.max_context > limit:
            raise UserError(f"{name} reads {limit} tokens. Lower model.max_context from {recipe.model.max_context}.")
    layers = {
        path.rpartition(".")[2]
        for path, module in estimator.base_model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    for section, lora in (("sft", recipe.sft.lora), ("prm", recipe.prm.lora), ("ppo", recipe.ppo.lora)):
        if lora and not (lora.modules and layers.issuperset(lora.modules)):
            raise UserError(f"{section}.lora.modules is {lora.modules}. Choose from {name}'s: {sorted(layers)}.")


def load_model(
    name: str | Path, kind: Any = AutoModelForCausalLM, all_weights_train: bool = False, **options: Any
) -> PreTrainedModel:
    """Weights that train stay in fp32, since bf16 rounds a small update away."""
    dtype = torch.bfloat16 if USE_BF16 and not all_weights_train else torch.float32
    return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False, **options).to(DEVICE)


def prepare_for_training(model: PreTrainedModel, settings: ModelSettings) -> None:
    """Dropout goes off, so that a forward pass repeats the sampler's probabilities."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
    if settings.gradient_checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model.train()


def lora_config(settings: LoraSettings, **options: Any) -> LoraConfig:
    return LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.modules, **options)


def merge(base: str | Path, adapter: Path, out: Path) -> None:
    """Write a plain Hugging Face model, with the tokenizer and prompt that the adapter learned on."""
    PeftModel.from_pretrained(load_model(base), adapter).merge_and_unload().save_pretrained(out)
    Renderer.load(adapter).save(out)
