"""`[model]`, `[hardware]`, `[slurm]` and `[prompt]`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import Count, LargeSize, OneOrMore, Options, Section, SmallSize, matching

_ONE_OPTION = matching(r"(?s)-(?!.*,--).*", 'one option of sbatch, as in ["--partition=gpu", "--time=9:00:00"]')
IMAGE_KEYS = ("model.min_pixels", "model.max_pixels", "model.processor_options")


class ModelConfig(Section):
    """The model that is trained."""

    name: str | None = None
    """A folder, a Hugging Face name, or `modelscope:OWNER/NAME`. By default, the run builds and pre-trains a tiny
    Qwen3."""
    max_context: LargeSize = 8192
    """The most tokens in an episode. [A longer episode is counted, and never
    cut](runs.md#when-something-goes-wrong)."""
    gradient_checkpointing: bool = False
    """Save memory in every trainer by computing activations twice."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The type of the weights. `auto` is bf16 on a GPU and fp32 on a CPU."""
    family: str = "auto"
    """[Which forward pass](method.md#model-families) the model gets: `auto`, `plain`, or [your
    own](your-own-method.md#a-model-family)."""
    family_options: Options = {}
    """Options for your own model family."""
    min_pixels: LargeSize | None = None
    """A smaller [image](images.md#sizes) is scaled up to this area."""
    max_pixels: LargeSize | None = None
    """A larger image is scaled down to this area."""
    processor_options: Options = {}
    """Arguments for the model's image processor, here and in vLLM."""

    @model_validator(mode="after")
    def _pixels_fit(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels is more than max_pixels")
        return self


class HardwareConfig(Section):
    """The machines that the run uses. [The cluster guide](cluster.md) covers several nodes."""

    devices: SmallSize = 1
    """How many GPUs to use on each node. With no GPU, this many CPU processes are used."""
    gpu_gib: Positive | None = None
    """The memory of one GPU, which `doctor` plans for on a machine that has none. If it is set, a run refuses to use
    the CPU."""
    ram_gib: Positive | None = None
    """The RAM of one node, which `doctor` plans for, and which `submit` asks Slurm for."""
    nodes: SmallSize = 1
    """The number of machines."""
    rollout_nodes: Count = 0
    """How many of the nodes only sample during RL. With 0, every node both samples and trains."""
    silence_seconds: Annotated[float, Field(ge=1, le=86400)] = 60.0
    """A node that has been silent for this long counts as lost."""
    join_seconds: Annotated[float, Field(ge=1, le=86400)] = 600.0
    """How long to wait for the nodes at the start, and for a lost rollout node to return if it was the last."""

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
    """The batch script that [`spa-rl submit`](cluster.md#submit-a-job) writes."""

    options: Annotated[list[Annotated[str, _ONE_OPTION]], OneOrMore] = []
    """More options for `sbatch`, such as `["--partition=gpu", "--time=12:00:00"]`."""
    setup: Annotated[list[str], OneOrMore] = []
    """Shell lines that run before the job's command, such as `["module load cuda"]`."""
    warning_seconds: Annotated[int, Field(gt=0, le=65535)] = 300
    """How long before the time limit the job starts to save its checkpoint."""


class PromptConfig(Section):
    """What the model is shown before the task."""

    system: str | None = None
    """A system message. If there is none, the chat template may add its own."""
    rules: str | None = None
    """The first user message, which is answered by `OK`. By default it holds the environment's rules. `""` leaves
    out both messages."""
    thinking: bool = False
    """The chat template's `enable_thinking`."""
    tools: bool = False
    """Play the shop or repair by [tool calls](tools.md). The tools of your own environment need no setting."""
    chat_template: str | None = None
    """A Jinja file in place of the model's template, or `chatml-tools`, which [gives
    tools](tools.md#which-models-can-call-tools) to SmolLM2 and the tiny model. It is saved with the model."""

    @property
    def chat_template_file(self) -> Path | None:
        if self.chat_template == "chatml-tools":
            return Path(__file__).parents[1] / "data" / "chatml_tools.jinja"
        return Path(self.chat_template) if self.chat_template else None
