"""Folding an adapter into its base model."""

from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from spa_rl.data.renderer import Renderer
from spa_rl.models.loading import load_model
from spa_rl.models.whole_models import add_older_rope_keys, is_whole_model
from spa_rl.runtime.damage import require_whole
from spa_rl.runtime.errors import UserError


def merge(base: str | Path, trained: Path, out: Path, dtype: torch.dtype, renderer: Renderer) -> None:
    """Write a plain Hugging Face model. It is done in RAM, and leaves the GPUs free."""
    is_adapter = (trained / "adapter_model.safetensors").is_file()
    if not is_adapter and not is_whole_model(trained):
        raise UserError(f"{trained} has no adapter_model.safetensors. Name a LoRA checkpoint's folder.")
    require_whole(trained, {}, "Restore it from a copy, or train it again.")
    # Where all weights were trained, there is nothing to fold.
    model = load_model(base if is_adapter else trained, dtype, device=torch.device("cpu"))
    if is_adapter:
        try:
            adapted = PeftModel.from_pretrained(model, trained, torch_device="cpu")
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{trained} does not fit {base}. Name the model that it was trained on.") from error
        model = folded(adapted)
    _add_stop_tokens(model.generation_config, renderer)
    model.save_pretrained(out)
    add_older_rope_keys(out / "config.json")
    renderer.save(out)


def _add_stop_tokens(settings: GenerationConfig, renderer: Renderer) -> None:
    """Other tools stop where this file says. A base model's may not name the token that ends a turn."""
    own = [settings.eos_token_id] if isinstance(settings.eos_token_id, int) else settings.eos_token_id or []
    if missing := sorted(renderer.stop_ids.difference(own)):
        settings.eos_token_id = [*own, *missing]
        settings._from_model_config = False  # Or transformers would make them anew from config.json.


@torch.no_grad()
def folded(adapted: PeftModel) -> PreTrainedModel:
    """The base model, with the adapter's change in its own weights."""
    if adapted.dtype != torch.bfloat16 or adapted.active_peft_config.use_dora:
        return adapted.merge_and_unload()
    generator = torch.Generator(adapted.device).manual_seed(0)
    for layer in adapted.modules():
        if isinstance(layer, LoraLinear):
            weight = layer.get_base_layer().weight
            weight.copy_(_round_at_random(weight.float() + layer.get_delta_weight("default").float(), generator))
    return adapted.unload()


def _round_at_random(exact: Tensor, generator: torch.Generator) -> Tensor:
    """To bf16, and right on average. PPO moves many weights by less than half a step, which "nearest" erases."""
    bits = exact.view(torch.int32)
    bits += torch.randint(1 << 16, bits.shape, dtype=torch.int32, device=bits.device, generator=generator)
    return (bits & -(1 << 16)).view(torch.float32).bfloat16()
