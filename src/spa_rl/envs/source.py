"""Where a recipe's tasks come from. The pipeline asks a source what it can do, and never which one it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode
from spa_rl.data.experts import read_experts
from spa_rl.data.images import Image
from spa_rl.data.tool_calls import Schema
from spa_rl.envs.protocol import TaskSet
from spa_rl.envs.splits import Splits
from spa_rl.envs.task_pool import TaskPool
from spa_rl.runtime.errors import NotHereError, UserError
from spa_rl.runtime.files import digest
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.migrations import USER_MODULES
from spa_rl.runtime.user_code import modules_beside


class TaskSource(ABC):
    """The source of a run's tasks. It opens files only when they are needed. `stage_folder` gives a stage's folder."""

    # The recipe keys that decide the tasks and their splits, beside `identity`.
    settings: tuple[str, ...] = (
        *("shop.test_tasks", "shop.dev_tasks", "tasks.test_tasks", "tasks.dev_tasks"),
        *("tasks.code_seconds", "tasks.code_memory_mb"),
    )

    # Whether an episode can be played again up to any of its turns.
    can_replay = True

    def __init__(self, recipe: Recipe, stage_folder: Callable[[str], Path]) -> None:
        self.recipe = recipe
        self.stage_folder = stage_folder

    @property
    @abstractmethod
    def title(self) -> str: ...

    @cached_property
    @abstractmethod
    def tasks(self) -> TaskSet: ...

    @cached_property
    @abstractmethod
    def splits(self) -> Splits: ...

    @property
    def identity(self) -> dict[str, str]:
        """Describe the tasks and the reward that a result was measured on."""
        return self.tasks.identity

    @property
    def result_labels(self) -> dict[str, str]:
        """Return the labels with which `metrics.json` says what it was measured on."""
        modules = self.modules_digest
        return self.identity | ({"modules": modules} if modules else {})

    @property
    def turn_limit(self) -> int | str:
        """The limit on an episode's turns, as `metrics.json` records it."""
        return self.recipe.rollout.max_turns

    @property
    def test_tasks(self) -> list[int]:
        """Return the test tasks. A source whose other splits take long to find can give these alone."""
        return self.splits.test

    @property
    def rules(self) -> str:
        return self.tasks.rules

    @property
    def tools(self) -> Sequence[Schema]:
        """Return the tools for a recorded episode that names none."""
        return []

    def write_beside(self, out: Path, episodes: Sequence[Episode], model: str) -> None:
        """An evaluation's results in a benchmark's own format."""
        return

    def check(self) -> str:
        """Says what it found, or raises `UserError`. It builds nothing."""
        splits = self.splits
        return f"{len(splits.train)} training, {len(splits.dev)} dev and {len(splits.test)} test tasks"

    def input_digests(self) -> dict[str, str | None]:
        """Return digests of the files that decide the splits, and that `identity` does not cover."""
        return {}

    def user_code(self) -> list[str]:
        """List the user's code that this source loads as `file.py:name`."""
        return []

    @property
    def modules_digest(self) -> str | None:
        """Return a digest of the modules that `user_code` imports from its own folder."""
        modules = [module for reference in self.user_code() for module in modules_beside(reference)]
        return digest(*modules) if modules else None

    @property
    def measured_on(self) -> dict[str, str | None]:
        """Return everything that decides the tasks and their rewards, for a result that follows no earlier stage."""
        return {**self.identity, USER_MODULES: self.modules_digest}

    @property
    def build_stage(self) -> tuple[str, tuple[str, ...]] | None:
        """If the run must make the tasks first: the stage that calls `build`, and the keys that it reads."""
        return None

    @property
    def is_built(self) -> bool:
        return not self.build_stage or self.stage_folder(self.build_stage[0]).exists()

    @property
    def builds_in_seconds(self) -> bool:
        return False

    def build(self, out: Path) -> Metrics:
        raise NotImplementedError

    @property
    def own_expert_file(self) -> Path | None:
        return None

    @property
    def expert_file(self) -> Path:
        path = self.recipe.sft.data or self.own_expert_file
        if path is None:
            raise UserError(
                "The recipe names no model. Set model.name, or set sft.data to train a tiny model from scratch."
            )
        if not path.exists():
            remedy = "Name yours with sft.data=FILE" + (", or set teacher.agent" if self.own_expert_file else "")
            raise NotHereError(f"There is no file of expert episodes at {path}. {remedy}.")
        return path

    def read_experts(self, path: Path, skipped: list[str] | None) -> Iterator[Episode]:
        settings = self.recipe.tasks
        return read_experts(
            path, self.tasks.read_dialogue, skipped, bool(settings.train), settings.image_folder, settings.largest_image
        )

    def sample_images(self) -> list[list[Image]]:
        """Return the images that some tasks open with, for the memory plan. The list is empty if no task has images."""
        return []

    def tasks_worded_like(self, episode: Episode) -> Sequence[int] | None:
        """The tasks that a recorded episode could be about. None if its words do not tell."""
        return self.tasks.tasks_matching(episode.turns[0].observation)

    def demonstrate(self) -> tuple[list[Episode], Metrics]:
        """The episodes of the recipe's `teacher` on the training tasks."""
        raise NotImplementedError

    @property
    def references(self) -> Sequence[str]:
        """Scripted agents, whose scores stand beside a model's."""
        return ()

    def play_reference(self, name: str, tasks: Sequence[int], out: Path | None) -> list[Episode]:
        raise NotImplementedError

    def pool_of(self, tasks: Sequence[int]) -> TaskPool:
        """Return the pool from which training draws these tasks."""
        return TaskPool([tasks])

    def cluster_of(self, task: int) -> str | None:
        """A name that alike tasks share. Intervals resample whole clusters. Only an evaluation may ask."""
        return None

    def unseen_tasks(self, tasks: Sequence[int]) -> tuple[list[int], Metrics]:
        """Return the tasks that cannot be solved by remembering training tasks.

        Only a source with `references` has this.
        """
        raise NotImplementedError

    def true_progress(self, episodes: Sequence[Episode]) -> list[list[float]] | None:
        """Return what each turn really added, if that is known. Only an audit may call this."""
        return None
