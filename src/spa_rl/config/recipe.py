"""A recipe: its sections, and the rules between them."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import ValidationError, model_validator

from spa_rl.config.layers import apply_layer, flatten
from spa_rl.config.model import HardwareConfig, ModelConfig, PromptConfig
from spa_rl.config.parts import Part
from spa_rl.config.rl import GuardConfig, PpoConfig, RewardConfig
from spa_rl.config.rollout import EvalConfig, ExploreConfig, RolloutConfig, VllmConfig
from spa_rl.config.section import OneOrMore, Section, Seed
from spa_rl.config.tasks import AlfWorldConfig, RepairConfig, ShopConfig, TaskConfig, TeacherConfig
from spa_rl.config.training import PretrainConfig, PrmConfig, SftConfig
from spa_rl.runtime.errors import UserError, describe_invalid
from spa_rl.runtime.secrets import move_to_environment
from spa_rl.runtime.seeds import derive_seed

_HARMLESS = (
    ".micro_batch_tokens",
    ".checkpoint_minutes",
    "rollout.batch_size",
    "trackers",
    "tasks.step_seconds",
    "ppo.keep_every",
)
# The settings in which `${NAME}` stands for an environment variable.
_MAY_HOLD_SECRETS = ("_options", "arguments", "command", "url", "urls")


class Recipe(Section):
    """Every setting of a run. `load_recipe` makes one, and `docs/recipes.md` explains each key."""

    seed: Seed = 0
    skip_bad_records: bool = False
    trackers: Annotated[list[Literal["tensorboard", "wandb", "swanlab"]], OneOrMore] = []
    model: ModelConfig = ModelConfig()
    hardware: HardwareConfig = HardwareConfig()
    prompt: PromptConfig = PromptConfig()
    shop: ShopConfig = ShopConfig()
    alfworld: AlfWorldConfig = AlfWorldConfig()
    repair: RepairConfig = RepairConfig()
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

    @model_validator(mode="after")
    def _shared_devices_take_turns(self) -> Self:
        if self.ppo.staleness and self.vllm.share_devices:
            raise ValueError(
                "ppo.staleness samples while it trains, and vllm.share_devices takes turns. Set only one of them"
            )
        return self

    @model_validator(mode="after")
    def _teacher_can_play(self) -> Self:
        if self.teacher_agent == "oracle" and self.shop.url:
            raise ValueError("the oracle reads goals, which shop.url does not give out. Change teacher.agent")
        return self

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.alfworld.games and (self.tasks.environment or self.tasks.train):
            raise ValueError("give either alfworld.games, or an environment or files under [tasks]")
        if self.repair.train and (self.alfworld.games or self.tasks.environment or self.tasks.train):
            raise ValueError("give either repair.train, or other tasks")
        if self.prompt.tools and not (self.uses_shop or self.repair.train or self.tasks.environment):
            raise ValueError("prompt.tools is for the shop, for repair, and for an environment of your own")
        return self

    @property
    def uses_shop(self) -> bool:
        return not (self.tasks.environment or self.tasks.train or self.alfworld.games or self.repair.train)

    @property
    def uses_sft(self) -> bool:
        """Other tasks than the shop's may come with no expert data. The named model is then the baseline."""
        return bool(self.sft.epochs and (self.uses_shop or self.sft.data or not self.model.name))

    @property
    def uses_experts(self) -> bool:
        return self.uses_sft or not self.model.name

    @property
    def teacher_agent(self) -> str | None:
        """Like the rest of the shop's settings, it does not apply to other tasks."""
        return self.teacher.agent if self.uses_shop else None

    @property
    def reads_expert_file(self) -> bool:
        """A teacher takes the place of the shop's own file, and adds to one that the recipe names."""
        return self.uses_experts and bool(self.sft.data or not self.teacher_agent)

    @property
    def needs_exploration(self) -> bool:
        return self.fits_credit or self.ppo.stored_epochs > 0 or self.ppo.task_pool != "all"

    @property
    def fits_credit(self) -> bool:
        """Whether the credit method learns from the explored episodes, in a stage of its own."""
        return self.rewards.part("credit").can("fit")

    @property
    def parts(self) -> list[Part]:
        parts = [self.model.part("family"), self.rollout.part("engine"), self.rewards.part("credit")]
        return [*parts, self.ppo.part("advantage"), self.ppo.part("loss")]

    def seed_for(self, purpose: str) -> int:
        return derive_seed(self.seed, purpose)

    def rng(self, purpose: str) -> random.Random:
        return random.Random(self.seed_for(purpose))

    def fingerprint(self) -> dict[str, Any]:
        """`flat`, less the keys that change no result, so that a run can go on under other values of them."""
        return {key: value for key, value in self.flat().items() if not key.endswith(_HARMLESS)}

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return flatten(self.model_dump(mode="json"))

    def changed(self, *layers: Mapping[str, Any]) -> "Recipe":
        """A copy with other values under some dotted keys. None restores a key's default."""
        settings = self.model_dump(mode="json", exclude_none=True)
        for layer in layers:
            apply_layer(settings, layer.items())
        return validated(settings, "The settings")

    def as_toml(self) -> str:
        # TOML has no null, and every key that may be None is None by default.
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def validated(settings: dict[str, Any], source: str) -> Recipe:
    try:
        return Recipe.model_validate(_without_secrets(settings))
    except ValidationError as error:
        raise UserError(f"{source}: {describe_invalid(error)}.") from error


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """A recipe is written to many files and trackers, so it must never hold a key."""
    cleaned = dict(settings)
    for section, table in settings.items():
        if isinstance(table, dict):
            cleaned[section] = {
                name: move_to_environment(value, f"{section}.{name}") if name.endswith(_MAY_HOLD_SECRETS) else value
                for name, value in table.items()
            }
    return cleaned
