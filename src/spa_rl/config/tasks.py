"""`[shop]`, `[alfworld]`, `[repair]`, `[tasks]`, `[agent]`, `[teacher]`, `[judge]` and `[environments]`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializationInfo, field_serializer, model_validator
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import LargeSize, OneOrMore, Options, Section, Size, SmallSize, Url

MOST_GENERATED_PRODUCTS = 20_000


class ShopConfig(Section):
    path: Path | None = None
    url: Url | None = None
    data: Path | None = None
    goals: Literal["human", "synthetic"] = "human"
    tagger: str = "en_core_web_sm"
    products: Annotated[int, Field(gt=0, le=MOST_GENERATED_PRODUCTS)] = 240
    adverts: Annotated[int, Field(ge=0, le=MOST_GENERATED_PRODUCTS)] = 0
    seed: int = 0
    lucene_index: Path | None = None
    observation: Literal["text", "text_rich", "compact", "compact_feedback", "brief"] = "text"
    list_actions: bool = False
    results: Annotated[int, Field(ge=1, le=10)] = 10
    title_words: Size | None = None
    thoughts: bool = True
    protocol: Literal["original", "1k", "1k-unseen", "id-lists"] | None = None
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
        if self.protocol == "1k-unseen" and self.dev_tasks != 200:
            raise ValueError("the 1k-unseen protocol has its own dev tasks. Play fewer of them with ppo.dev_tasks")
        if self.protocol not in (None, "id-lists") and (self.test_ids or self.train_ids or self.test_tasks != 500):
            raise ValueError(
                f"the {self.protocol} protocol has its own test tasks. Unset it with shop.protocol=, "
                "or play fewer of them with eval.tasks"
            )
        return self


class TaskConfig(Section):
    train: Annotated[list[Path], OneOrMore] = []
    test: Annotated[list[Path], OneOrMore] = []
    prompt_column: str | None = None
    answer_column: str | None = None
    image_folder: Path | None = None
    largest_image: LargeSize = 50_000_000
    environment: str | None = None
    environment_options: Options = {}
    check_overlap: bool = True
    test_tasks: Size = 500
    dev_tasks: Size = 200
    rewards: Annotated[list[Annotated[str, Field(pattern=r".=.")]], OneOrMore] = []
    format_reward: Annotated[float, Field(lt=1)] = 0.0
    reward_concurrency: SmallSize = 1
    group_rewards: bool = False
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    packages: Annotated[list[Annotated[str, Field(pattern=r"^\w[\w.-]*$")]], OneOrMore] = []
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


class AgentConfig(Section):
    command: str | None = None
    function: str | None = None
    crash_reward: float | None = None
    model_urls: Annotated[list[Annotated[str, Field(pattern=r"^[^=]+=https?://[^/]")]], OneOrMore] = []

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if self.command and self.function:
            raise ValueError("give either a command or a function")
        return self


class AlfWorldConfig(Section):
    games: Path | None = None
    observation: Literal["text", "compact"] = "text"


class RepairConfig(Section):
    train: Annotated[list[Path], OneOrMore] = []
    test: Annotated[list[Path], OneOrMore] = []
    checked: Annotated[list[Path], OneOrMore] = []
    repositories: Path | None = None
    packages: Annotated[list[Annotated[str, Field(pattern=r"^\w[\w.-]*$")]], OneOrMore] = ["pytest"]
    image: str | None = None
    containers: Literal["docker", "podman"] = "docker"
    always_containers: bool = False
    verifier_network: Annotated[str, Field(pattern=r"^\w[\w.:/=,-]*$")] = "none"
    command_seconds: Annotated[float, Field(gt=0, le=86400)] = 60.0
    test_seconds: Annotated[float, Field(gt=0, le=86400)] = 600.0
    output_bytes: Annotated[int, Field(ge=2, le=1 << 20)] = 10_000
    memory_mb: Annotated[int, Field(ge=64, le=1 << 20)] = 4096
    disk_mb: Size = 256

    @model_validator(mode="after")
    def _has_both_splits(self) -> Self:
        if bool(self.train) != bool(self.test):
            raise ValueError("repair tasks need both train and test")
        return self


class TeacherConfig(Section):
    agent: Literal["copy", "browse", "skim", "oracle"] | None = None
    rollouts: SmallSize = 1
    # For distillation: a model, the address of a vLLM server, or "self".
    model: str | None = None

    @property
    def is_server(self) -> bool:
        return (self.model or "").startswith(("http://", "https://"))


class JudgeConfig(Section):
    url: Url | None = None
    model: str | None = None
    rubric: str | None = None
    groups: bool = False
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    concurrency: SmallSize = 32
    timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 120.0
    request_options: Options = {}

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        given = [self.url, self.model, self.rubric]
        if any(given) and not all(given):
            raise ValueError("a judge needs all three of url, model and rubric")
        return self

    @property
    def gives_the_whole_reward(self) -> bool:
        return bool(self.url) and self.share == 1


class EnvironmentConfig(Section):
    """One of the environments that a run mixes. A key of its sections overrides the same key of the recipe."""

    weight: Positive = 1.0
    max_turns: Size | None = None
    sft_data: Path | None = None
    shop: ShopConfig | None = None
    alfworld: AlfWorldConfig | None = None
    repair: RepairConfig | None = None
    tasks: TaskConfig | None = None
    teacher: TeacherConfig | None = None

    @field_serializer("shop", "alfworld", "repair", "tasks", "teacher")
    def _only_stated_keys(self, section: Section | None, how: SerializationInfo) -> dict[str, Any] | None:
        return section.model_dump(mode=how.mode, exclude_unset=True, exclude_none=True) if section else None
