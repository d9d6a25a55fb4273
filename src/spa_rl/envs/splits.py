"""Train, dev and test tasks. They share no id and no wording, and are the same in every process."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spa_rl.data.dialogues import task_number
from spa_rl.envs.protocol import TaskSet
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json

# Takes held-out tasks and candidates, and returns the candidates that are the same as none of the held-out ones.
WithoutTwins = Callable[[Sequence[int], Sequence[int]], list[int]]


@dataclass(frozen=True)
class Splits:
    test: list[int]
    dev: list[int]
    train: list[int]
    # Would-be training tasks that are test tasks, or have the wording of a dev or test task.
    n_left_out: int
    # Where whole products are held out: all their tasks. No demonstration may be about one of these.
    withheld: frozenset[int] = frozenset()

    @classmethod
    def cut(
        cls,
        tasks: TaskSet,
        test: Sequence[int],
        n_dev: int,
        train: Sequence[int] | None = None,
        apart: WithoutTwins | None = None,
    ) -> "Splits":
        """Dev is the first ids that neither list names. With no list for it, training takes the rest."""
        apart = apart or partial(without_twins, tasks=tasks)
        named = {*test, *(train or ())}
        rest = [task for task in range(len(tasks)) if task not in named]
        dev = apart(test, rest[:n_dev])
        candidates = rest[n_dev:] if train is None else train
        kept = apart([*test, *dev], candidates)
        if not dev or not kept:
            raise UserError(
                f"There are {len(tasks)} tasks, too few to hold out {len(test)} for test and {n_dev} for dev. "
                "Lower test_tasks or dev_tasks, under [shop] or [tasks], or bring more tasks."
            )
        return cls(list(test), dev, kept, len(candidates) - len(kept))

    @classmethod
    def sampling_dev(cls, tasks: TaskSet, n_test: int, n_dev: int, apart: WithoutTwins | None = None) -> "Splits":
        """Split the tasks.

        The first tasks are for test. Dev is a fixed sample of the others, so that it has every source.
        """
        others = range(n_test, len(tasks))
        if len(others) <= n_dev:
            raise UserError(
                f"There are {len(others)} training tasks, too few to hold out {n_dev} for dev. "
                "Lower tasks.dev_tasks, or bring more tasks."
            )
        dev = set(random.Random(0).sample(others, n_dev))
        splits = cls.cut(tasks, range(n_test), n_dev, [task for task in others if task not in dev], apart)
        if splits.n_left_out:
            warn(f"{splits.n_left_out} training tasks ask the same as a test or dev task, and are left out.")
        return splits


def read_ids(path: Path, n_tasks: int | None = None) -> list[int]:
    given = read_json(path)
    ids = [task for entry in given if (task := task_number(entry)) is not None] if isinstance(given, list) else []
    if not ids or len(ids) < len(given):
        raise UserError(f"{path} must hold a JSON list of task ids, such as [17, 4].")
    if repeated := [task for task, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{path} lists task {repeated[0]} more than once. Remove the repeats.")
    if n_tasks is not None and max(ids) >= n_tasks:
        raise UserError(f"{path} lists task {max(ids)}, but the shop has {n_tasks}. Use the shop that it was made for.")
    return ids


def without_twins(held_out: Sequence[int], candidates: Sequence[int], tasks: TaskSet) -> list[int]:
    """The candidates that are worded like no held-out task. Two ids can ask for the same thing."""
    twins = set(held_out)
    for task in held_out:
        with closing(tasks.open(task)) as env:
            twins.update(tasks.tasks_matching(env.reset()) or ())
    return [task for task in candidates if task not in twins]
