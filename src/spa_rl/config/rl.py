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
    """How an episode's outcome becomes [a reward for each turn](method.md#step-rewards)."""

    credit: str = "progress"
    """[A credit method](credit.md#the-methods), or [your own](your-own-method.md#credit)."""
    credit_options: Options = {}
    """Options for the credit method."""
    progress_weight: float = 1.0
    """The weight of a turn's credit in its reward."""
    grounding_weight: float = 0.1
    """The weight of a turn's [grounding](method.md#grounding). Every algorithm except `spa` sets it to 0."""
    grounding_baseline: float = 1.0
    """The value that is subtracted from grounding. At 1, a valid turn earns nothing, so idling cannot pay."""
    invalid_action_penalty: float = 0.0
    """This is added to the reward of an invalid turn, so make it negative."""
    match_outcome: bool = True
    """Correct the last turn's reward, so that an episode's credit sums to its outcome."""
    max_episodes: LargeSize | None = None
    """Train offline on a seeded sample of at most this many explored episodes. A group method takes whole groups."""

    @property
    def pays_for_idling(self) -> bool:
        """Whether one more valid step adds to the return. A policy that samples its own episodes finds that out."""
        return self.grounding_weight * (1 - self.grounding_baseline) > 0


class PpoConfig(ShardedConfig):
    """The RL stage. It is called `ppo` under every algorithm."""

    learning_rate: Positive = 1e-5
    """The policy's highest learning rate. The default suits a LoRA."""
    value_learning_rate: Positive = 1e-4
    """The learning rate of the critic's head."""
    stored_epochs: Count = 1
    """The number of epochs over the explored episodes, which are the offline rounds."""
    live_rounds: Count = 0
    """The number of online rounds, which sample the current policy. Raising it [continues a finished
    run](after-a-run.md#continue-training)."""
    episodes_per_round: Size = 64
    """The number of episodes in a round. It must be a multiple of `batch_size` and of `group_size`."""
    passes: SmallSize = 1
    """The number of epochs over each round's episodes."""
    temperature: Positive = 1.0
    """The sampling temperature of online rounds."""
    advantage: str = "gae"
    """[An advantage](method.md#advantages), or [your own](your-own-method.md#an-advantage)."""
    advantage_options: Options = {}
    """Options for the advantage."""
    gamma: Share = 0.99
    """GAE's discount, for each turn and not each token."""
    gae_lambda: Share = 0.95
    """GAE's lambda, for each turn."""
    group_size: SmallSize | None = None
    """The number of online episodes on each task of a round. By default it is 8, or 1 for a method that compares no
    episodes."""
    divide_by_std: bool = False
    """Divide a group's advantages by their standard deviation."""
    gigpo_gamma: Share = 0.95
    """The discount of GiGPO's step advantage."""
    gigpo_weight: Amount = 1.0
    """The weight of GiGPO's step advantage."""
    credit_weight: Amount = 0.0
    """Add each turn's credit to its advantage, with this weight. Set `rewards.progress_weight=0` to keep the credit
    out of the reward."""
    distill_weight: Amount = 0.0
    """Add [distillation](baselines.md#distillation) from `teacher.model` to each token's advantage, with this
    weight."""
    add_experts: bool = False
    """Add the expert's episode to each task's group, as `algorithm=eto` does."""
    loss: str = "token"
    """[A loss](method.md#losses), or [your own](your-own-method.md#a-loss)."""
    loss_options: Options = {}
    """Options for the loss."""
    clip: Positive | None = None
    """How far the probability ratio may go below 1. By default it is 0.2, or 3e-4 for `gspo`."""
    clip_high: Positive | None = None
    """How far the ratio may go above 1. By default it is `clip` if that is set, and otherwise 0.2, or 4e-4 for
    `gspo`."""
    kl_weight: Amount = 0.02
    """The weight of the KL term, which keeps the policy near the baseline."""
    kl_target: Positive | None = None
    """If this is set, `kl_weight` is adjusted after each round, to bring KL to this value."""
    entropy_weight: Amount = 0.0
    """The weight of a bonus for the entropy of the reply tokens."""
    dynamic_sampling: bool = False
    """Drop each group whose outcomes are all equal, and sample other groups."""
    most_samplings: Size = 10
    """How many times dynamic sampling may sample to fill one round. At 1, dropped groups are not replaced."""
    task_pool: Literal["all", "pass_rate"] = "all"
    """The tasks of online rounds. `pass_rate` takes the explored tasks that were passed 10 to 90% of the time."""
    estimator_learning_rate: Amount = 0.0
    """If this is above 0, the estimator goes on learning from online episodes. `istar` always does, by default at
    `ppo.learning_rate`."""
    staleness: Count = 0
    """The number of rounds by which [sampling may run ahead of training](method.md#asynchronous-training)."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The largest weight that corrects for stale or offline episodes."""
    full_weights: bool = False
    """[Train all the policy's weights](fast.md#training-all-weights), with no LoRA."""
    train_vision: bool = False
    """With `full_weights`, train [the vision tower](images.md) too."""
    lora: LoraConfig = LoraConfig()
    dev_every: Size = 10
    """The number of rounds between checks on the dev tasks."""
    dev_tasks: Size | None = None
    """How many dev tasks a check plays. By default it plays all."""
    keep_every: Size | None = None
    """Also keep the policy after every so many rounds, as `batch-N`, and after each offline epoch."""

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
        """Return the part that the key chooses.

        The built-in losses have their own defaults for the clip. A user's loss gets PPO's.
        """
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
    """[The guards](method.md#guards), which warn when training goes wrong."""

    stop: bool = False
    """End training when a guard goes off, and keep the best checkpoint so far."""
    window: Size = 128
    """The number of online episodes in each of the spans that the guards compare."""
    kl: Positive = 1.0
    """The limit on KL, in nats for each token."""
    mismatch: Positive = 0.1
    """The limit on the gap between the sampler's and the trainer's log-probabilities, in nats for each token."""
