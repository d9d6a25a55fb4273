"""Train, dev and test tasks. They share no id and no wording, and are the same in every process."""

from dataclasses import dataclass

from spa_rl.envs.protocol import TaskSet
from spa_rl.errors import UserError


@dataclass(frozen=True)
class Splits:
    test: list[int]
    dev: list[int]
    train: list[int]

    @classmethod
    def cut(cls, tasks: TaskSet, n_test: int, n_dev: int) -> "Splits":
        """Three ranges of ids. Two ids can ask for the same thing, so a later range loses such twins."""
        ids = range(len(tasks))
        test = list(ids[:n_test])
        dev = _unlike(test, ids[n_test : n_test + n_dev], tasks)
        train = _unlike(test + dev, ids[n_test + n_dev :], tasks)
        if not dev or not train:
            raise UserError(
                f"The shop has {len(tasks)} tasks, too few to hold out {n_test} for test and {n_dev} for dev. "
                "Lower shop.test_tasks and shop.dev_tasks, or use a larger shop."
            )
        return cls(test, dev, train)


def _unlike(held_out: list[int], candidates: range, tasks: TaskSet) -> list[int]:
    twins = {twin for task in held_out for twin in tasks.tasks_matching(tasks.open(task).reset())}
    return [task for task in candidates if task not in twins]
