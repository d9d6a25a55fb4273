"""The keys of every trainer, and `[pretrain]`, `[sft]` and `[prm]`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import Count, LargeSize, Section, Share, Size, SmallSize, require_multiple


class LoraConfig(Section):
    rank: SmallSize = 16
    alpha: Positive = 32
    modules: list[str] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    # Only this many layers, counted from the last. The backward pass stops at the lowest of them.
    layers: Size | None = None


class TrainingConfig(Section):
    learning_rate: Positive = 2e-5
    batch_size: Size = 16
    micro_batch_tokens: LargeSize = 4096
    schedule: Literal["cosine", "linear", "constant_with_warmup"] = "cosine"
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.03
    warmup_steps: Size | None = None
    weight_decay: Amount = 0.0
    max_grad_norm: Positive = 1.0
    checkpoint_minutes: Amount = 10.0


class ShardedConfig(TrainingConfig):
    zero_stage: Count = 0
    offload: Literal["none", "partial", "all"] = "none"

    @model_validator(mode="after")
    def _sharding_exists(self) -> Self:
        if self.zero_stage not in (0, 2, 3):
            raise ValueError("zero_stage must be 2 or 3, or 0 for no DeepSpeed")
        if self.offload != "none" and not self.zero_stage:
            raise ValueError("offload needs DeepSpeed. Set zero_stage to 2 or 3, or offload to none")
        return self


class PretrainConfig(TrainingConfig):
    learning_rate: Positive = 3e-3
    copy_steps: Count = 400
    steps: Size = 1000
    layers: Annotated[int, Field(gt=0, le=128)] = 2
    hidden_size: SmallSize = 96
    heads: SmallSize = 4
    vocabulary: Annotated[int, Field(ge=300, le=1_000_000)] = 2000
    passages: Count = 0
    template: Literal["chatml", "short"] = "chatml"
    share_words: bool = False
    swap_share: Share = 0.0
    optimizer: Literal["adamw", "muon"] = "adamw"
    page_weight: Amount = 0.5

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        require_multiple(self, "hidden_size", "heads")
        if self.hidden_size // self.heads % 2:
            raise ValueError("hidden_size / heads must be even, for rotary positions")
        return self


class SftConfig(ShardedConfig):
    offload: Literal["none", "all"] = "none"
    data: Path | None = None
    min_reward: float | None = None
    max_episodes: LargeSize | None = None
    epochs: Count = 3
    lora: LoraConfig = LoraConfig()
    lora_dropout: Share = 0.05


class PrmConfig(ShardedConfig):
    learning_rate: Positive = 3e-6
    epochs: Size = 1
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    prefix_weight: Amount = 0.0
    lora: LoraConfig | None = None
