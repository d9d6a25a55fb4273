"""Which reward a task has, by its `data_source`, and what that gives a reply."""

import inspect
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pydantic import ValidationError

from spa_rl.config import TaskSettings
from spa_rl.envs import user_code
from spa_rl.envs.verifiable import maths, programs
from spa_rl.envs.verifiable.sandbox import require_sandbox
from spa_rl.envs.verifiable.task_files import Task
from spa_rl.errors import UserError, describe_invalid

_USUAL = [f"{pattern}=maths" for pattern in ("*gsm8k*", "*math*", "aime*", "amc*", "numina*")]
_USUAL += [f"{pattern}=code" for pattern in ("*code*", "*humaneval*", "*mbpp*", "apps", "taco")]
_BY_ABILITY = {"math": "maths", "maths": "maths", "code": "code", "coding": "code"}


class Grade(NamedTuple):
    reward: float
    # What was read from the reply. None is a format error.
    answer: str | None
    shortfall: str | None = None


class Grader:
    def __init__(self, tasks: Sequence[Task], settings: TaskSettings) -> None:
        """It finds now what would stop the grading of any of the tasks."""
        self._tasks, self._settings, self._comparer = tasks, settings, maths.Comparer()
        self._names = [self._choose(task) for task in tasks]
        self._functions = {name: user_code.load(name) for name in set(self._names) - {"maths", "code"}}
        for number, (task, name) in enumerate(zip(tasks, self._names, strict=True)):
            truth = task.reward_model.ground_truth
            try:
                if name == "code":
                    programs.Tests.of(truth)
                elif name == "maths" and not (isinstance(truth, str | int | float) and str(truth).strip()):
                    raise ValueError("a maths answer must be text or a number")
            except ValueError as error:
                reason = describe_invalid(error) if isinstance(error, ValidationError) else error
                raise UserError(f"The ground_truth of {self._describe(number)} is unfit: {reason}.") from error
        if "code" in self._names:
            require_sandbox(settings)

    @property
    def runs_code(self) -> bool:
        return "code" in self._names

    @property
    def fingerprints(self) -> list[str]:
        names = set(self._names)
        return sorted(user_code.fingerprint(name) if name in self._functions else name for name in names)

    def grade(self, number: int, reply: str) -> Grade:
        """A failure of the sandbox is an `OSError`."""
        name, truth = self._names[number], self._tasks[number].reward_model.ground_truth
        if name in self._functions:
            return Grade(self._call(name, number, reply), reply)
        answer = maths.find_answer(reply) if name == "maths" else programs.find_code(reply)
        if answer is None:
            return Grade(self._settings.format_reward, None)
        if name == "code":
            failure = programs.first_failure(answer, programs.Tests.of(truth), self._settings)
        else:
            equal = self._comparer.equal(answer, maths.find_answer(str(truth)) or str(truth))
            failure = None if equal else "wrong answer"
        return Grade(float(failure is None), answer, failure)

    def _choose(self, task: Task) -> str:
        for rule in (*self._settings.rewards, *_USUAL):
            pattern, _, name = rule.partition("=")
            if fnmatchcase(task.data_source.lower(), pattern.lower()):
                return name
        if known := _BY_ABILITY.get((task.ability or "").lower()):
            return known
        raise UserError(
            f"No reward is known for the data_source {task.data_source}. "
            f"Set tasks.rewards={task.data_source}=maths, or =code, or =file.py:name."
        )

    def _call(self, name: str, number: int, reply: str) -> float:
        task, function = self._tasks[number], self._functions[name]
        truth = task.reward_model.ground_truth
        known = {"data_source": task.data_source, "solution_str": reply, "ground_truth": truth}
        known |= {"extra_info": task.extra_info, "reply": reply}
        known |= {"reward_input": {"response": reply, "ground_truth": truth}}
        try:
            result: Any = function(
                **{key: known[key] for key in inspect.signature(function).parameters if key in known}
            )
        except Exception as error:
            where = f"{self._describe(number)}, at {user_code.place_of(error)}"
            raise UserError(f"The reward {name} raised {error!r} on {where}.") from error
        given = result.get("score", result.get("overall")) if isinstance(result, Mapping) else result
        if (reward := user_code.as_reward(given)) is None:
            raise UserError(f"The reward {name} returned {result!r:.80} on {self._describe(number)}. Return a number.")
        return reward

    def _describe(self, number: int) -> str:
        task = self._tasks[number]
        return f"task {number} ({task.data_source}: {task.prompt[-1].content[:60]!r})"
