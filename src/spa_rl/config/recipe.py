"""A recipe's keys, their defaults, and the rules between them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic import NonNegativeFloat as Amount
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from spa_rl.runtime.errors import UserError, describe_invalid

_USUAL_GROUP = 8
# The winner of docs/study.md.
_LIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "rewards": {"credit": "outcome"},
    "ppo": {"advantage": "gigpo", "divide_by_std": True, "dynamic_sampling": True, "clip_high": 0.28}
    | {"kl_weight": 0.0, "stored_epochs": 0},
}
_HARMLESS = (".micro_batch_tokens", ".checkpoint_minutes", "rollout.batch_size", "trackers", "tasks.step_seconds")

Share = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^/]")]
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _nearest_multiples(whole: int, part: int) -> str:
    below = whole - whole % part
    return " or ".join(str(value) for value in (below, below + part) if value)


def _require_multiple(section: Section, whole_key: str, part_key: str) -> None:
    whole = getattr(section, whole_key)
    part = getattr(section, part_key)
    if whole % part:
        divisor = max(value for value in range(1, part) if whole % value == 0)
        raise ValueError(
            f"{whole_key} ({whole}) must be a multiple of {part_key} ({part}). "
            f"Set {whole_key} to {_nearest_multiples(whole, part)}, or {part_key} to {divisor}"
        )


class ModelConfig(Section):
    name: str | None = None
    max_context: Size = 8192
    gradient_checkpointing: bool = False
    precision: Literal["auto", "bf16", "fp32"] = "auto"


class HardwareConfig(Section):
    devices: Size = 1
    gpu_gib: Positive | None = None
    ram_gib: Positive | None = None


class PromptConfig(Section):
    system: str | None = None
    rules: str | None = None
    thinking: bool = False


class ShopConfig(Section):
    path: Path | None = None
    url: Url | None = None
    data: Path | None = None
    goals: Literal["human", "synthetic"] = "human"
    tagger: str = "en_core_web_sm"
    products: Size = 240
    adverts: Count = 0
    seed: int = 0
    lucene_index: Path | None = None
    observation: Literal["text", "text_rich", "compact", "compact_feedback"] = "text"
    list_actions: bool = False
    protocol: Literal["original", "1k", "id-lists"] | None = None
    test_tasks: Size = 500
    dev_tasks: Size = 200
    test_ids: Path | None = None
    train_ids: Path | None = None

    @property
    def brought(self) -> bool:
        """Whether the shop exists before the run."""
        return bool(self.path or self.url)

    @property
    def protocol_name(self) -> str:
        return self.protocol or ("id-lists" if self.test_ids and self.train_ids else "custom")

    @model_validator(mode="after")
    def _protocol_fits(self) -> Self:
        if self.protocol == "id-lists" and not (self.test_ids and self.train_ids):
            raise ValueError("the id-lists protocol needs test_ids and train_ids")
        if self.protocol in ("original", "1k") and (self.test_ids or self.train_ids or self.test_tasks != 500):
            raise ValueError(
                f"the {self.protocol} protocol has its own test tasks. Unset it with shop.protocol=, "
                "or play fewer of them with eval.tasks"
            )
        return self


class TaskConfig(Section):
    train: Annotated[list[Path], _OneOrMore] = []
    test: Annotated[list[Path], _OneOrMore] = []
    prompt_column: str | None = None
    answer_column: str | None = None
    environment: str | None = None
    test_tasks: Size = 500
    dev_tasks: Size = 200
    rewards: Annotated[list[Annotated[str, Field(pattern=r".=.")]], _OneOrMore] = []
    format_reward: Annotated[float, Field(lt=1)] = 0.0
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    packages: Annotated[list[Annotated[str, Field(pattern=r"^\w[\w.-]*$")]], _OneOrMore] = []
    code_seconds: Annotated[float, Field(gt=0, le=3600)] = 10.0
    code_memory_mb: Annotated[int, Field(ge=64, le=1 << 20)] = 1024
    step_seconds: Annotated[float, Field(gt=0, le=86400)] = 600.0

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.environment and (self.train or self.test):
            raise ValueError("give either an environment, or train and test files")
        if bool(self.train) != bool(self.test):
            raise ValueError("task files need both train and test")
        return self


class RolloutConfig(Section):
    max_turns: Size = 10
    max_reply_tokens: Size = 512
    batch_size: Size = 16
    engine: Literal["local", "vllm"] = "local"


class VllmConfig(Section):
    urls: list[Url] = []
    command: Annotated[list[str], Field(min_length=1)] = ["vllm", "serve"]
    arguments: list[str] = []
    gpu_share: Annotated[float, Field(gt=0, le=1)] = 0.9
    episodes_per_server: Size = 48
    ppo_servers: Size = 2
    patience_seconds: Positive = 900


class LoraConfig(Section):
    rank: Size = 16
    alpha: Positive = 32
    modules: list[str] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class TrainingConfig(Section):
    learning_rate: Positive = 2e-5
    batch_size: Size = 16
    micro_batch_tokens: Size = 4096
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


class TeacherConfig(Section):
    agent: Literal["copy", "browse", "oracle"] | None = None
    rollouts: Size = 1


class PretrainConfig(TrainingConfig):
    learning_rate: Positive = 3e-3
    copy_steps: Count = 400
    steps: Size = 1000
    layers: Size = 2
    hidden_size: Size = 96
    heads: Size = 4
    vocabulary: Annotated[int, Field(ge=300)] = 2000
    passages: Count = 0
    swap_share: Share = 0.0
    optimizer: Literal["adamw", "muon"] = "adamw"
    page_weight: Amount = 0.5

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        _require_multiple(self, "hidden_size", "heads")
        if self.hidden_size // self.heads % 2:
            raise ValueError("hidden_size / heads must be even, for rotary positions")
        return self


class SftConfig(ShardedConfig):
    offload: Literal["none", "all"] = "none"
    data: Path | None = None
    max_episodes: Size | None = None
    epochs: Size = 3
    lora: LoraConfig = LoraConfig()
    lora_dropout: Share = 0.05


class ExploreConfig(Section):
    tasks: Size | None = None
    rollouts: Size = 5
    used_episodes: Size | None = None
    temperature: Positive = 1.0


class PrmConfig(ShardedConfig):
    learning_rate: Positive = 3e-6
    epochs: Size = 1
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    prefix_weight: Amount = 0.0
    lora: LoraConfig | None = None


class RewardConfig(Section):
    credit: Literal["progress", "uniform", "outcome"] = "progress"
    progress_weight: float = 1.0
    grounding_weight: float = 0.1
    grounding_baseline: float = 1.0
    invalid_action_penalty: float = 0.0
    match_outcome: bool = True
    max_episodes: Size | None = None


class PpoConfig(ShardedConfig):
    learning_rate: Positive = 1e-5
    value_learning_rate: Positive = 1e-4
    stored_epochs: Count = 1
    live_rounds: Count = 0
    episodes_per_round: Size = 64
    passes: Size = 1
    temperature: Positive = 1.0
    advantage: Literal["gae", "grpo", "gigpo"] = "gae"
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    group_size: Size | None = None
    divide_by_std: bool = False
    gigpo_gamma: Share = 0.95
    gigpo_weight: Amount = 1.0
    loss: Literal["token", "gspo"] = "token"
    clip: Positive | None = None
    clip_high: Positive | None = None
    kl_weight: Amount = 0.02
    kl_target: Positive | None = None
    dynamic_sampling: bool = False
    task_pool: Literal["all", "pass_rate"] = "all"
    estimator_learning_rate: Amount = 0.0
    staleness: Count = 0
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    lora: LoraConfig = LoraConfig()
    dev_every: Size = 10
    dev_tasks: Size | None = None

    @property
    def rollouts_per_task(self) -> int:
        return self.group_size or (_USUAL_GROUP if self._compares_rollouts else 1)

    @property
    def _compares_rollouts(self) -> bool:
        return self.advantage != "gae" or self.dynamic_sampling

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.live_rounds and self._compares_rollouts and self.rollouts_per_task < 2:
            raise ValueError("group advantages and dynamic sampling need a group_size of 2 or more")
        if self.live_rounds and self.episodes_per_round % self.rollouts_per_task:
            raise ValueError(
                f"episodes_per_round ({self.episodes_per_round}) must be a multiple of group_size "
                f"({self.rollouts_per_task})"
            )
        return self

    @model_validator(mode="after")
    def _rounds_fit(self) -> Self:
        _require_multiple(self, "episodes_per_round", "batch_size")
        if self.kl_target and not self.kl_weight:
            raise ValueError("kl_target scales kl_weight, which therefore cannot start at 0")
        if not self.stored_epochs and not self.live_rounds:
            raise ValueError("stored_epochs and live_rounds are both 0, so there is nothing to train on")
        return self


class GuardConfig(Section):
    stop: bool = False
    window: Size = 128
    kl: Positive = 1.0
    mismatch: Positive = 0.1


class EvalConfig(Section):
    tasks: Size | None = None
    rollouts: Size = 1
    temperature: Amount = 0.0

    @model_validator(mode="after")
    def _rollouts_differ(self) -> Self:
        if self.rollouts > 1 and not self.temperature:
            raise ValueError("several rollouts need a temperature above 0, or they would all be the same")
        return self


class Recipe(Section):
    """`docs/recipes.md` explains every key."""

    seed: Count = 0
    skip_bad_records: bool = False
    trackers: Annotated[list[Literal["tensorboard", "wandb", "swanlab"]], _OneOrMore] = []
    model: ModelConfig = ModelConfig()
    hardware: HardwareConfig = HardwareConfig()
    prompt: PromptConfig = PromptConfig()
    shop: ShopConfig = ShopConfig()
    tasks: TaskConfig = TaskConfig()
    rollout: RolloutConfig = RolloutConfig()
    vllm: VllmConfig = VllmConfig()
    teacher: TeacherConfig = TeacherConfig()
    pretrain: PretrainConfig = PretrainConfig()
    sft: SftConfig = SftConfig()
    explore: ExploreConfig = ExploreConfig()
    prm: PrmConfig = PrmConfig()
    rewards: RewardConfig = RewardConfig()
    ppo: PpoConfig = PpoConfig()
    guards: GuardConfig = GuardConfig()
    eval: EvalConfig = EvalConfig()

    @model_validator(mode="before")
    @classmethod
    def _with_live_defaults(cls, given: Any) -> Any:
        """They belong together, so a recipe that chooses its own advantage or loss gets none of them."""
        ppo = given.get("ppo") if isinstance(given, dict) else None
        if not isinstance(ppo, dict) or str(ppo.get("live_rounds", 0)) == "0" or ppo.keys() & {"advantage", "loss"}:
            return given
        tables = {name: given.get(name, {}) for name in _LIVE_DEFAULTS}
        return given | {name: _LIVE_DEFAULTS[name] | own for name, own in tables.items() if isinstance(own, dict)}

    @model_validator(mode="after")
    def _stale_episodes_can_be_corrected(self) -> Self:
        if self.ppo.staleness and self.rollout.engine == "vllm" and self.ppo.temperature != 1:
            raise ValueError(
                "ppo.staleness needs the sampler's probabilities, which vLLM gives only at ppo.temperature=1"
            )
        return self

    @model_validator(mode="after")
    def _teacher_can_play(self) -> Self:
        if self.teacher_agent == "oracle" and self.shop.url:
            raise ValueError("the oracle reads goals, which shop.url does not give out. Change teacher.agent")
        return self

    @property
    def uses_shop(self) -> bool:
        return not (self.tasks.environment or self.tasks.train)

    @property
    def uses_sft(self) -> bool:
        """Other tasks than the shop's may come with no expert data. The named model is then the baseline."""
        return self.uses_shop or bool(self.sft.data) or not self.model.name

    @property
    def teacher_agent(self) -> str | None:
        """Like the rest of the shop's settings, it does not apply to other tasks."""
        return self.teacher.agent if self.uses_shop else None

    @property
    def reads_expert_file(self) -> bool:
        """A teacher takes the place of the shop's own file, and adds to one that the recipe names."""
        return self.uses_sft and bool(self.sft.data or not self.teacher_agent)

    @property
    def needs_exploration(self) -> bool:
        return self.rewards.credit == "progress" or self.ppo.stored_epochs > 0 or self.ppo.task_pool != "all"

    def fingerprint(self) -> dict[str, Any]:
        """`flat`, less the keys that change no result, so that a run can go on under other values of them."""
        return {key: value for key, value in self.flat().items() if not key.endswith(_HARMLESS)}

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return flatten(self.model_dump(mode="json"))

    def changed(self, values: Mapping[str, Any]) -> "Recipe":
        """A copy with other values under some dotted keys."""
        settings = self.model_dump(mode="json", exclude_none=True)
        for key, value in values.items():
            table, name = table_of(settings, key)
            table[name] = value
        return validated(settings, "The settings")

    def as_toml(self) -> str:
        # TOML has no null, and every key that may be None is None by default.
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def validated(settings: dict[str, Any], source: str) -> Recipe:
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"{source}: {describe_invalid(error)}.") from error


def table_of(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The innermost table of a dotted key, and the key's name there."""
    *tables, name = key.split(".")
    for table in tables:
        if not isinstance(settings.setdefault(table, {}), dict):
            raise UserError(f"Cannot set {key}: the recipe gives {table} a plain value. Make it a table.")
        settings = settings[table]
    return settings, name


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return flat
