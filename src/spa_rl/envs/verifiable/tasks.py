"""Task files as a task set. The test tasks are numbered first."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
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
from spa_rl.envs.verifiable.choosing import JUDGE, ONLY_THE_JUDGE
from spa_rl.envs.verifiable.grading import Grade, Grader
from spa_rl.envs.verifiable.task_files import Task, bare_question, read_tasks
from spa_rl.envs.wording import PromptFinder, QuestionFinder, without_shared_instruction
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import digest

_SAMPLED = 32


class TaskFiles(TaskSource):
    @property
    def title(self) -> str:
        return ", ".join(path.name for path in self.recipe.tasks.train)

    @cached_property
    def tasks(self) -> "VerifiableTasks":
        settings = self.recipe.tasks
        if self.recipe.judge.gives_the_whole_reward and not settings.rewards:
            settings = settings.model_copy(update={"rewards": ONLY_THE_JUDGE})
        elif not self.recipe.judge.url and any(rule.endswith(f"={JUDGE}") for rule in settings.rewards):
            raise UserError("tasks.rewards names the judge. Set judge.url, judge.model and judge.rubric.")
        return VerifiableTasks(settings, self.recipe.skip_bad_records)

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
        """Find the tasks that a recorded episode could belong to. A task's question may follow worked examples."""
        texts = [turn.observation for turn in episode.turns]
        asked = [task for text in texts for task in self.tasks.tasks_matching(text) + self._held_out.asked_in(text)]
        return asked + self._held_out_prompts.holding(texts[0])

    @cached_property
    def _held_out(self) -> QuestionFinder:
        return self.tasks.finder([*self.splits.test, *self.splits.dev])

    @cached_property
    def _held_out_prompts(self) -> PromptFinder:
        return self.tasks.prompt_finder([*self.splits.test, *self.splits.dev])


class VerifiableTasks:
    rules = ""
    stock_phrases = passage_patterns = ()
    read_dialogue = staticmethod(plain_dialogue)

    def __init__(self, settings: TaskConfig, skip_bad: bool) -> None:
        files = [read_tasks([path], skip_bad, settings) for path in (*settings.test, *settings.train)]
        test = [task for file in files[: len(settings.test)] for task in file]
        self._tasks = [task for file in files for task in file]
        self._questions = [question for file in files for question in _questions_in(file)]
        self._n_test = len(test)
        self._settings = settings
        self._grader = Grader(self._tasks, settings)
        self.waits = self._grader.runs_code
        self._by_wording = defaultdict(list)
        for number, task in enumerate(self._tasks):
            for wording in {_wording(task.prompt[-1].content), _wording(self._questions[number])}:
                self._by_wording[wording].append(number)
        asked = [(task.data_source, task.prompt, task.reward_model.ground_truth) for task in test]
        packages = [f"packages {' '.join(sorted(settings.packages))}"] if settings.packages else []
        self.identity = {
            "test_set": hashlib.sha256(repr(asked).encode()).hexdigest()[:16],
            "reward": ", ".join([*self._grader.fingerprints, f"format error {settings.format_reward:g}", *packages]),
        } | settings.model_dump(include={"prompt_column", "answer_column"}, exclude_none=True)
        if settings.group_rewards:
            self.identity["reward"] += ", in groups"

    def __len__(self) -> int:
        return len(self._tasks)

    @cached_property
    def images(self) -> list[list[Image]]:
        return [images_in([said.content for said in task.prompt], task.shown_images) for task in self._tasks]

    def open(self, task: int) -> "_Question":
        return _Question(self._grader, task, self._tasks[task], bool(self.grades_later(task)))

    def grades_later(self, task: int) -> str | None:
        if not self._grader.has_own_reward(task):
            return None
        if self._settings.group_rewards:
            return "groups"
        return "singly" if self._settings.reward_concurrency > 1 else None

    def grade_replies(self, task: int, replies: Sequence[str]) -> list[Step]:
        if self._settings.group_rewards:
            return list(map(_step_for, self._grader.grade_together(task, replies)))
        return [_step_for(self._grader.grade(task, reply)) for reply in replies]

    def tasks_matching(self, first_observation: str) -> list[int]:
        return self._by_wording.get(_wording(first_observation), [])

    def splits(self) -> Splits:
        return Splits.sampling_dev(self, self._n_test, self._settings.dev_tasks, self._without_twins)

    def finder(self, tasks: Sequence[int]) -> QuestionFinder:
        return QuestionFinder({task: self._questions[task] for task in tasks})

    def prompt_finder(self, tasks: Sequence[int]) -> PromptFinder:
        return PromptFinder({task: self._tasks[task].prompt[-1].content for task in tasks})

    def _without_twins(self, held_out: Sequence[int], candidates: Sequence[int]) -> list[int]:
        finder, prompts = self.finder(held_out), self.prompt_finder(held_out)
        same = {twin for task in held_out for twin in self.tasks_matching(self._tasks[task].prompt[-1].content)}

        def asks_a_held_out_question(task: int) -> bool:
            # What was taken for an instruction may be a sentence that all the questions have.
            question, prompt = self._questions[task], self._tasks[task].prompt[-1].content
            return bool(finder.asked_in(question) or finder.asked_in(prompt) or prompts.holding(question))

        return [task for task in candidates if task not in same and not asks_a_held_out_question(task)]


class _Question:
    state = "asked"

    def __init__(self, grader: Grader, number: int, task: Task, is_graded_later: bool) -> None:
        self._is_graded_later = is_graded_later
        self.hint = grader.hint_for(number)
        self._grader = grader
        self._number = number
        self.source = task.data_source
        *self.preamble, self._question = task.prompt
        self._images = task.shown_images

    def reset(self) -> str:
        self._grader.require_gradable(self._number)
        return Content(self._question.content, self._images)

    def step(self, reply: str) -> Step:
        return _step_for(Grade(0.0, reply) if self._is_graded_later else self._grader.grade(self._number, reply))

    def close(self) -> None:
        """Do nothing, since this environment holds only memory."""


def _step_for(grade: Grade) -> Step:
    check = grounding.unparseable(None) if grade.answer is None else grounding.well_formed(grade.answer)
    return Step("", check, grade.reward, True, [grade.shortfall] if grade.shortfall else [], metrics=grade.metrics)


def _questions_in(file: list[Task]) -> list[str]:
    """Return each task's question, without the instruction that its data set adds to every question."""
    by_source = defaultdict(list)
    for number, task in enumerate(file):
        by_source[task.data_source].append(number)
    questions: dict[int, str] = {}
    for numbers in by_source.values():
        prompts = [bare_question(file[number].prompt[-1].content) for number in numbers]
        questions |= dict(zip(numbers, without_shared_instruction(prompts), strict=True))
    for number, task in enumerate(file):
        # verl keeps the bare question. Beside an image, the same words may ask something else.
        declared = task.extra_info.get("question") if isinstance(task.extra_info, dict) else None
        if isinstance(declared, str) and declared and declared in task.prompt[-1].content and not task.shown_images:
            questions[number] = declared
    return [questions[number] for number in range(len(file))]


def _wording(question: str) -> str:
    return " ".join(bare_question(question).split())
