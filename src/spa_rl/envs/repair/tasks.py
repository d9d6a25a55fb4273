"""Repair tasks as a recipe's source of tasks. The test tasks are numbered first."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.config.tasks import RepairConfig
from spa_rl.data.episode import Episode
from spa_rl.data.experts import plain_dialogue
from spa_rl.data.records import read_records, skipping
from spa_rl.envs.repair import shell
from spa_rl.envs.repair.checking import VERDICTS, FirstUseChecks
from spa_rl.envs.repair.harbor import read_harbor_task
from spa_rl.envs.repair.swe_bench import SweTask
from spa_rl.envs.repair.task import RepairTask
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.envs.tool_schemas import schema_of
from spa_rl.envs.verifiable.code.packages import find_packages
from spa_rl.envs.verifiable.code.sandbox import INSTALL_BUBBLEWRAP
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_text

PREDICTIONS_FILE = "predictions.jsonl"
CHECKS_FOLDER = "task_checks"


class Repairs(TaskSource):
    title = "software repair"
    settings = ("tasks.dev_tasks",)

    @cached_property
    def tasks(self) -> "RepairTasks":
        return RepairTasks(self.recipe, self.stage_folder(CHECKS_FOLDER))

    @cached_property
    def splits(self) -> Splits:
        return Splits.sampling_dev(self.tasks, self.tasks.n_test, self.recipe.tasks.dev_tasks, self.tasks.without_twins)

    @property
    def tools(self) -> Sequence[dict[str, Any]]:
        return [schema_of(shell.bash)] if self.recipe.prompt.tools else []

    def check(self) -> str:
        first = self.tasks.every[0]
        try:
            with closing(first.start()):
                return super().check()
        except OSError as error:
            remedy = (
                f"For a container, check the image and repair.containers. The sandbox needs git. {INSTALL_BUBBLEWRAP}"
            )
            raise UserError(f"Task {first.name} cannot start: {error}. {remedy}") from error

    def input_digests(self) -> dict[str, str | None]:
        return {"train": _digest(self.tasks.every[self.tasks.n_test :])}

    def read_experts(self, path: Path, skipped: list[str] | None) -> Iterator[Episode]:
        """Read expert episodes and drop their ids, which come from other people's lists of the tasks."""
        return (episode.model_copy(update={"task": None}) for episode in super().read_experts(path, skipped))

    def write_beside(self, out: Path, episodes: Sequence[Episode], model: str) -> None:
        """SWE-bench takes one patch for a task, so a second rollout's goes in a second file."""
        lines = defaultdict(list)
        for episode in episodes:
            assert episode.task is not None
            patch = episode.last_observation if episode.ending == "finished" else ""
            named = {"instance_id": self.tasks.every[episode.task].name, "model_name_or_path": model}
            lines[episode.rollout].append(json.dumps(named | {"model_patch": patch}) + "\n")
        for rollout, own in lines.items():
            write_text(out / (f"predictions-{rollout + 1}.jsonl" if rollout else PREDICTIONS_FILE), "".join(own))


class RepairTasks:
    waits = True
    stock_phrases = shell.STOCK_PHRASES
    passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, recipe: Recipe, checks_folder: Path | None = None) -> None:
        self._recipe = recipe
        settings = recipe.repair
        test, train = (
            read_repairs(paths, settings, recipe.skip_bad_records) for paths in (settings.test, settings.train)
        )
        if settings.checked:
            test, train = (_kept(own, settings.checked) for own in (test, train))
        self.every = test + train
        self.n_test = len(test)
        self.rules = shell.rules(recipe.prompt.tools)
        limits = settings.model_dump(exclude={"train", "test", "checked", "repositories", "containers"})
        # A run's identity has these only if they are set, so that it stays as it was before they existed.
        for key, usual in (("always_containers", False), ("verifier_network", "none")):
            if limits[key] == usual:
                del limits[key]
        described = json.dumps(limits | {"tools": recipe.prompt.tools}, sort_keys=True)
        self.identity = {
            "test_set": _digest(test),
            "reward": f"repair {hashlib.sha256(described.encode()).hexdigest()[:8]}",
        }
        self._checks = None if settings.checked else FirstUseChecks(checks_folder, described)
        self._by_wording = defaultdict(list)
        for number, task in enumerate(self.every):
            self._by_wording[" ".join(task.statement.split())].append(number)

    def __len__(self) -> int:
        return len(self.every)

    def open(self, task: int) -> shell.Shell:
        own = self.every[task]
        check = partial(self._checks.require_gradable, own) if self._checks else lambda: None
        return shell.Shell(own, self._recipe, check, is_test_task=task < self.n_test)

    def tasks_matching(self, first_observation: str) -> list[int]:
        return self._by_wording.get(" ".join(first_observation.split()), [])

    def without_twins(self, held_out: Sequence[int], candidates: Sequence[int]) -> list[int]:
        twins = {twin for task in held_out for twin in self.tasks_matching(self.every[task].statement)}
        return [task for task in candidates if task not in twins]


def read_repairs(paths: Sequence[Path], settings: RepairConfig, skip_bad: bool = False) -> list[RepairTask]:
    """Read the tasks of each path: a file of SWE-bench's instances, a Harbor task's folder, or a folder of such
    folders.
    """
    packages = find_packages(settings.packages, "repair.packages").paths
    tasks: list[RepairTask] = []
    with skipping(skip_bad) as skipped:
        for path in paths:
            if path.is_dir():
                folders = [path] if (path / "task.toml").exists() else [one.parent for one in path.glob("*/task.toml")]
                found: list[RepairTask] = []
                for folder in sorted(folders):
                    try:
                        found.append(read_harbor_task(folder, settings, packages))
                    except ValueError as error:
                        if skipped is None:
                            remedy = "Remove the task, or set skip_bad_records=true to leave out all such tasks"
                            raise UserError(f"{folder} cannot be graded: {error}. {remedy}.") from error
                        skipped.append(f"{folder}: {error}")
            else:
                read = partial(SweTask, beside=path.parent, settings=settings, packages=packages)
                found = list(read_records(path, read, skipped))
            if not found:
                raise UserError(f"{path} holds no tasks. Give a file of SWE-bench's instances, or Harbor's folders.")
            tasks += found
    if repeated := [name for name, count in Counter(task.name for task in tasks).items() if count > 1]:
        raise UserError(f"Two tasks are called {repeated[0]}. Rename or remove one.")
    return tasks


def _kept(tasks: list[RepairTask], reports: Sequence[Path]) -> list[RepairTask]:
    verdicts: dict[str, str] = {}
    for path in reports:
        if not isinstance(report := read_json(path), dict) or "kept" not in report:
            raise UserError(f"{path} is not what `spa-rl check-tasks --json` prints. Correct repair.checked.")
        verdicts |= {name: verdict for verdict in VERDICTS for name in report.get(verdict, ())}
    if unchecked := [task.name for task in tasks if task.name not in verdicts]:
        raise UserError(f"{unchecked[0]} is in no report of repair.checked. Run `spa-rl check-tasks` on its file.")
    if not (kept := [task for task in tasks if verdicts[task.name] == "kept"]):
        raise UserError(f"None of {len(tasks)} tasks, from {tasks[0].name} on, passed its check. Fix them first.")
    if len(kept) < len(tasks):
        warn(f"{len(tasks) - len(kept)} of {len(tasks)} tasks are broken or flaky, and are left out.")
    return kept


def _digest(tasks: Sequence[RepairTask]) -> str:
    return hashlib.sha256(" ".join(task.digest for task in tasks).encode()).hexdigest()[:16]
