"""`[rewards]`, `[ppo]` and `[guards]`."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import PositiveFloat as Positive

from spa_rl.config.parts import Part
from spa_rl.config.section import Count, LargeSize, Options, Section, Share, Size, SmallSize, require_multiple
from spa_rl.config.training import LoraConfig, ShardedConfig
from spa_rl.runtime.errors import UserError

USUAL_CLIP = 0.2
_USUAL_GROUP = 8


class RewardConfig(Section):
    credit: str = "progress"
    credit_options: Options = {}
    progress_weight: float = 1.0
    grounding_weight: float = 0.1
    grounding_baseline: float = 1.0
    invalid_action_penalty: float = 0.0
    match_outcome: bool = True
    max_episodes: LargeSize | None = None

    @property
    def pays_for_idling(self) -> bool:
        """Whether one more valid step adds to the return. A policy that samples its own episodes finds that out."""
        return self.grounding_weight * (1 - self.grounding_baseline) > 0


class PpoConfig(ShardedConfig):
    learning_rate: Positive = 1e-5
    value_learning_rate: Positive = 1e-4
    stored_epochs: Count = 1
    live_rounds: Count = 0
    episodes_per_round: Size = 64
    passes: SmallSize = 1
    temperature: Positive = 1.0
    advantage: str = "gae"
    advantage_options: Options = {}
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    group_size: SmallSize | None = None
    divide_by_std: bool = False
    gigpo_gamma: Share = 0.95
    gigpo_weight: Amount = 1.0
    credit_weight: Amount = 0.0
    distill_weight: Amount = 0.0
    add_experts: bool = False
    loss: str = "token"
    loss_options: Options = {}
    clip: Positive | None = None
    clip_high: Positive | None = None
    kl_weight: Amount = 0.02
    kl_target: Positive | None = None
    entropy_weight: Amount = 0.0
    dynamic_sampling: bool = False
    most_samplings: Size = 10
    task_pool: Literal["all", "pass_rate"] = "all"
    estimator_learning_rate: Amount = 0.0
    staleness: Count = 0
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    full_weights: bool = False
    train_vision: bool = False
    lora: LoraConfig = LoraConfig()
    dev_every: Size = 10
    dev_tasks: Size | None = None
    keep_every: Size | None = None

    @property
    def policy_lora(self) -> LoraConfig | None:
        return None if self.full_weights else self.lora

    @property
    def rollouts_per_task(self) -> int:
        return self.group_size or (_USUAL_GROUP if self.compares_rollouts else 1)

    @property
    def compares_rollouts(self) -> bool:
        return self.needs_groups or self.dynamic_sampling

    @property
    def needs_groups(self) -> bool:
        return bool(self.part("advantage").says("needs_groups", True))

    @property
    def needs_teacher(self) -> bool:
        return bool(self.distill_weight) or any(self.part(kind).says("needs_teacher") for kind in ("advantage", "loss"))

    def part(self, kind: str) -> Part:
        """The built-in losses have their own defaults for the clip. A user's loss gets PPO's."""
        part = super().part(kind)
        clips = {"clip": self.clip or USUAL_CLIP, "clip_high": self.clip_high or self.clip or USUAL_CLIP}
        return replace(part, section={**part.section, **clips}) if part.is_users else part

    def check_groups(self) -> None:
        """No validator, since it loads the advantage, and a recipe that is only evaluated needs none."""
        if self.live_rounds and self.compares_rollouts and self.rollouts_per_task + self.add_experts < 2:
            raise UserError("ppo: group advantages and dynamic sampling need a group_size of 2 or more.")
        if self.live_rounds and self.episodes_per_round % self.rollouts_per_task:
            raise UserError(
                f"ppo: episodes_per_round ({self.episodes_per_round}) must be a multiple of group_size "
                f"({self.rollouts_per_task})."
            )

    @model_validator(mode="after")
    def _rounds_fit(self) -> Self:
        require_multiple(self, "episodes_per_round", "batch_size")
        if self.train_vision and not self.full_weights:
            raise ValueError("train_vision needs full_weights, since vLLM takes no adapter of a vision tower")
        if self.kl_target and not self.kl_weight:
            raise ValueError("kl_target scales kl_weight, which therefore cannot start at 0")
        if not self.stored_epochs and not self.live_rounds:
            raise ValueError(
                "stored_epochs and live_rounds are both 0, so there is nothing to train on. Set ppo.live_rounds"
            )
        return self


class GuardConfig(Section):
    stop: bool = False
    window: Size = 128
    kl: Positive = 1.0
    mismatch: Positive = 0.1
