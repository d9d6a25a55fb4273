"""Writing a whole model, so that other tools read it as we do."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from spa_rl.models.weights import whole_weights
from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_json


def is_whole_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def save_whole(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """Save all the weights of a model that is being trained. Every rank calls this, and rank 0 writes."""
    copies = {}
    # One at a time, since a GPU may have no room for all that ZeRO-3 has split.
    for weight in model.parameters():
        with whole_weights([weight]):
            if not weight.isfinite().all():
                raise UserError("Training diverged: the model's weights are not finite. Lower the learning rate.")
            if world.IS_MAIN:
                copies[weight] = weight.detach().to("cpu", dtype, copy=True)
    if world.IS_MAIN:
        # Tied weights get one copy, by which transformers knows them.
        state = {name: copies.get(tensor, tensor).cpu() for name, tensor in model.state_dict(keep_vars=True).items()}
        model.save_pretrained(folder, state_dict=state)
        config = folder / "config.json"
        write_json(config, read_json(config) | {"dtype": str(dtype).removeprefix("torch.")})
        add_older_rope_keys(config)


def add_older_rope_keys(path: Path) -> None:
    """transformers 4 ignores `rope_parameters`, and would take a `rope_theta` of 10,000 without a word."""
    config = read_json(path)
    scaling = dict(config.get("rope_parameters") or {})
    if "rope_theta" in scaling:
        config["rope_theta"] = scaling.pop("rope_theta")
        if scaling["rope_type"] != "default":
            config["rope_scaling"] = scaling
        write_json(path, config)
