"""Finding equal tasks in a user's environment, so that no test task is trained on under another number."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from typing import Any

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from spa_rl.data.episode import Episode, Turn
from spa_rl.envs.splits import Splits
from spa_rl.envs.wording import QuestionFinder, words_of
from spa_rl.runtime.console import track, warn
from spa_rl.runtime.errors import UserError

# Openings that leave less than this share of the training tasks hide what makes the tasks differ.
_LEAST_LEFT = 0.2
_MOST_TASKS = 200_000
_AT_ONCE = 4
_SKIP = "If no two numbers can be the same task, set tasks.check_overlap=false."


class Overlap:
    """Finds equal tasks by resetting each task once.

    Tasks are equal if their `task_key` is or, with no key, their first observation.
    """

    def __init__(self, tasks: Any, name: str) -> None:
        self._tasks = tasks
        self._name = name
        if len(tasks) > _MOST_TASKS:
            raise UserError(
                f"{name} has {len(tasks):,} tasks, and we compare at most {_MOST_TASKS:,}. Lower n_tasks. {_SKIP}"
            )
        self._openings, keys = zip(*self._reset_all(), strict=True)
        self._has_keys = None not in keys
        self._keys = keys if self._has_keys else self._openings
        self._by_opening = defaultdict(list)
        for task, opening in enumerate(self._openings):
            self._by_opening[words_of(opening)].append(task)

    def cut(self, test: Sequence[int], n_dev: int) -> Splits:
        candidates = range(len(test) + n_dev, len(self._tasks))
        n_left = len(self._without_twins(range(min(candidates.start, len(self._tasks))), candidates))
        if not self._has_keys and n_left < _LEAST_LEFT * len(candidates):
            raise UserError(
                f"{len(candidates) - n_left} of the {len(candidates)} training tasks of {self._name} open exactly as a "
                "test or dev task does. If tasks differ in something that they hide, say so in the constructor, with a "
                f"line such as `self.task_key = (self.level, self.secret)`. {_SKIP}"
            )
        splits = Splits.cut(self._tasks, test, n_dev, apart=self._without_twins)
        if splits.n_left_out:
            warn(f"{splits.n_left_out} training tasks are the same as a test or dev task, and are left out.")
        self._held_out = {*splits.test, *splits.dev}
        self._finder = QuestionFinder({task: self._openings[task] for task in self._held_out})
        return splits

    def tasks_like(self, episode: Episode) -> list[int]:
        """The tasks that a recorded dialogue may be about. Call `cut` first."""
        opening = episode.turns[0].observation
        alike = self._by_opening.get(words_of(opening), [])
        held_out = self._finder.asked_in(opening)
        if not self._has_keys:
            return alike + held_out
        if episode.task in alike:
            return [task for task in alike if self._keys[task] == self._keys[episode.task]]
        # The opening does not tell which task this is, so the dialogue is played in each held-out one.
        for task in held_out:
            if self._goes_as_recorded(task, episode.turns):
                return [task]
        return [task for task in alike if task not in self._held_out]

    def _without_twins(self, held_out: Sequence[int], candidates: Sequence[int]) -> list[int]:
        taken = {self._keys[task] for task in held_out}
        return [task for task in candidates if self._keys[task] not in taken]

    def _reset_all(self) -> list[tuple[str, str | None]]:
        numbers = range(len(self._tasks))
        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            resets = threads.map(self._reset, numbers) if self._tasks.waits else map(self._reset, numbers)
            return list(track(resets, "comparing the tasks (tasks.check_overlap)", len(numbers)))
        except OSError as error:
            raise UserError(
                f"{self._name} failed three times while its tasks were compared: {error!r}. Fix that. {_SKIP}"
            ) from error
        finally:
            threads.shutdown(cancel_futures=True)

    @retry(retry=retry_if_exception_type(OSError), stop=stop_after_attempt(3), reraise=True)
    def _reset(self, task: int) -> tuple[str, str | None]:
        with closing(self._tasks.open(task)) as env:
            return str(env.reset()), env.task_key

    def _goes_as_recorded(self, task: int, turns: Sequence[Turn]) -> bool:
        with closing(self._tasks.open(task)) as env:
            env.reset()
            for turn, following in pairwise(turns):
                step = env.step(turn.reply)
                if step.done or words_of(step.observation) != words_of(following.observation):
                    return False
        return True
