"""`[model]`, `[hardware]` and `[prompt]`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveFloat as Positive
from pydantic import model_validator

from spa_rl.config.section import LargeSize, Options, Section, SmallSize

IMAGE_KEYS = ("model.min_pixels", "model.max_pixels", "model.processor_options")


class ModelConfig(Section):
    name: str | None = None
    max_context: LargeSize = 8192
    gradient_checkpointing: bool = False
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    family: str = "auto"
    family_options: Options = {}
    min_pixels: LargeSize | None = None
    max_pixels: LargeSize | None = None
    processor_options: Options = {}

    @model_validator(mode="after")
    def _pixels_fit(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels is more than max_pixels")
        return self


class HardwareConfig(Section):
    devices: SmallSize = 1
    gpu_gib: Positive | None = None
    ram_gib: Positive | None = None


class PromptConfig(Section):
    system: str | None = None
    rules: str | None = None
    thinking: bool = False
    tools: bool = False
    chat_template: str | None = None

    @property
    def chat_template_file(self) -> Path | None:
        if self.chat_template == "chatml-tools":
            return Path(__file__).parents[1] / "data" / "chatml_tools.jinja"
        return Path(self.chat_template) if self.chat_template else None
