"""Folding an adapter into its base model."""

from collections.abc import Iterator
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, PeftType, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from spa_rl.data.renderer import Renderer
from spa_rl.models.loading import load_config, load_model
from spa_rl.models.vision import model_class
from spa_rl.models.whole_models import add_older_rope_keys, is_whole_model
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_json
from spa_rl.runtime.integrity import require_whole

# The size of each file of weights that a merge writes. It holds one such file in RAM.
FILE_BYTES = 4 << 30
_ADAPTER_FILE = "adapter_model.safetensors"
_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def merge(base: str | Path, trained: Path, out: Path, dtype: torch.dtype, renderer: Renderer) -> None:
    """Write a plain Hugging Face model. The CPU does the work, and the GPUs stay free."""
    is_adapter = (trained / _ADAPTER_FILE).is_file()
    if not is_adapter and not is_whole_model(trained):
        raise UserError(f"{trained} has no {_ADAPTER_FILE}. Name a LoRA checkpoint's folder.")
    require_whole(trained, {}, "Restore it from a copy, or train it again.")
    if not (is_adapter and _merge_by_tensor(Path(base), trained, out, dtype, renderer)):
        _merge_in_ram(base, trained, out, dtype, renderer)
    add_older_rope_keys(out / "config.json")
    renderer.save(out)


def _merge_in_ram(base: str | Path, trained: Path, out: Path, dtype: torch.dtype, renderer: Renderer) -> None:
    is_adapter = (trained / _ADAPTER_FILE).is_file()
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


@torch.no_grad()
def _merge_by_tensor(base: Path, adapter: Path, out: Path, dtype: torch.dtype, renderer: Renderer) -> bool:
    """Merge a plain LoRA while reading one tensor of the base at a time.

    Returns False, and writes nothing, if the job needs the whole model: for another kind of adapter, such as DoRA,
    and for a model whose layers transformers renames on loading, such as one with a vision tower.
    """
    settings = PeftConfig.from_pretrained(adapter)
    if not is_whole_model(base) or settings.peft_type != PeftType.LORA or settings.use_dora:
        return False
    settings.base_model_name_or_path = None  # peft warns if the base has moved.
    config = load_config(base)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
        try:
            get_peft_model(model, settings)
        except ValueError:
            return False
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, LoraLinear)}
    files = _files_of_tensors(base)
    stored = {name.removeprefix("base_model.model."): one for name, one in load_file(adapter / _ADAPTER_FILE).items()}
    expected = {name.replace(".default", ""): one.shape for name, one in model.named_parameters() if ".lora_" in name}
    fits = {name: tensor.shape for name, tensor in stored.items()} == expected and len(stored) == 2 * len(layers)
    if not fits or not files.keys() >= layers.keys():
        return False

    def tensors() -> Iterator[tuple[str, Tensor]]:
        generator = torch.Generator().manual_seed(0)
        for name in layers | files:
            # The file is opened anew each time, so that the pages that were read do not stay mapped.
            with safe_open(files[name], "pt") as file:
                tensor = file.get_tensor(name)
                tensor = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            if layer := layers.get(name):
                down, up = (stored[f"{name.removesuffix('weight')}lora_{part}.weight"].float() for part in "AB")
                change = (up @ down) * layer.scaling["default"]
                exact = tensor.float() + (change.T if layer.fan_in_fan_out else change)
                tensor = _round_at_random(exact, generator) if dtype == torch.bfloat16 else exact.to(dtype)
            yield name, tensor

    _write_weights(tensors(), out)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(out)
    has_own = (base / "generation_config.json").is_file()
    generation = GenerationConfig.from_pretrained(base) if has_own else model.generation_config
    _add_stop_tokens(generation, renderer)
    generation.save_pretrained(out)
    return True


def _files_of_tensors(folder: Path) -> dict[str, Path]:
    if not (folder / _WEIGHTS_FILE).is_file():
        return {name: folder / file for name, file in read_json(folder / _INDEX_FILE)["weight_map"].items()}
    with safe_open(folder / _WEIGHTS_FILE, "pt") as file:
        return dict.fromkeys(file.keys(), folder / _WEIGHTS_FILE)


def _write_weights(tensors: Iterator[tuple[str, Tensor]], out: Path) -> None:
    """Write files of about `FILE_BYTES` each, named and indexed as transformers does."""
    out.mkdir(parents=True, exist_ok=True)
    contents: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    n_bytes = n_written = 0

    def write() -> None:
        save_file(waiting, out / f"part-{len(contents)}", {"format": "pt"})
        contents.append(list(waiting))
        waiting.clear()

    for name, tensor in tensors:
        if waiting and n_bytes - n_written + tensor.nbytes > FILE_BYTES:
            write()
            n_written = n_bytes
        waiting[name] = tensor
        n_bytes += tensor.nbytes
    write()
    if len(contents) == 1:
        (out / "part-0").rename(out / _WEIGHTS_FILE)
        return
    index: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = (out / f"part-{number}").rename(out / f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors")
        index |= dict.fromkeys(names, file.name)
    write_json(out / _INDEX_FILE, {"metadata": {"total_size": n_bytes}, "weight_map": index})


def _add_stop_tokens(settings: GenerationConfig, renderer: Renderer) -> None:
    """Add the tokens that end a turn to the generation config.

    Other tools stop only at those, and a base model's config may lack them.
    """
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
    """Round to bf16 at random, so that the mean is exact.

    RL moves many weights by less than half a step, which rounding to the nearest value would erase.
    """
    bits = exact.view(torch.int32)
    bits += torch.randint(1 << 16, bits.shape, dtype=torch.int32, device=bits.device, generator=generator)
    return (bits & -(1 << 16)).view(torch.float32).bfloat16()
