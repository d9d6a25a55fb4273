"""Grading a reply with its task's reward, and saying why it earned that."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from spa_rl.config.tasks import TaskConfig
from spa_rl.envs.replies import Reply
from spa_rl.envs.verifiable.choosing import JUDGE, maths_truth, no_reward_for, reward_of
from spa_rl.envs.verifiable.code.cases import Tests
from spa_rl.envs.verifiable.code.finding import find_code
from spa_rl.envs.verifiable.code.programs import Tester
from spa_rl.envs.verifiable.code.sandbox import Failed
from spa_rl.envs.verifiable.maths.comparing import Comparer
from spa_rl.envs.verifiable.maths.finding import find_answer
from spa_rl.envs.verifiable.maths.restating import restates
from spa_rl.envs.verifiable.own_rewards import OwnReward
from spa_rl.envs.verifiable.task_files import Task
from spa_rl.runtime import user_code
from spa_rl.runtime.errors import UserError

_PROSE = re.compile(r"(?:\b[A-Za-z]{2,}[,.]? ){4}")
# Up to this share of the tasks may have a passage for a truth. Their episodes are counted as harness errors.
_MOST_PASSAGES = 0.1


class Grade(NamedTuple):
    reward: float
    # What was read from the reply. None is a format error.
    answer: str | None
    # One of a few causes, by which a report counts, and then the particulars.
    shortfall: str | None = None
    detail: str = ""
    metrics: Mapping[str, float] = MappingProxyType({})


class Grader:
    def __init__(self, tasks: Sequence[Task], settings: TaskConfig) -> None:
        """Check now for anything that would stop the grading of a task. `read_tasks` has checked the ground truths."""
        self._tasks = tasks
        self._settings = settings
        self._comparer = Comparer()
        self._names = [self._choose(task) for task in tasks]
        self._own = {name: OwnReward(name, settings) for name in set(self._names) - {"maths", "code", JUDGE}}
        self._passages: set[int] = set()
        needs_pytest = False
        for number, (task, name) in enumerate(zip(tasks, self._names, strict=True)):
            truth = task.reward_model.ground_truth
            if name == "code":
                needs_pytest = needs_pytest or ("pytest" in str(truth) and Tests.of(truth).needs_pytest)
            elif name in self._own:
                self._own[name].check(task, self._describe(number))
            elif name == "maths" and len(str(truth)) > 60 and _PROSE.search(maths_truth(truth)):
                self._passages.add(number)
        if len(self._passages) > _MOST_PASSAGES * len(tasks):
            raise UserError(
                f"{len(self._passages)} of {len(tasks)} tasks cannot be graded. {self._passage(min(self._passages))} "
                "Name the column of final answers with tasks.answer_column, or a reward of your own with tasks.rewards."
            )
        if self.runs_code:
            self._tester = Tester(settings, needs_pytest)

    @property
    def runs_code(self) -> bool:
        return "code" in self._names

    @property
    def fingerprints(self) -> list[str]:
        return sorted(user_code.fingerprint(name) if name in self._own else name for name in set(self._names))

    def require_gradable(self, number: int) -> None:
        if number in self._passages:
            raise OSError(self._passage(number))

    def _passage(self, number: int) -> str:
        return f"The truth of {self._describe(number)} is a passage, with no \\boxed{{}} or #### to mark its answer."

    def grade(self, number: int, reply: str) -> Grade:
        """Grade a reply, from any thread. A failure of the sandbox or of a checker raises `OSError`."""
        self.require_gradable(number)
        name = self._names[number]
        if name in self._own:
            return self.grade_together(number, [reply])[0]
        if name == JUDGE:
            return Grade(0.0, reply)  # The judge scores the episode when it has ended.
        return self._maths(number, reply) if name == "maths" else self._code(number, reply)

    def has_own_reward(self, number: int) -> bool:
        return self._names[number] in self._own

    def grade_together(self, number: int, replies: Sequence[str]) -> list[Grade]:
        """Grade several replies to one task, in one call of the user's function."""
        name = self._names[number]
        scores = self._own[name].score(self._tasks[number], replies, self._describe(number))
        return [
            Grade(score.reward, reply, detail=f"{name} returned {score.returned}", metrics=score.metrics)
            for reply, score in zip(replies, scores, strict=True)
        ]

    def hint_for(self, number: int) -> str | None:
        """Return the task's column `hint`, or else its answer. A program's tests are no hint."""
        task = self._tasks[number]
        truth = None if self._names[number] == "code" else task.reward_model.ground_truth
        return next((text for text in (task.columns.get("hint"), truth) if text and isinstance(text, str)), None)

    def grade_answer(self, number: int, answer: str) -> Grade:
        """Grade what an agent program gives as its answer. That may be bare, with no box or code fence around it."""
        name = self._names[number]
        if name == "maths" and answer.strip() and find_answer(answer) is None:
            answer = f"\\boxed{{{answer.strip()}}}"
        elif name == "code" and "```" not in answer:
            answer = f"```python\n{answer}\n```"
        return self.grade(number, Reply(answer, [0] * len(answer.split())))

    def _maths(self, number: int, reply: str) -> Grade:
        if (answer := find_answer(reply)) is None:
            return self._format_error(reply, "closed \\boxed{}, #### line, Answer: line or <answer>")
        truth = maths_truth(self._tasks[number].reward_model.ground_truth)
        if restates(answer, truth, self._tasks[number].prompt[-1].content):
            return Grade(0.0, answer, "wrong answer", f"`{answer:.80}` is not worked out")
        try:
            if self._comparer.equal(answer, truth):
                return Grade(1.0, answer)
        except TimeoutError:
            return Grade(0.0, answer, "time limit", f"`{answer:.80}` is too costly to compare with `{truth:.80}`")
        return Grade(0.0, answer, "wrong answer", f"it says `{answer:.80}`, and not `{truth:.80}`")

    def _code(self, number: int, reply: str) -> Grade:
        tests = Tests.of(self._tasks[number].reward_model.ground_truth)
        if (code := find_code(reply, tests.function)) is None:
            return self._format_error(reply, "closed block of Python")
        try:
            self._tester.test(code, tests, self._tasks[number])
        except Failed as failure:
            detail = failure.detail + ". tasks.packages can allow a package" * ("ModuleNotFound" in failure.detail)
            if failure.shortfall == "faulty checker":
                raise OSError(f"The checker of {self._describe(number)} is faulty: {detail}") from failure
            return Grade(0.0, code, failure.shortfall, detail)
        return Grade(1.0, code)

    def _format_error(self, reply: str, missing: str) -> Grade:
        unclosed = "<think>" in reply.rpartition("</think>")[2]
        detail = "its think block is not closed" if unclosed else f"it has no {missing}"
        return Grade(self._settings.format_reward, None, detail=detail)

    def _choose(self, task: Task) -> str:
        if not (name := reward_of(task.data_source, task.ability, self._settings.rewards)):
            raise UserError(no_reward_for(task.data_source))
        return name

    def _describe(self, number: int) -> str:
        task = self._tasks[number]
        return f"task {number} ({task.data_source}: {task.prompt[-1].content[:60]!r})"
