"""Loading models, giving them LoRA, and saving what they learned."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from peft import PeftModel
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_layers import GradientCheckpointingLayer

from spa_rl.config.model import ModelConfig
from spa_rl.config.training import LoraConfig
from spa_rl.models.family import choose_path, takes_fast_path
from spa_rl.models.forward import fast_path_error
from spa_rl.models.vision import give_vision, model_class
from spa_rl.models.weights import trainable, whole_weights
from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.ranks import DEVICE, warn_if_cuda_failed

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_TOKENS_TO_COMPARE = 1024
_ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.05}
# transformers has renamed it, and GPU machines come with versions from before and after.
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(PreTrainedModel, "activation_checkpointing_enable")
    else "gradient_checkpointing"
)


def compute_dtype(settings: ModelConfig, on_gpu: bool = DEVICE.type == "cuda") -> torch.dtype:
    bf16 = on_gpu if settings.precision == "auto" else settings.precision == "bf16"
    return torch.bfloat16 if bf16 else torch.float32


def load_config(folder: Path) -> PretrainedConfig:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, StrictDataclassError) as error:
        raise unusable(folder, error) from error


def unusable(name: str | Path, error: Exception) -> UserError:
    return UserError(
        f"Cannot load the model {name} ({str(error).splitlines()[0]}). Set model.name to a chat model such as Qwen3."
    )


def load_model(
    name: str | Path,
    dtype: torch.dtype,
    kind: Any = None,
    device: torch.device = DEVICE,
    **options: Any,
) -> PreTrainedModel:
    warn_if_cuda_failed()
    try:
        kind = kind or model_class(AutoConfig.from_pretrained(name, trust_remote_code=False))
        # Loading in shards draws random numbers. A new adapter must start alike however the model was loaded.
        with torch.random.fork_rng([DEVICE] if is_deepspeed_zero3_enabled() and DEVICE.type == "cuda" else []):
            model, found = kind.from_pretrained(
                name, dtype=dtype, trust_remote_code=False, use_safetensors=True, output_loading_info=True, **options
            )
    except OSError as error:
        raise UserError(f"Cannot load the model {name} ({str(error).splitlines()[0]}). Check the path.") from error
    if missing := sorted(found["missing_keys"]):
        raise UserError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}, "
            "which would be left random. Name a whole model of that kind."
        )
    return model.to(device)


def load_language_model(folder: Path, settings: ModelConfig) -> PreTrainedModel:
    """Load a model in the recipe's precision, on the path that `model.family` chooses."""
    model = load_model(folder, compute_dtype(settings))
    choose_path(model, settings)
    give_vision(model, folder, settings)
    family = settings.part("family")
    if family.is_users and takes_fast_path(model):
        with family.blamed():
            error = fast_path_error(model, min(settings.max_context, _TOKENS_TO_COMPARE))
        if not error < _ROUNDING[model.dtype]:
            raise family.mistake(f"sends {folder} down the fast path, whose log-probabilities are off by {error:.2g}")
    return model


def prepare_for_training(model: PreTrainedModel, settings: ModelConfig) -> None:
    """Dropout and routers' noise go off, so that a forward pass repeats the sampler's probabilities."""
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
        if isinstance(module, GradientCheckpointingLayer):
            # Its parts behave as in sampling. The layer itself is checkpointed only in training mode.
            module.eval().training = True
    if settings.gradient_checkpointing:
        getattr(model, f"{CHECKPOINTING}_enable")({"use_reentrant": False})
    if compute_dtype(settings) == torch.bfloat16:
        # Weights that train may be kept in fp32, since bf16 rounds a small update away.
        decoder = model.get_decoder()
        decoder.forward = partial(_forward_in_bf16, decoder)


def _forward_in_bf16(decoder: torch.nn.Module, *inputs: Any, **options: Any) -> Any:
    """Not a closure, which would make a copy of the model run the original's decoder."""
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return type(decoder).forward(decoder, *inputs, **options)


def add_lora(model: PreTrainedModel, settings: LoraConfig, **options: Any) -> PeftModel:
    """peft puts the adapter into `model` itself, and freezes the rest."""
    adapted = peft.get_peft_model(model, lora_config(model, settings, **options))
    stop_backward_below(model, settings)
    return adapted


def stop_backward_below(model: PreTrainedModel, settings: LoraConfig) -> None:
    """End the backward pass at the lowest adapted layer. With checkpointing it would go on to the embeddings."""
    if settings.layers:
        model.get_decoder().layers[-settings.layers :][0].register_forward_pre_hook(_detach_hidden_states)


def _detach_hidden_states(layer: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (inputs[0].detach(), *inputs[1:])


def lora_config(model: PreTrainedModel, settings: LoraConfig, **options: Any) -> peft.LoraConfig:
    if model.config.get_text_config() is not model.config:
        # A vision tower's layers have the same names, and would never get a gradient.
        decoder = next(path for path, module in model.named_modules() if module is model.get_decoder())
        options["exclude_modules"] = rf"(?!{re.escape(decoder)}\.).*"
    if settings.layers:
        n_layers = model.config.get_text_config().num_hidden_layers
        options["layers_to_transform"] = list(range(n_layers))[-settings.layers :]
    return peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.modules, **options)


def save_through_ram(model: PreTrainedModel, folder: Path) -> None:
    """ZeRO-2 keeps the weights in one buffer. transformers would copy them apart on the GPU, which has no room."""
    state = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=state, max_shard_size="2GB")


def save_adapter(model: PeftModel, folder: Path) -> None:
    """Every rank calls this, and rank 0 writes."""
    with whole_weights(trainable(model)):
        if not all(parameter.isfinite().all() for parameter in trainable(model)):
            raise UserError("Training diverged: the adapter's weights are not finite. Lower the learning rate.")
        if world.IS_MAIN:
            model.save_pretrained(folder, save_embedding_layers=False)
