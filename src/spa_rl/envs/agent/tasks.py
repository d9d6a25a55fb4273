"""The tasks of an agent program: rows with any columns. The test tasks are numbered first."""

import hashlib
import inspect
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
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
from spa_rl.envs.protocol import Step
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.envs.verifiable.choosing import require_fit, reward_of
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import ANSWER_COLUMNS, PROMPT_COLUMNS, Task, read_task
from spa_rl.envs.wording import PromptFinder, QuestionFinder, without_shared_instruction, words_of
from spa_rl.runtime import user_code
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest

Row = dict[str, Any]

_TRUTH_COLUMNS = (*ANSWER_COLUMNS, "reward_model", "extra_info")
_QUESTION_COLUMNS = (*PROMPT_COLUMNS, "instruction", "query", "problem_statement")
_ID_COLUMNS = ("id", "idx", "index", "uid", "task_id", "split")
_RESULT_FORM = 'Give {"reward": NUMBER}, or {"answer": TEXT} with tasks.rewards.'


class AgentSource(TaskSource):
    settings = (*TaskSource.settings, "tasks.check_overlap", "agent")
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

    def input_digests(self) -> dict[str, str | None]:
        return {"train": digest(*(file for path in self.recipe.tasks.train for file in files_in(path)))}

    def user_code(self) -> list[str]:
        agent = self.recipe.agent
        rewards = [rule.partition("=")[2] for rule in self.recipe.tasks.rewards]
        own = [agent.function] if agent.function else [f"{file}:main" for file in _files_named(agent.command, ".py")]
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
        questions = self.tasks.questions if self.recipe.tasks.check_overlap else None
        return (
            QuestionFinder({task: questions[task] for task in self.splits.test + self.splits.dev})
            if questions
            else None
        )


class AgentTasks:
    rules = ""
    waits = True
    stock_phrases = passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, recipe: Recipe) -> None:
        settings = self._settings = recipe.tasks
        self.agent = recipe.agent
        with skipping(recipe.skip_bad_records) as skipped:
            self._files = [self._read(path, skipped) for path in (*settings.test, *settings.train)]
        self._rows = [row for file in self._files for row in file]
        self._n_test = sum(map(len, self._files[: len(settings.test)]))
        self._grader = Grader([self._gradable(row) for row in self._rows], settings) if settings.rewards else None
        # Until some episode has called the model, one that does not is taken for a mistake in the set-up.
        self.has_been_called = False
        self.has_crashed = False
        if self.agent.function:
            os.environ.update(CLIENT_DEFAULTS | dict(os.environ) | without_proxy_for_loopback())
            _require_three_parameters(self.agent.function)
            program = user_code.fingerprint(self.agent.function)
        else:
            program = f"{self.agent.command}@{digest(*_files_named(self.agent.command, '.py', '.js', '.ts', '.sh'))}"
        self.identity = {
            "test_set": hashlib.sha256(json.dumps(self._rows[: self._n_test]).encode()).hexdigest()[:16],
            "environment": program,
            "reward": ", ".join(
                [*(self._grader.fingerprints if self._grader else ()), f"crash {self.agent.crash_reward:g}"]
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
        if fields.get("error"):
            raise OSError(f"The agent reported an error: {fields['error']}")
        problem = f"On task {task}, the agent gave {result!r:.200} as its result."
        if fields.get("reward") is None and "answer" in fields:
            if not self._grader:
                raise UserError(f"{problem} Say how to grade it, such as with tasks.rewards='*=maths'.")
            grade = self._grader.grade_answer(task, "" if fields["answer"] is None else str(fields["answer"]))
            step = Step("", reward=grade.reward, done=True, shortfalls=[grade.shortfall] if grade.shortfall else [])
        elif (reward := user_code.as_reward(fields.get("reward"))) is not None:
            step = Step("", reward=reward, done=True)
        else:
            where = " Write it as JSON to the file that SPA_RL_RESULT names." if self.agent.command else ""
            raise UserError(
                f"{problem} {_RESULT_FORM}{where}" + (f" Its output ends with:\n{output}" if output else "")
            )
        metrics = fields.get("metrics", {})
        if not isinstance(metrics, Mapping) or None in map(user_code.as_reward, metrics.values()):
            raise UserError(f"{problem} Its metrics must be a dict of finite numbers.")
        success = None if fields.get("success") is None else bool(fields["success"])
        return replace(step, success=success, metrics={str(name): float(value) for name, value in metrics.items()})

    def tasks_matching(self, first_observation: str) -> None:
        """The program writes the first message, so that does not tell which task it is about."""

    def splits(self) -> Splits:
        apart = self._without_twins if self._settings.check_overlap else lambda _, candidates: list(candidates)
        return Splits.sampling_dev(self, self._n_test, self._settings.dev_tasks, apart)

    @cached_property
    def questions(self) -> list[str] | None:
        """Each task's question, if one column holds a question that tells most of the tasks apart."""
        by_file = [[self._question_in(row) for row in file] for file in self._files]
        asked = [question for file in by_file for question in file]
        if not all(asked) or 2 * len(set(asked)) <= len(set(map(self._content_of, self._rows))):
            return None
        return [question for file in by_file for question in without_shared_instruction(file)]

    def _without_twins(self, held_out: Sequence[int], candidates: Sequence[int]) -> list[int]:
        if (questions := self.questions) is None:
            same = {self._content_of(self._rows[task]) for task in held_out}
            return [task for task in candidates if self._content_of(self._rows[task]) not in same]
        finder = QuestionFinder({task: questions[task] for task in held_out})
        prompts = PromptFinder({task: self._question_in(self._rows[task]) for task in held_out})

        def is_twin(task: int) -> bool:
            texts = questions[task], self._question_in(self._rows[task])
            return any(map(finder.asked_in, texts)) or bool(prompts.holding(questions[task]))

        return [task for task in candidates if not is_twin(task)]

    def _question_in(self, row: Row) -> str:
        columns = [self._settings.prompt_column] if self._settings.prompt_column else _QUESTION_COLUMNS
        asked = next((row[column] for column in columns if row.get(column)), "")
        if isinstance(asked, list) and isinstance(asked[-1], Mapping):
            asked = asked[-1].get("content")
        return asked if isinstance(asked, str) else ""

    def _content_of(self, row: Row) -> tuple[str, ...]:
        """Two rows that differ only in an id are one task, unless the id is all that the rows have."""
        content = {key: value for key, value in row.items() if key not in _ID_COLUMNS}
        return words_of(json.dumps(content if self._has_content else row, sort_keys=True, ensure_ascii=False))

    @cached_property
    def _has_content(self) -> bool:
        contents = [{key: value for key, value in row.items() if key not in _ID_COLUMNS} for row in self._rows]
        return 2 * len({json.dumps(content, sort_keys=True) for content in contents}) > len(contents)

    def _read(self, path: Path, skipped: list[str] | None) -> list[Row]:
        def as_row(value: Row) -> Row:
            row = json.loads(json.dumps(value, default=str))  # A table may hold dates, which JSON lacks.
            if self._settings.rewards:
                task = self._gradable(row)
                reward = reward_of(task.data_source, task.ability, self._settings.rewards)
                require_fit(task.reward_model.ground_truth, reward)
            return row

        if rows := list(read_records(path, as_row, skipped)):
            return rows
        raise UserError(f"{path} holds no tasks. Check the path.")

    def _shown(self, row: Row) -> Row:
        hidden = (*_TRUTH_COLUMNS, self._settings.answer_column) if self._settings.rewards else ()
        return {key: value for key, value in row.items() if key not in hidden}

    def _gradable(self, row: Row) -> Task:
        has_prompt = self._settings.prompt_column or row.keys() & set(PROMPT_COLUMNS)
        prompt = {} if has_prompt else {"prompt": self._question_in(row) or f"Task: {json.dumps(self._shown(row))}"}
        return read_task(row | prompt, self._settings)


def _files_named(command: str | None, *suffixes: str) -> list[Path]:
    """Return the scripts that a command names. `python -m mine` names mine.py or mine/__main__.py."""
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise UserError(f"Cannot read agent.command: {error}. Correct its quotes.") from error
    modules = [word.replace(".", "/") for flag, word in pairwise(words) if flag == "-m"]
    words += [name for module in modules for name in (f"{module}.py", f"{module}/__main__.py")]
    return [Path(word) for word in words if word.endswith(suffixes) and os.path.isfile(word)]  # noqa: PTH113


def _require_three_parameters(reference: str) -> None:
    try:
        inspect.signature(user_code.load(reference)).bind("task", "base_url", "api_key")
    except TypeError as error:
        raise UserError(
            f"agent.function is called as run(task, base_url, api_key), and {reference} cannot be."
        ) from error
