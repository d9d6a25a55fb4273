"""Several environments in one run. Their tasks are numbered on, from the first environment to the last."""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode, Message, Turn
from spa_rl.data.images import Image
from spa_rl.data.records import files_in
from spa_rl.data.tool_calls import Schema
from spa_rl.envs.protocol import Env, Step
from spa_rl.envs.registry import open_source
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits, without_twins
from spa_rl.envs.task_pool import TaskPool
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.seeds import derive_seed
from spa_rl.runtime.user_code import require_distinct_modules


class Mixture(TaskSource):
    def __init__(self, recipe: Recipe, stage_folder: Callable[[str], Path]) -> None:
        super().__init__(recipe, stage_folder)
        self.sources = {name: open_source(recipe.for_environment(name), stage_folder) for name in recipe.environments}
        self._to_build = [name for name, source in self.sources.items() if source.build_stage]
        if len(self._to_build) > 1:
            raise UserError(
                f"The environments {' and '.join(self._to_build)} would each make a shop, and a run makes only one. "
                "Make the others with `spa-rl shop`, and name them in environments.NAME.shop.path."
            )
        keys = []
        for name, source in self.sources.items():
            keys += _at_both_levels(name, source.settings)
            if source.recipe.teacher_agent:
                keys += _at_both_levels(
                    name, ["teacher.agent", "teacher.rollouts", "seed", "max_turns", "rollout.max_turns"]
                )
        self.settings = tuple(keys)

    @property
    def title(self) -> str:
        return ", ".join(source.title for source in self.sources.values())

    @cached_property
    def tasks(self) -> "MixedTasks":
        require_distinct_modules(self.user_code())
        return MixedTasks(self.sources)

    @cached_property
    def splits(self) -> Splits:
        """Join the splits, taking from each environment in turn, so that the first tasks come from all of them."""
        own = {name: source.splits for name, source in self.sources.items()}
        test, dev, train = (
            _interleaved(self.tasks.numbers(name, getattr(splits, split)) for name, splits in own.items())
            for split in ("test", "dev", "train")
        )
        kinds = [type(source) for source in self.sources.values()]
        # Only environments of one kind can have a task in common.
        kept = train if len(set(kinds)) == len(kinds) else without_twins([*test, *dev], train, self.tasks)
        return Splits(test, dev, kept, len(train) - len(kept) + sum(splits.n_left_out for splits in own.values()))

    def pool_of(self, tasks: Sequence[int]) -> TaskPool:
        by_name: dict[str, list[int]] = {name: [] for name in self.sources}
        for task in tasks:
            by_name[self.tasks.locate(task)[0]].append(task)
        if empty := [name for name, own in by_name.items() if not own]:
            raise UserError(f"The environment {empty[0]} has no task to train on. Remove it, or set ppo.task_pool=all.")
        return TaskPool(list(by_name.values()), [settings.weight for settings in self.recipe.environments.values()])

    def is_held_out_elsewhere(self, name: str, episode: Episode) -> bool:
        """Whether a recorded episode of the named environment is about a dev or test task of another one."""
        for other, source in self.sources.items():
            if other != name and type(source) is type(self.sources[name]):
                held_out = {*source.splits.test, *source.splits.dev}
                if held_out.intersection(source.tasks_worded_like(episode) or ()):
                    return True
        return False

    @property
    def result_labels(self) -> dict[str, str]:
        described = [
            f"{name} ({', '.join(f'{key} {value}' for key, value in source.result_labels.items())})"
            for name, source in self.sources.items()
        ]
        return {"environment": ", ".join(described), "environments": ", ".join(self.sources)}

    @property
    def turn_limit(self) -> str:
        return ", ".join(f"{source.turn_limit} in {name}" for name, source in self.sources.items())

    @property
    def rules(self) -> str:
        return ""

    @property
    def tools(self) -> Sequence[Schema]:
        return [tool for source in self.sources.values() for tool in source.tools]

    def check(self) -> str:
        require_distinct_modules(self.user_code())
        return "; ".join(f"{name}: {source.check()}" for name, source in self.sources.items())

    def input_digests(self) -> dict[str, str | None]:
        digests: dict[str, str | None] = {}
        for name, source in self.sources.items():
            digests |= {f"{name}.{key}": value for key, value in source.input_digests().items()}
            if self.recipe.uses_experts and source.recipe.has_experts and source.recipe.reads_expert_file:
                digests[f"{name}.experts"] = digest(*files_in(source.expert_file))
        return digests

    def user_code(self) -> list[str]:
        return [reference for source in self.sources.values() for reference in source.user_code()]

    def sample_images(self) -> list[list[Image]]:
        return [images for source in self.sources.values() for images in source.sample_images()]

    def write_beside(self, out: Path, episodes: Sequence[Episode], model: str) -> None:
        for name, source in self.sources.items():
            own = [one for one in episodes if one.task is not None and self.tasks.locate(one.task)[0] == name]
            source.write_beside(out, [one.changed(task=self.tasks.locate(one.task or 0)[1]) for one in own], model)

    def cluster_of(self, task: int) -> str | None:
        name, number = self.tasks.locate(task)
        return f"{name}/{self.sources[name].cluster_of(number) or number}"

    @property
    def build_stage(self) -> tuple[str, tuple[str, ...]] | None:
        for name in self._to_build:
            stage, keys = self.sources[name].build_stage or ("", ())
            return stage, tuple(_at_both_levels(name, keys))
        return None

    @property
    def builds_in_seconds(self) -> bool:
        return all(self.sources[name].builds_in_seconds for name in self._to_build)

    def build(self, out: Path) -> Metrics:
        return self.sources[self._to_build[0]].build(out)


class MixedTasks:
    rules = ""

    def __init__(self, sources: dict[str, TaskSource]) -> None:
        self._sources = sources
        sets = [source.tasks for source in sources.values()]
        *firsts, self._length = accumulate(map(len, sets), initial=0)
        self._first_task = dict(zip(sources, firsts, strict=True))
        self.waits = any(tasks.waits for tasks in sets)
        self.stock_phrases = [phrase for tasks in sets for phrase in tasks.stock_phrases]
        self.passage_patterns = [pattern for tasks in sets for pattern in tasks.passage_patterns]
        self.identity = {
            "environment": ", ".join(f"{name} {derive_seed(source.identity):08x}" for name, source in sources.items())
        }

    def __len__(self) -> int:
        return self._length

    def numbers(self, name: str, tasks: Iterable[int]) -> list[int]:
        """Return the run's numbers for tasks of the named environment."""
        return [self._first_task[name] + task for task in tasks]

    def locate(self, task: int) -> tuple[str, int]:
        """Return a task's environment, and its number there."""
        name = list(self._first_task)[bisect(list(self._first_task.values()), task) - 1]
        return name, task - self._first_task[name]

    def waits_on(self, task: int) -> bool:
        return self._sources[self.locate(task)[0]].tasks.waits

    def grades_later(self, task: int) -> str | None:
        name, number = self.locate(task)
        return getattr(self._sources[name].tasks, "grades_later", lambda task: None)(number)

    def grade_replies(self, task: int, replies: Sequence[str]) -> list[Step]:
        name, number = self.locate(task)
        return self._sources[name].tasks.grade_replies(number, replies)  # type: ignore[attr-defined]

    def open(self, task: int) -> Env:
        name, number = self.locate(task)
        source = self._sources[name]
        return _NamedEnv(source.tasks.open(number), name, self._rules_of(name), source.recipe.rollout.max_turns)

    def adopt(self, name: str, recorded: Episode) -> Episode:
        """Make a recorded episode of the named environment look as one that this run plays."""
        task = None if recorded.task is None else self._first_task[name] + recorded.task
        return recorded.changed(task=task, source=name, preamble=self._rules_of(name) + recorded.preamble)

    def tasks_matching(self, first_observation: str) -> list[int]:
        matching = {name: source.tasks.tasks_matching(first_observation) for name, source in self._sources.items()}
        return [task for name, own in matching.items() for task in self.numbers(name, own or ())]

    def read_dialogue(self, messages: list[Message]) -> list[Turn]:
        raise UserError("This run mixes environments. Give each its own dialogues, in environments.NAME.sft_data.")

    def _rules_of(self, name: str) -> list[Message]:
        """The run's prompt cannot hold every environment's rules, so each episode begins with its own."""
        source = self._sources[name]
        if source.recipe.prompt.rules is not None or not source.rules:
            return []
        return [Message(role="user", content=source.rules), Message(role="assistant", content="OK")]


class _NamedEnv:
    """An environment with the name, the rules and the turn limit that it has in the mixture."""

    def __init__(self, env: Env, name: str, rules: list[Message], max_turns: int) -> None:
        self._env = env
        self.source = name
        self.preamble = [*rules, *env.preamble]
        self.max_turns = max_turns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def _at_both_levels(name: str, keys: Iterable[str]) -> list[str]:
    """An environment reads a key from its own table, or else from the recipe's."""
    return [full for key in keys for full in (key, f"environments.{name}.{key}")]


def _interleaved(lists: Iterable[list[int]]) -> list[int]:
    return [task for row in zip_longest(*lists) for task in row if task is not None]
