"""Turning an image into a vision-language model's tokens, pixels and positions, with the model's own processor."""

import math
import shutil
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel

from spa_rl.config.model import ModelConfig
from spa_rl.data.episode import Episode
from spa_rl.data.images import Image, as_png, padded
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json


class _Family(NamedTuple):
    processor: str
    # What its chat template writes for an image, and its processor then expands.
    placeholder: str
    # The dimension along which the processor's tensors for several images are joined.
    joined_along: int = 0


_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
# Each must have a case in `tests/test_images.py`. SmolVLM is `idefics3`.
FAMILIES = {
    "qwen2_5_vl": _Family("Qwen2_5_VLProcessor", _QWEN_IMAGE),
    "qwen3_vl": _Family("Qwen3VLProcessor", _QWEN_IMAGE),
    "idefics3": _Family("Idefics3Processor", "<image>", joined_along=1),
}
# A group's rollouts follow each other, and show the same images.
_CACHED_PIXELS = 16


class Vision:
    def __init__(self, folder: Path, family: str, settings: ModelConfig) -> None:
        try:
            processor = processor_class(family).from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the processor of {folder} ({str(error).splitlines()[0]}).") from error
        self._folder = folder
        self._processor = processor
        self._family = family
        self._settings = settings
        self.tokenizer = processor.tokenizer
        self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        self.image_token_id: int = processor.image_token_id
        self.placeholder = FAMILIES[family].placeholder
        self._processed = lru_cache(_CACHED_PIXELS)(self._process)
        self._tokens: dict[str, list[int]] = {}
        # What the model's frozen tower made of the latest images.
        self.features: dict[Image, Any] = {}

    def __deepcopy__(self, memo: Any) -> "Vision":
        return self

    def token_ids(self, image: Image) -> list[int]:
        if image.hash not in self._tokens:
            self._tokens[image.hash] = self._processed(image)["input_ids"][0].tolist()
        return self._tokens[image.hash]

    def as_input(self, reply_ids: list[int]) -> list[int]:
        """An image token that was sampled ended its reply. It stands for no image, so it is read as an end marker."""
        if reply_ids and reply_ids[-1] == self.image_token_id:
            return [*reply_ids[:-1], self.tokenizer.eos_token_id]
        return reply_ids

    def input_ids(self, row: Episode) -> list[int]:
        return [token for turn in row.turns for token in turn.context_ids + self.as_input(turn.reply_ids)]

    def pixels(self, images: Sequence[Image], device: torch.device) -> dict[str, Tensor]:
        """The model's arguments for these images, whose tokens come in this order."""
        each = [self._processed(image) for image in images]
        names = [name for name in (each[0] if each else ()) if name.startswith(("pixel_", "image_grid"))]
        along = FAMILIES[self._family].joined_along
        return {name: torch.cat([one[name] for one in each], along).to(device) for name in names}

    def positions(self, model: PreTrainedModel, token_ids: Tensor, images: Sequence[Image]) -> Tensor:
        """Return the positions of rows of tokens. Qwen gives each token three: its time, row and column."""
        if not hasattr(model.base_model, "get_rope_index"):
            return torch.arange(token_ids.shape[1], device=token_ids.device).expand_as(token_ids)
        grids = torch.cat([self._processed(image)["image_grid_thw"] for image in images]) if images else None
        kinds = (token_ids == self.image_token_id).int()
        return model.base_model.get_rope_index(token_ids, mm_token_type_ids=kinds, image_grid_thw=grids)[0]

    def fitted(self, image: Image) -> Any:
        """Return a Pillow image that is scaled into the recipe's limits, as EasyR1 scales it."""
        picture = image.open()
        area = picture.width * picture.height
        wanted = min(max(area, self._settings.min_pixels or 0), self._settings.max_pixels or math.inf)
        if wanted == area:
            return picture
        return padded(picture.resize([max(int(side * math.sqrt(wanted / area)), 1) for side in picture.size]))

    def as_text(self, token_ids: list[int], images: Sequence[Image]) -> str:
        """Return the prompt as text.

        A prompt as its chat template would write it, with a placeholder for each image.
        """
        pieces = []
        start = 0
        for image in images:
            own = self.token_ids(image)
            begins = token_ids.index(self.image_token_id, start) - own.index(self.image_token_id)
            pieces.append(token_ids[start:begins])
            start = begins + len(own)
        pieces.append(token_ids[start:])
        return self.placeholder.join(self.tokenizer.decode(one, clean_up_tokenization_spaces=False) for one in pieces)

    def save(self, folder: Path) -> None:
        """The files as they came, with their part for videos, which vLLM reads."""
        for path in self._folder.glob("*processor_config.json") if folder != self._folder else ():
            shutil.copyfile(path, folder / path.name)

    def _process(self, image: Image) -> Any:
        try:
            return self._processor(
                text=[self.placeholder],
                images=[[self.fitted(image)]],
                images_kwargs=dict(self._settings.processor_options),
                add_special_tokens=False,
                return_tensors="pt",
            )
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(
                f"The model's processor refuses an image: {error}. Check model.processor_options."
            ) from error


def load_vision(folder: Path, settings: ModelConfig) -> Vision | None:
    """Load a model's image processing, or return None for a model that takes no images."""
    return Vision(folder, family, settings) if (family := family_of(folder)) else None


def family_of(folder: Path) -> str | None:
    family = read_json(folder / "config.json").get("model_type") if (folder / "config.json").is_file() else None
    return family if family in FAMILIES else None


def processor_class(family: str) -> Any:
    """The family's own, less its part for videos, which would need torchvision."""
    own = getattr(transformers, FAMILIES[family].processor)
    parts = [name for name in own.get_attributes() if name != "video_processor"]
    return type(own.__name__, (own,), {"get_attributes": classmethod(lambda _: parts)})


def give_vision(model: PreTrainedModel, folder: Path, settings: ModelConfig) -> None:
    # On the decoder, which every wrapper and copy of the model keeps.
    model.get_decoder().vision = load_vision(folder, settings)


def vision_of(model: PreTrainedModel) -> Vision | None:
    return getattr(model.get_decoder(), "vision", None)


def model_class(config: PretrainedConfig) -> Any:
    return AutoModelForImageTextToText if config.model_type in FAMILIES else AutoModelForCausalLM


def blank_image() -> Image:
    import PIL.Image

    return Image.of(as_png(PIL.Image.new("RGB", (64, 64), "white")))
