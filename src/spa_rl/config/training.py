"""The keys of every trainer, and `[pretrain]`, `[sft]` and `[prm]`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import Count, LargeSize, Section, Share, Size, SmallSize, require_multiple


class LoraConfig(Section):
    """A LoRA adapter."""

    rank: SmallSize = 16
    """The adapter's rank."""
    alpha: Positive = 32
    """The adapter's output is multiplied by `alpha / rank`."""
    modules: list[str] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    """The linear layers that get an adapter."""
    layers: Size | None = None
    """Train only this many layers, counted from the last. The backward pass then stops at the lowest of them. By
    default, all layers train."""


class TrainingConfig(Section):
    """The keys that every trainer has."""

    learning_rate: Positive = 2e-5
    """The highest learning rate of the schedule. The optimizer is AdamW."""
    batch_size: Size = 16
    """The number of episodes in an update, over all ranks."""
    micro_batch_tokens: LargeSize = 4096
    """The most tokens in one rank's forward pass. A longer episode goes alone. This changes the memory, and not the
    update."""
    schedule: Literal["cosine", "linear", "constant_with_warmup"] = "cosine"
    """How the learning rate changes after the warm-up."""
    warmup_share: Annotated[float, Field(ge=0, lt=1)] = 0.03
    """The share of the updates that are warm-up."""
    warmup_steps: Size | None = None
    """The number of warm-up updates, in place of `warmup_share`."""
    weight_decay: Amount = 0.0
    """The optimizer's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is clipped to this norm."""
    checkpoint_minutes: Amount = 10.0
    """The time between [checkpoints](runs.md#running-again). With 0, none is saved during the stage."""


class ShardedConfig(TrainingConfig):
    """The keys of a trainer that can use DeepSpeed."""

    zero_stage: Count = 0
    """2 or 3 for that stage of DeepSpeed's ZeRO, or 0 for no DeepSpeed."""
    offload: Literal["none", "partial", "all"] = "none"
    """`all` keeps the optimizer in RAM, at 20 bytes for each trained weight. `partial` takes 10 bytes, because the
    gradients and Adam's moments stay on the GPUs, all but the second moment in the model's precision. Under ZeRO-3,
    `partial` takes 12 bytes, and the gradients go to RAM."""

    @model_validator(mode="after")
    def _sharding_exists(self) -> Self:
        if self.zero_stage not in (0, 2, 3):
            raise ValueError("zero_stage must be 2 or 3, or 0 for no DeepSpeed")
        if self.offload != "none" and not self.zero_stage:
            raise ValueError("offload needs DeepSpeed. Set zero_stage to 2 or 3, or offload to none")
        return self


class PretrainConfig(TrainingConfig):
    """The tiny model that a run builds if `model.name` is not set."""

    learning_rate: Positive = 3e-3
    """The highest learning rate of the schedule."""
    copy_steps: Count = 400
    """The number of updates on a drill that teaches copying."""
    steps: Size = 1000
    """The number of updates on expert episodes, after that drill."""
    layers: Annotated[int, Field(gt=0, le=128)] = 2
    """The number of layers."""
    hidden_size: SmallSize = 96
    """The size of the hidden states."""
    heads: SmallSize = 4
    """The number of attention heads."""
    vocabulary: Annotated[int, Field(ge=300, le=1_000_000)] = 2000
    """The most tokens in the tokenizer."""
    passages: Count = 0
    """The most additional tokens for whole passages that recur, such as a product's id, its title with its price, or
    an option's value."""
    template: Literal["chatml", "short"] = "chatml"
    """The chat template. `short` has one token between messages in place of four."""
    share_words: bool = False
    """Tokens that have a word in common, such as `mug` and `mug 2`, share a part of their embedding during
    pre-training."""
    swap_share: Share = 0.0
    """The share of an episode's uncommon tokens that are swapped for random ones, in pages and replies alike, so
    that the model must learn to copy."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimizer of the layers' matrices."""
    page_weight: Amount = 0.5
    """The weight of the loss on observations. The weight on replies is 1."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        require_multiple(self, "hidden_size", "heads")
        if self.hidden_size // self.heads % 2:
            raise ValueError("hidden_size / heads must be even, for rotary positions")
        return self


class SftConfig(ShardedConfig):
    """Supervised fine-tuning on expert episodes."""

    offload: Literal["none", "all"] = "none"
    """`all` keeps the optimizer in RAM, at 20 bytes for each trained weight."""
    data: Path | None = None
    """A file of [expert episodes](data.md). A generated shop has its own."""
    min_reward: float | None = None
    """Keep only the records that have at least this reward. A run's own episodes need this key if some of them
    failed."""
    max_episodes: LargeSize | None = None
    """Train on a seeded sample of this many episodes. By default, all are used."""
    epochs: Count = 3
    """The number of epochs. With 0 there is no SFT, and RL starts from the model as it is."""
    lora: LoraConfig = LoraConfig()
    lora_dropout: Share = 0.05
    """The adapter's dropout."""


class PrmConfig(ShardedConfig):
    """The training of the estimator, for `rewards.credit=progress` or `value`. It trains all its weights, unless one
    of its `lora` keys is set."""

    learning_rate: Positive = 3e-6
    """The highest learning rate of the schedule. The default suits training all the weights."""
    epochs: Size = 1
    """The number of epochs."""
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the explored tasks that are held out to measure the estimator."""
    prefix_weight: Amount = 0.0
    """The weight of [the loss that makes credit come early](method.md#step-rewards)."""
    lora: LoraConfig | None = None
