"""`[shop]`, `[alfworld]`, `[repair]`, `[tasks]`, `[agent]`, `[teacher]`, `[judge]` and `[environments]`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializationInfo, field_serializer, model_validator
from pydantic import PositiveFloat as Positive

from spa_rl.config.section import LargeSize, OneOrMore, Options, Section, Size, SmallSize, Url

MOST_GENERATED_PRODUCTS = 20_000


class ShopConfig(Section):
    """[WebShop](webshop.md), which a run uses if its recipe names no other tasks."""

    path: Path | None = None
    """A shop's folder. By default, the run imports `shop.data`, or else generates a shop."""
    url: Url | None = None
    """The address of [a served shop](serving.md), in place of `shop.path`."""
    data: Path | None = None
    """The folder of [WebShop's official files](webshop.md#importing-the-official-files)."""
    goals: Literal["human", "synthetic"] = "human"
    """Which of WebShop's goals to import."""
    tagger: str = "en_core_web_sm"
    """The spaCy model with which the reward finds the nouns of a title."""
    products: Annotated[int, Field(gt=0, le=MOST_GENERATED_PRODUCTS)] = 240
    """The number of products in a generated shop."""
    adverts: Annotated[int, Field(ge=0, le=MOST_GENERATED_PRODUCTS)] = 0
    """The number of [products that rank first and are never wanted](webshop.md#generating-a-shop), in a generated
    shop."""
    seed: int = 0
    """The seed of a generated shop, or of an imported shop's prices."""
    lucene_index: Path | None = None
    """Search [this Lucene index](webshop.md#searching-your-own-lucene-index) in place of the built-in one."""
    observation: Literal["text", "text_rich", "compact", "compact_feedback", "brief"] = "text"
    """[How pages are shown](webshop.md#observation-modes) to the model."""
    list_actions: bool = False
    """End each page with a list of the actions that it offers."""
    results: Annotated[int, Field(ge=1, le=10)] = 10
    """The number of results on a page."""
    title_words: Size | None = None
    """The number of words that a results page shows of each title. By default it shows all."""
    thoughts: bool = True
    """If false, the rules ask for no `Thought:` line, and demonstrations lose theirs."""
    protocol: Literal["original", "1k", "1k-unseen", "id-lists"] | None = None
    """[How the tasks are split](webshop.md#protocols-and-splits) into test, dev and training tasks."""
    test_tasks: Size = 500
    """The number of test tasks, if no protocol is named."""
    dev_tasks: Size = 200
    """The number of dev tasks."""
    test_ids: Path | None = None
    """A JSON file with the ids of the test tasks."""
    train_ids: Path | None = None
    """A JSON file with the ids of the training tasks."""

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
    """[Your own tasks](environments.md): files, or an environment."""

    train: Annotated[list[Path], OneOrMore] = []
    """One or more files of training tasks."""
    test: Annotated[list[Path], OneOrMore] = []
    """One or more files of test tasks."""
    prompt_column: str | None = None
    """The column of prompts, if its name is not [a usual one](environments.md#maths-and-code)."""
    answer_column: str | None = None
    """The column of answers, if its name is not a usual one."""
    image_folder: Path | None = None
    """Where [an image's relative path](images.md#task-files) starts. By default it starts in the file's own folder."""
    largest_image: LargeSize = 50_000_000
    """The most pixels that an image in a file may have."""
    environment: str | None = None
    """[Your own environment](environments.md#an-environment-of-your-own) as `file.py:Name`, or [`gymnasium` or
    `openenv`](tools.md#gymnasium-and-openenv)."""
    environment_options: Options = {}
    """Arguments for that environment."""
    check_overlap: bool = True
    """Reset each task of your environment once, to [find the tasks that are the
    same](environments.md#tasks-that-are-the-same)."""
    test_tasks: Size = 500
    """How many of an environment's tasks are test tasks. Task files do not use this."""
    dev_tasks: Size = 200
    """How many training tasks are held out to choose the checkpoint."""
    rewards: Annotated[list[Annotated[str, Field(pattern=r".=.")]], OneOrMore] = []
    """One or more rules of the form `SOURCE=REWARD`, which [choose each task's reward](environments.md#rewards)."""
    format_reward: Annotated[float, Field(lt=1)] = 0.0
    """The reward of a reply in which no answer is found."""
    reward_concurrency: SmallSize = 1
    """How many calls of [your reward function](environments.md#slow-rewards) may run at once."""
    group_rewards: bool = False
    """Give a reward function that takes lists all the replies of a group in one call."""
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """Where the `code` reward runs programs. `none` runs them with all your rights."""
    packages: Annotated[list[Annotated[str, Field(pattern=r"^\w[\w.-]*$")]], OneOrMore] = []
    """Installed packages that those programs may import, such as `["numpy"]`."""
    code_seconds: Annotated[float, Field(gt=0, le=3600)] = 10.0
    """The time limit of [one program](environments.md#the-sandbox)."""
    code_memory_mb: Annotated[int, Field(ge=64, le=1 << 20)] = 1024
    """The memory limit of one process of a program."""
    step_seconds: Annotated[float, Field(gt=0, le=86400)] = 600.0
    """The time limit of one call of your own environment or reward. A call that takes longer is a harness error."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.environment and (self.train or self.test):
            raise ValueError("give either an environment, or train and test files")
        if bool(self.train) != bool(self.test):
            raise ValueError("task files need both train and test")
        return self


class AgentConfig(Section):
    """[Your own agent program](agents.md), which plays the records of `tasks.train` and `tasks.test`."""

    command: str | None = None
    """A shell command that plays one episode."""
    function: str | None = None
    """A function that plays one episode, as `file.py:name`."""
    crash_reward: float | None = None
    """The reward of an episode in which the program crashes after a reply. By default it is 0, and an evaluation
    stops if every episode crashes."""
    model_urls: Annotated[list[Annotated[str, Field(pattern=r"^[^=]+=https?://[^/]")]], OneOrMore] = []
    """A list of `NAME=URL`. The program's calls of a model of that name go to that address, and are not trained."""

    @model_validator(mode="after")
    def _one_program(self) -> Self:
        if self.command and self.function:
            raise ValueError("give either a command or a function")
        return self


class AlfWorldConfig(Section):
    """[ALFWorld](alfworld.md)."""

    games: Path | None = None
    """The folder that holds ALFWorld's splits."""
    observation: Literal["text", "compact"] = "text"
    """How a room is described. The lists of `compact` have no articles or commas."""


class RepairConfig(Section):
    """[Software repair](repair.md)."""

    train: Annotated[list[Path], OneOrMore] = []
    """One or more files or folders of training tasks."""
    test: Annotated[list[Path], OneOrMore] = []
    """One or more files or folders of test tasks."""
    checked: Annotated[list[Path], OneOrMore] = []
    """Reports of `spa-rl check-tasks --json`. The run then uses only the tasks that they keep, and checks none
    itself."""
    repositories: Path | None = None
    """The folder of the instances' clones. By default it is `repositories`, beside the file of instances."""
    packages: Annotated[list[Annotated[str, Field(pattern=r"^\w[\w.-]*$")]], OneOrMore] = ["pytest"]
    """Installed packages that the sandbox can import."""
    image: str | None = None
    """A container image for every instance. [`{id}` and `{gym_id}`](repair.md#benchmarks) stand for the instance's
    name."""
    containers: Literal["docker", "podman"] = "docker"
    """The program that runs containers."""
    always_containers: bool = False
    """Use a container even for a task that could run in the sandbox, if the task names an image or has a Dockerfile."""
    verifier_network: Annotated[str, Field(pattern=r"^\w[\w.:/=,-]*$")] = "none"
    """The container network in which the tests run, such as `bridge`. The agent never has a network."""
    command_seconds: Annotated[float, Field(gt=0, le=86400)] = 60.0
    """The time limit of one command."""
    test_seconds: Annotated[float, Field(gt=0, le=86400)] = 600.0
    """The time limit of the tests, if the task sets none."""
    output_bytes: Annotated[int, Field(ge=2, le=1 << 20)] = 10_000
    """The most output that the agent sees of a command. It sees both ends of a longer output, and how much is left
    out."""
    memory_mb: Annotated[int, Field(ge=64, le=1 << 20)] = 4096
    """The memory limit of a process in the sandbox, or of a container."""
    disk_mb: Size = 256
    """The size limit of each folder that the sandbox can write to."""

    @model_validator(mode="after")
    def _has_both_splits(self) -> Self:
        if bool(self.train) != bool(self.test):
            raise ValueError("repair tasks need both train and test")
        return self


class TeacherConfig(Section):
    """A script that demonstrates the shop's tasks for SFT, or a model to distil from."""

    agent: Literal["copy", "browse", "skim", "oracle"] | None = None
    """[The script](webshop.md#reference-agents) that demonstrates the training tasks. It replaces a generated shop's
    own demonstrations, and adds to `sft.data`."""
    rollouts: SmallSize = 1
    """The number of the script's episodes on each task."""
    model: str | None = None
    """The teacher for [distillation](baselines.md#distillation): a model, the address of a vLLM server, or `self`."""

    @property
    def is_server(self) -> bool:
        return (self.model or "").startswith(("http://", "https://"))


class JudgeConfig(Section):
    """[A model that scores episodes](baselines.md#a-judge) by your rubric."""

    url: Url | None = None
    """The address of an OpenAI-style API, such as `https://api.openai.com/v1`."""
    model: str | None = None
    """The judge's name at that address."""
    rubric: str | None = None
    """The text that tells the judge how to score."""
    groups: bool = False
    """Show the judge all the episodes of a group in one call. An evaluation still judges each episode alone."""
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The judge's share of the reward. The rest comes from the environment's own reward."""
    concurrency: SmallSize = 32
    """How many calls of the judge may run at once."""
    timeout_seconds: Annotated[float, Field(gt=0, le=86400)] = 120.0
    """The time limit of one call."""
    request_options: Options = {}
    """More fields for each request, such as `temperature`."""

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
    """The table of one environment in [a mixed run](environments.md#several-environments-in-one-run)."""

    weight: Positive = 1.0
    """The environment's share of the groups that RL samples, and of the explored tasks."""
    max_turns: Size | None = None
    """The environment's limit on turns. By default it is `rollout.max_turns`."""
    sft_data: Path | None = None
    """The environment's dialogues for SFT, in place of `sft.data`."""
    shop: ShopConfig | None = None
    """Keys that override the recipe's `[shop]` for this environment."""
    alfworld: AlfWorldConfig | None = None
    """Keys that override the recipe's `[alfworld]`."""
    repair: RepairConfig | None = None
    """Keys that override the recipe's `[repair]`."""
    tasks: TaskConfig | None = None
    """Keys that override the recipe's `[tasks]`."""
    teacher: TeacherConfig | None = None
    """Keys that override the recipe's `[teacher]`."""

    @field_serializer("shop", "alfworld", "repair", "tasks", "teacher")
    def _only_stated_keys(self, section: Section | None, how: SerializationInfo) -> dict[str, Any] | None:
        return section.model_dump(mode=how.mode, exclude_unset=True, exclude_none=True) if section else None
