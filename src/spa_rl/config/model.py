"""`[model]`, `[hardware]`, `[slurm]` and `[prompt]`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import Count, LargeSize, OneOrMore, Options, Section, SmallSize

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
    # These three describe one node.
    devices: SmallSize = 1
    gpu_gib: Positive | None = None
    ram_gib: Positive | None = None
    nodes: SmallSize = 1
    rollout_nodes: Count = 0
    silence_seconds: Annotated[float, Field(ge=1, le=86400)] = 60.0
    join_seconds: Annotated[float, Field(ge=1, le=86400)] = 600.0

    @property
    def training_nodes(self) -> int:
        """The first nodes train, and the last ones are the rollout nodes."""
        return self.nodes - self.rollout_nodes

    @model_validator(mode="after")
    def _a_node_trains(self) -> Self:
        if self.training_nodes < 1:
            raise ValueError(f"rollout_nodes must be less than nodes ({self.nodes}), so that a node is left to train")
        return self


class SlurmConfig(Section):
    options: Annotated[list[Annotated[str, Field(pattern=r"^-")]], OneOrMore] = []
    setup: Annotated[list[str], OneOrMore] = []
    warning_seconds: Annotated[int, Field(gt=0, le=65535)] = 300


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
