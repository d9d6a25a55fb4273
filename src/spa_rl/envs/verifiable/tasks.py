"""Task files as a task set. The test tasks are numbered first."""

import hashlib
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from spa_rl.config.tasks import TaskConfig
from spa_rl.data.episode import Episode
from spa_rl.data.experts import plain_dialogue
from spa_rl.data.images import Content, Image, images_in
from spa_rl.data.records import files_in
from spa_rl.envs import grounding
from spa_rl.envs.protocol import Step
from spa_rl.envs.source import TaskSource
from spa_rl.envs.splits import Splits
from spa_rl.envs.verifiable.grading import Grader
from spa_rl.envs.verifiable.task_files import Task, bare_question, read_tasks
from spa_rl.runtime.files import digest

_SAMPLED = 32


class TaskFiles(TaskSource):
    @property
    def title(self) -> str:
        return ", ".join(path.name for path in self.recipe.tasks.train)

    @cached_property
    def tasks(self) -> "VerifiableTasks":
        return VerifiableTasks(self.recipe.tasks, self.recipe.skip_bad_records)

    @cached_property
    def splits(self) -> Splits:
        return self.tasks.splits()

    def input_digests(self) -> dict[str, str | None]:
        digests: dict[str, str | None] = {
            "train": digest(*(file for path in self.recipe.tasks.train for file in files_in(path)))
        }
        if hashes := "".join(image.hash for own in self.tasks.images for image in own):
            digests["images"] = hashlib.sha256(hashes.encode()).hexdigest()[:16]
        return digests

    def user_code(self) -> list[str]:
        """A reward that no task uses is never opened, and need not exist."""
        named = [rule.partition("=")[2] for rule in self.recipe.tasks.rewards]
        return [name for name in named if ".py:" in name and Path(name.rpartition(":")[0]).is_file()]

    def sample_images(self) -> list[list[Image]]:
        every = self.tasks.images
        # The first with the most images is always among them.
        return [max(every, key=len), *every[:: len(every) // _SAMPLED + 1]] if any(every) else []

    def tasks_worded_like(self, episode: Episode) -> list[int]:
        """A task's question may follow worked examples."""
        return [task for turn in episode.turns for task in self.tasks.tasks_matching(turn.observation)]


class VerifiableTasks:
    rules = ""
    stock_phrases = passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, settings: TaskConfig, skip_bad: bool) -> None:
        test = read_tasks(settings.test, skip_bad, settings)
        self._tasks = test + read_tasks(settings.train, skip_bad, settings)
        self._n_test = len(test)
        self._n_dev = settings.dev_tasks
        self._grader = Grader(self._tasks, settings)
        self.waits = self._grader.runs_code
        self._by_wording = defaultdict(list)
        for number, task in enumerate(self._tasks):
            self._by_wording[_wording(task.prompt[-1].content)].append(number)
        asked = [(task.data_source, task.prompt, task.reward_model.ground_truth) for task in test]
        # A key at its default adds nothing, so that runs from before it still resume.
        packages = [f"packages {' '.join(sorted(settings.packages))}"] if settings.packages else []
        self.identity = {
            "test_set": hashlib.sha256(repr(asked).encode()).hexdigest()[:16],
            "reward": ", ".join([*self._grader.fingerprints, f"format error {settings.format_reward:g}", *packages]),
        } | settings.model_dump(include={"prompt_column", "answer_column"}, exclude_none=True)

    def __len__(self) -> int:
        return len(self._tasks)

    @cached_property
    def images(self) -> list[list[Image]]:
        return [images_in([said.content for said in task.prompt], task.shown_images) for task in self._tasks]

    def open(self, task: int) -> "_Question":
        return _Question(self._grader, task, self._tasks[task])

    def tasks_matching(self, first_observation: str) -> list[int]:
        return self._by_wording.get(_wording(first_observation), [])

    def splits(self) -> Splits:
        return Splits.sampling_dev(self, self._n_test, self._n_dev)


class _Question:
    state = "asked"

    def __init__(self, grader: Grader, number: int, task: Task) -> None:
        self._grader = grader
        self._number = number
        self.source = task.data_source
        *self.preamble, self._question = task.prompt
        self._images = task.shown_images

    def reset(self) -> str:
        return Content(self._question.content, self._images)

    def step(self, reply: str) -> Step:
        grade = self._grader.grade(self._number, reply)
        check = grounding.unparseable(None) if grade.answer is None else grounding.well_formed(grade.answer)
        return Step("", check, grade.reward, True, [grade.shortfall] if grade.shortfall else [])

    def close(self) -> None:
        """It holds nothing but memory."""


def _wording(question: str) -> str:
    return " ".join(bare_question(question).split())
