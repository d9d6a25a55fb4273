"""`[model]`, `[hardware]` and `[prompt]`."""

from typing import Literal

from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from spa_rl.config.section import Options, Section


class ModelConfig(Section):
    name: str | None = None
    max_context: Size = 8192
    gradient_checkpointing: bool = False
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    family: str = "auto"
    family_options: Options = {}


class HardwareConfig(Section):
    devices: Size = 1
    gpu_gib: Positive | None = None
    ram_gib: Positive | None = None


class PromptConfig(Section):
    system: str | None = None
    rules: str | None = None
    thinking: bool = False
