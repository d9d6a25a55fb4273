"""The tasks of an agent program: rows with any columns. The test tasks are numbered first."""

import hashlib
import inspect
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from spa_rl.config.recipe import Recipe
from spa_rl.data.episode import Episode
from spa_rl.data.experts import plain_dialogue
from spa_rl.data.records import files_in, read_records, skipping
from spa_rl.envs.agent.program import CLIENT_DEFAULTS, AgentRun, without_proxy_for_loopback
from spa_rl.envs.agent.rows import Row, SameTasks, as_json, question_in, without_truth
from spa_rl.envs.protocol import Step
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.envs.verifiable.choosing import require_fit, reward_of
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import PROMPT_COLUMNS, Task, read_task
from spa_rl.envs.wording import QuestionFinder
from spa_rl.runtime import user_code
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".cjs", ".ts", ".rb", ".go", ".jl")
_RESULT_FORM = 'Give {"reward": NUMBER}, or {"answer": TEXT} with tasks.rewards.'


class AgentSource(TaskSource):
    settings = (*TaskSource.settings, "tasks.check_overlap", "tasks.prompt_column", "agent.command", "agent.function")
    can_replay = False

    @property
    def title(self) -> str:
        return ", ".join(path.name for path in self.recipe.tasks.train)

    @cached_property
    def tasks(self) -> "AgentTasks":
        return AgentTasks(self.recipe)

    @cached_property
    def splits(self) -> Splits:
        return self.tasks.splits()

    def check(self) -> str:
        column = self.tasks.same.column
        compared = f"by their column {column}" if column else "as whole rows"
        return super().check() + (f", compared {compared}" if self.recipe.tasks.check_overlap else "")

    def input_digests(self) -> dict[str, str | None]:
        return {"train": digest(*(file for path in self.recipe.tasks.train for file in files_in(path)))}

    def user_code(self) -> list[str]:
        agent = self.recipe.agent
        rewards = [rule.partition("=")[2] for rule in self.recipe.tasks.rewards]
        own = (
            [agent.function]
            if agent.function
            else [f"{file}:main" for file in _scripts_of(agent.command) if file.suffix == ".py"]
        )
        return own + [name for name in rewards if ".py:" in name]

    def tasks_worded_like(self, episode: Episode) -> list[int] | None:
        if self._held_out is None:
            return None
        asked = [task for turn in episode.turns for task in self._held_out.asked_in(turn.observation)]
        return asked or None

    def read_experts(self, path: Path, skipped: list[str] | None) -> Iterator[Episode]:
        if self._held_out is None and self.recipe.tasks.check_overlap:
            # Only a task's number can then tell a test task from a training task.
            episodes = list(super().read_experts(path, skipped))
            if any(episode.task is None for episode in episodes):
                raise UserError(
                    f"The dialogues in {path} cannot be checked against the test tasks, since no column holds a "
                    "question. Name that column with tasks.prompt_column, or set tasks.check_overlap=false."
                )
            return iter(episodes)
        return super().read_experts(path, skipped)

    @cached_property
    def _held_out(self) -> QuestionFinder | None:
        same = self.tasks.same
        is_known = same.has_questions and self.recipe.tasks.check_overlap
        return same.finder(self.splits.test + self.splits.dev) if is_known else None


class AgentTasks:
    rules = ""
    waits = True
    stock_phrases = passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, recipe: Recipe) -> None:
        settings = self._settings = recipe.tasks
        self.agent = recipe.agent
        with skipping(recipe.skip_bad_records) as skipped:
            files = [self._read(path, skipped) for path in (*settings.test, *settings.train)]
        self._rows = [row for file in files for row in file]
        self.same = SameTasks(files, settings.prompt_column)
        self._n_test = sum(map(len, files[: len(settings.test)]))
        self._grader = Grader([self._gradable(row) for row in self._rows], settings) if settings.rewards else None
        # Until some episode has called the model, one that does not is taken for a mistake in the set-up.
        self.has_been_called = False
        self.has_crashed = False
        if self.agent.function:
            os.environ.update(CLIENT_DEFAULTS | dict(os.environ) | without_proxy_for_loopback())
            _require_three_parameters(self.agent.function)
            program = user_code.fingerprint(self.agent.function)
        else:
            scripts = _scripts_of(self.agent.command)
            program = f"{self.agent.command}@{digest(*scripts)}"
            if not scripts:
                warn("agent.command names no script that exists. So after a change to your agent, use a new --out.")
        self.identity = {
            "test_set": hashlib.sha256(json.dumps(self._rows[: self._n_test]).encode()).hexdigest()[:16],
            "environment": program,
            "reward": ", ".join(
                [*(self._grader.fingerprints if self._grader else ()), f"crash {self.agent.crash_reward or 0:g}"]
            ),
        }

    def __len__(self) -> int:
        return len(self._rows)

    def open(self, task: int) -> NoReturn:
        raise UserError("An agent program plays these tasks, so they cannot be opened as an environment.")

    def start_agent(self, task: int) -> AgentRun:
        return AgentRun(self.agent, self._shown(self._rows[task]), self._settings.step_seconds)

    def last_step(self, task: int, result: Any, output: str = "") -> Step:
        """Return the reward for what the agent gave as its result."""
        fields = result if isinstance(result, Mapping) else {"answer" if isinstance(result, str) else "reward": result}
        problem = f"On task {task}, the agent gave {result!r:.200} as its result."
        if self._grader and fields is not result and fields.get("reward") is not None:
            raise UserError(f"{problem} That could be an answer or a reward. {_RESULT_FORM}")
        if fields.get("reward") is None and "answer" in fields:
            if not self._grader:
                raise UserError(f"{problem} Say how to grade it, such as with tasks.rewards='*=maths'.")
            grade = self._grader.grade_answer(task, "" if fields["answer"] is None else str(fields["answer"]))
            step = Step(
                "",
                reward=grade.reward,
                done=True,
                shortfalls=[grade.shortfall] if grade.shortfall else [],
                metrics=grade.metrics,
            )
        elif (reward := user_code.as_reward(fields.get("reward"))) is not None:
            step = Step("", reward=reward, done=True)
        else:
            where = " Write it as JSON to the file that SPA_RL_RESULT names." if self.agent.command else ""
            raise UserError(
                f"{problem} {_RESULT_FORM}{where}" + (f" Its output ends with:\n{output}" if output else "")
            )
        given = fields.get("metrics") or {}
        if not isinstance(given, Mapping):
            raise UserError(f"{problem} Its metrics must be a dict of finite numbers.")
        metrics = {**step.metrics, **{str(name): value for name, value in given.items() if value is not None}}
        if None in map(user_code.as_reward, metrics.values()):
            raise UserError(f"{problem} Its metrics must be a dict of finite numbers.")
        if (success := fields.get("success")) not in (None, True, False):
            raise UserError(f"{problem} Its success must be true or false.")
        success = None if success is None else bool(success)
        return replace(step, success=success, metrics={name: float(value) for name, value in metrics.items()})

    def tasks_matching(self, first_observation: str) -> None:
        """The program writes the first message, so that does not tell which task it is about."""

    def splits(self) -> Splits:
        n_dev = self._settings.dev_tasks
        if not self._settings.check_overlap:
            return Splits.sampling_dev(self, self._n_test, n_dev, lambda _, candidates: list(candidates))
        self.same.require_mostly_distinct(self._n_test)
        return Splits.sampling_dev(self, self._n_test, n_dev, self.same.without_twins)

    def _read(self, path: Path, skipped: list[str] | None) -> list[Row]:
        def as_row(value: Row) -> Row:
            row = as_json(value)
            if self._settings.rewards:
                task = self._gradable(row)
                reward = reward_of(task.data_source, task.ability, self._settings.rewards)
                require_fit(task.reward_model.ground_truth, reward)
            return row

        if rows := list(read_records(path, as_row, skipped)):
            return rows
        raise UserError(f"{path} holds no tasks. Check the path.")

    def _shown(self, row: Row) -> Row:
        return without_truth(row, self._settings) if self._settings.rewards else row

    def _gradable(self, row: Row) -> Task:
        """Make a task that a reward can grade.

        A reward may ask for the prompt, which only the agent knows. The row's question stands in for it.
        """
        shown = self._shown(row)
        columns = [self._settings.prompt_column or "", *PROMPT_COLUMNS]
        asked = [question for column in columns if (question := question_in(shown.get(column)).strip())]
        prompt = [{"role": "user", "content": asked[0] if asked else json.dumps(shown)}]
        return read_task(row | {"prompt": prompt}, self._settings.model_copy(update={"prompt_column": "prompt"}))


def _scripts_of(command: str | None) -> list[Path]:
    """Return the scripts that a command names, and those that its shell scripts name."""
    try:
        scripts = _scripts_among(shlex.split(command or ""), [Path()])
    except ValueError as error:
        raise UserError(f"Cannot read agent.command: {error}. Correct its quotes.") from error
    for wrapper in [script for script in scripts if script.suffix == ".sh"]:
        words = re.findall(r"[\w./-]+", wrapper.read_text(errors="replace"))
        scripts += _scripts_among([*words, *(word.lstrip("/") for word in words)], [Path(), wrapper.parent])
    return list(dict.fromkeys(scripts))


def _scripts_among(words: list[str], folders: list[Path]) -> list[Path]:
    """`cd` adds a folder to look in, and `python -m mine` names mine.py or mine/__main__.py."""
    words = [word.rstrip(";") for word in words]
    folders = folders + [Path(word).expanduser() for before, word in pairwise(words) if before == "cd"]
    modules = [word.replace(".", "/") for before, word in pairwise(words) if before == "-m"]
    words += [name for module in modules for name in (f"{module}.py", f"{module}/__main__.py")]
    named = [folder / Path(word).expanduser() for word in words if word.endswith(_SCRIPTS) for folder in folders]
    return [path for path in named if path.is_file()]


def _require_three_parameters(reference: str) -> None:
    try:
        inspect.signature(user_code.load(reference)).bind("task", "base_url", "api_key")
    except TypeError as error:
        raise UserError(
            f"agent.function is called as run(task, base_url, api_key), and {reference} does not take those arguments."
        ) from error
