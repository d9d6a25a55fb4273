"""Mistakes that would stop a trainer, found without reading any weights."""

import json

import torch
from transformers import PretrainedConfig, PreTrainedModel

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import LoraConfig
from spa_rl.data.renderer import sees_no_images
from spa_rl.models.estimator import estimator_is_blind
from spa_rl.models.family import describe_path
from spa_rl.models.hubs import fetch_model
from spa_rl.models.loading import add_lora, load_config, unusable
from spa_rl.models.vision import FAMILIES, model_class
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError

# Under these names peft also adapts a mixture's stacked experts, which take no dropout and are lost in a bf16 merge.
_NAMES_OF_EXPERTS = ("gate_proj", "up_proj", "down_proj")


def read_config(name: str) -> PretrainedConfig:
    return load_config(fetch_model(name, weights=False))


def check_model(name: str, recipe: Recipe) -> None:
    say(examine_model(name, recipe))


def examine_model(name: str, recipe: Recipe) -> str:
    """Refuse a model that cannot serve the recipe. Returns how it will be run."""
    config = read_config(name)
    try:
        with torch.device("meta"):
            model = model_class(config).from_config(config)
    except ValueError as error:
        raise unusable(name, error) from error
    _check_context(name, config.get_text_config(), recipe.model.max_context)
    _check_lora(name, model, recipe)
    return f"{name} {describe_path(model.config, recipe.model)}."


def require_sight(name: str, recipe: Recipe) -> None:
    """Refuse a model that cannot see images."""
    if read_config(name).model_type not in FAMILIES:
        raise sees_no_images(name)
    if recipe.fits_credit:
        raise estimator_is_blind()


def _check_context(name: str, config: PretrainedConfig, max_context: int) -> None:
    limit = getattr(config, "max_position_embeddings", None)
    reason = ""
    positions = getattr(config, "rope_parameters", None) or {}
    if positions.get("rope_type") == "longrope":
        # Past that, a trainer would see the episode's start otherwise than the sampler did.
        limit = positions["original_max_position_embeddings"]
        reason = " before it rescales every position"
    if limit and 0 < limit < max_context:
        raise UserError(
            f"The context length of {name} is {limit:,} tokens{reason}, and model.max_context is {max_context:,}. "
            f"Set model.max_context={limit}."
        )


def _adaptable_layers(model: PreTrainedModel) -> list[str]:
    has_experts = any("experts" in path and weight.dim() == 3 for path, weight in model.named_parameters())
    paths = [path.split(".") for path, module in model.get_decoder().named_modules() if type(module) is torch.nn.Linear]
    return sorted(
        {".".join(path[-2:]) if has_experts and path[-1] in _NAMES_OF_EXPERTS else path[-1] for path in paths}
    )


def _check_lora(name: str, model: PreTrainedModel, recipe: Recipe) -> None:
    in_use = {"sft": recipe.uses_sft, "prm": recipe.fits_credit, "ppo": not recipe.ppo.full_weights}
    asked = {
        f"{section}.lora.modules": lora.modules
        for section, used in in_use.items()
        if used and (lora := getattr(recipe, section).lora)
    }
    if not asked:
        return
    for section in in_use:
        lora = getattr(recipe, section).lora
        if lora and lora.layers and not hasattr(model.get_decoder(), "layers"):
            raise UserError(f"{section}.lora.layers does not work with the layout of {name}. Leave it unset.")
    layers = _adaptable_layers(model)
    wrong = {key: modules for key, modules in asked.items() if not (modules and set(modules) <= set(layers))}
    if wrong:
        key, modules = next(iter(wrong.items()))
        every = " ".join(f"'{key}={json.dumps(layers, separators=(',', ':'))}'" for key in wrong)
        raise UserError(f"{key} is {modules}. Choose from the linear layers of {name}. For all of them, add {every}")
    together = LoraConfig(modules=sorted({module for modules in asked.values() for module in modules}))
    try:
        with torch.device("meta"):
            add_lora(model, together)
    except ValueError as error:
        raise UserError(f"peft cannot adapt {name} ({error}). Change {' and '.join(asked)}.") from error
