"""Mistakes that would stop a trainer, found without reading any weights."""

import torch
from transformers import AutoConfig, AutoModelForTokenClassification, PretrainedConfig

from spa_rl.config import Recipe
from spa_rl.errors import UserError
from spa_rl.training.hubs import fetch_model


def read_config(name: str) -> PretrainedConfig:
    try:
        return AutoConfig.from_pretrained(fetch_model(name, weights=False), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _unusable(name, error) from error


def check_model(name: str, recipe: Recipe) -> None:
    """Refuse a model that cannot serve the recipe."""
    config = read_config(name)
    try:
        with torch.device("meta"):
            estimator = AutoModelForTokenClassification.from_config(config)
    except ValueError as error:
        raise _unusable(name, error) from error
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


def _unusable(name: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the model {name} ({str(error).splitlines()[0]}). Set model.name to a chat model such as Qwen3."
    )
