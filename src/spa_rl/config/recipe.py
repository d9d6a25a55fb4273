"""A recipe: its sections, and the rules between them."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator

from spa_rl.config.layers import apply_layer, flatten
from spa_rl.config.model import HardwareConfig, ModelConfig, PromptConfig, SlurmConfig
from spa_rl.config.parts import Part
from spa_rl.config.rl import GuardConfig, PpoConfig, RewardConfig
from spa_rl.config.rollout import EvalConfig, ExploreConfig, RolloutConfig, VllmConfig
from spa_rl.config.section import OneOrMore, Section, Seed
from spa_rl.config.tasks import (
    AgentConfig,
    AlfWorldConfig,
    EnvironmentConfig,
    JudgeConfig,
    RepairConfig,
    ShopConfig,
    TaskConfig,
    TeacherConfig,
)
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
    "tasks.reward_concurrency",
    *("judge.url", "judge.concurrency", "judge.timeout_seconds"),
)
# The settings in which `${NAME}` stands for an environment variable.
_MAY_HOLD_SECRETS = ("_options", "arguments", "command", "url", "urls", "setup", "teacher.model")


class Recipe(Section):
    """Every setting of a run. `load_recipe` makes a recipe, and `docs/settings.md` lists the keys."""

    seed: Seed = 0
    """The seed of the weights, the order of the data, and sampling."""
    skip_bad_records: bool = False
    """Count [bad records](data.md#bad-records) and go on. SFT then also goes on if more than a tenth of its episodes
    are too long."""
    stop_after_sft: bool = False
    """End the run after SFT, and compare the model before and after it. `algorithm=sft` sets this."""
    trackers: Annotated[list[Literal["tensorboard", "wandb", "swanlab"]], OneOrMore] = []
    """The [trackers](report.md#trackers) that get a copy of the trainers' logs."""
    model: ModelConfig = ModelConfig()
    hardware: HardwareConfig = HardwareConfig()
    slurm: SlurmConfig = SlurmConfig()
    prompt: PromptConfig = PromptConfig()
    shop: ShopConfig = ShopConfig()
    alfworld: AlfWorldConfig = AlfWorldConfig()
    repair: RepairConfig = RepairConfig()
    tasks: TaskConfig = TaskConfig()
    agent: AgentConfig = AgentConfig()
    environments: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], EnvironmentConfig] = {}
    """A table for each of [several environments that one run
    mixes](environments.md#several-environments-in-one-run)."""
    rollout: RolloutConfig = RolloutConfig()
    vllm: VllmConfig = VllmConfig()
    teacher: TeacherConfig = TeacherConfig()
    judge: JudgeConfig = JudgeConfig()
    pretrain: PretrainConfig = PretrainConfig()
    sft: SftConfig = SftConfig()
    explore: ExploreConfig = ExploreConfig()
    prm: PrmConfig = PrmConfig()
    rewards: RewardConfig = RewardConfig()
    ppo: PpoConfig = PpoConfig()
    guards: GuardConfig = GuardConfig()
    eval: EvalConfig = EvalConfig()

    @model_validator(mode="after")
    def _teacher_can_play(self) -> Self:
        if self.teacher_agent == "oracle" and self.shop.url:
            raise ValueError("the oracle reads goals, which shop.url does not give out. Change teacher.agent")
        return self

    @model_validator(mode="after")
    def _servers_fit(self) -> Self:
        if self.vllm.urls and self.hardware.rollout_nodes:
            raise ValueError("rollout nodes start their own servers. Unset either vllm.urls or hardware.rollout_nodes")
        return self

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(named := self._named_sources) > 1:
            mixing = "" if "agent" in named else ". To mix tasks, give each kind in [environments.NAME]"
            raise ValueError(f"give either {named[0]} or {named[1]}{mixing}")
        if self.prompt.tools and self.source_key in ("tasks.train", "alfworld.games", "agent"):
            raise ValueError("prompt.tools is for the shop, for repair, and for an environment of your own")
        if self.source_key == "agent" and not self.tasks.train:
            raise ValueError("an agent needs tasks. Name files of them with tasks.train and tasks.test")
        if self.source_key == "agent" and self.rollout.history_turns is not None:
            raise ValueError("an agent chooses its own context, so rollout.history_turns cannot apply. Unset it")
        if self.source_key == "agent" and self.tasks.group_rewards:
            raise ValueError(
                "an agent's answers are graded one at a time. Unset tasks.group_rewards, or use judge.groups"
            )
        if self.environments and self.sft.data:
            raise ValueError("sft.data does not say which environment it is for. Move it to environments.NAME.sft_data")
        return self

    @property
    def _named_sources(self) -> list[str]:
        agent = self.agent.command or self.agent.function
        values = {
            "agent": agent,
            "environments": self.environments,
            "alfworld.games": self.alfworld.games,
            "repair.train": self.repair.train,
            "tasks.environment": self.tasks.environment,
            "tasks.train": self.tasks.train and not agent,
        }
        return [key for key, value in values.items() if value]

    @property
    def source_key(self) -> str:
        """The key that says where the tasks come from. A recipe that names no tasks uses the shop."""
        return next(iter(self._named_sources), "shop")

    @property
    def uses_shop(self) -> bool:
        return self.source_key == "shop"

    @property
    def uses_sft(self) -> bool:
        """Whether the run has SFT. Where the tasks come with no expert data, the named model is the baseline."""
        return bool(self.sft.epochs and (self.has_experts or not self.model.name))

    @property
    def has_experts(self) -> bool:
        if self.environments:
            return any(self.for_environment(name).has_experts for name in self.environments)
        return bool(self.uses_shop or self.sft.data)

    @property
    def uses_experts(self) -> bool:
        return self.uses_sft or not self.model.name or self.ppo.add_experts

    @property
    def starts_from_sft(self) -> bool:
        """Whether the baseline is the SFT model. In a run that stops after SFT, it is the model before SFT."""
        return self.uses_sft and not self.stop_after_sft

    @property
    def teacher_agent(self) -> str | None:
        """Return `teacher.agent` for the shop, and None for any other tasks."""
        return self.teacher.agent if self.uses_shop else None

    @property
    def reads_expert_file(self) -> bool:
        """A teacher takes the place of the shop's own file, and adds to one that the recipe names."""
        return self.uses_experts and not self.environments and bool(self.sft.data or not self.teacher_agent)

    @property
    def needs_exploration(self) -> bool:
        is_read = self.fits_credit or self.ppo.stored_epochs > 0 or self.ppo.task_pool != "all"
        return is_read and not self.stop_after_sft

    @property
    def fits_credit(self) -> bool:
        """Whether the credit method learns from the explored episodes, in a stage of its own."""
        return not self.stop_after_sft and self.rewards.part("credit").can("fit")

    @property
    def parts(self) -> list[Part]:
        parts = [self.model.part("family"), self.rollout.part("engine"), self.rewards.part("credit")]
        return [*parts, self.ppo.part("advantage"), self.ppo.part("loss")]

    def for_environment(self, name: str) -> "Recipe":
        """Return the recipe of a run on just one of the environments that this one mixes."""
        own = self.environments[name].model_dump(mode="json", exclude_none=True, exclude={"weight"})
        keys = {"max_turns": "rollout.max_turns", "sft_data": "sft.data"}
        layer = {"environments": None} | {
            keys.get(key, key): value for key, value in flatten(own).items() if value != {}
        }
        if own.get("tasks", {}).get("train") or own.get("alfworld", {}).get("games"):
            layer["prompt.tools"] = False  # It is meant for the other environments.
        try:
            recipe = self.changed(layer)
        except UserError as error:
            raise UserError(f"In environments.{name}: {error}") from error
        if recipe.uses_shop and name != "shop" and "shop" not in own:
            raise UserError(f"environments.{name} names no tasks. Check its name, or give it a tasks or shop section.")
        return recipe

    def for_evaluation(self) -> "Recipe":
        """An evaluation judges each episode alone, since scores within a group say nothing about two models."""
        return self.model_copy(update={"judge": self.judge.model_copy(update={"groups": False})})

    def on_one_node(self) -> "Recipe":
        """Return this recipe for a command that uses only the machine on which it was started."""
        return self.model_copy(update={"hardware": self.hardware.model_copy(update={"nodes": 1, "rollout_nodes": 0})})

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


def _without_secrets(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Replace each key with the name of a variable.

    A recipe is written to many files and trackers, so it must never hold a key.
    """
    cleaned = {}
    for name, value in settings.items():
        if prefix not in ("", "environments.") and (prefix + name).endswith(_MAY_HOLD_SECRETS):
            cleaned[name] = move_to_environment(value, prefix + name)
        else:
            cleaned[name] = _without_secrets(value, f"{prefix}{name}.") if isinstance(value, dict) else value
    return cleaned
