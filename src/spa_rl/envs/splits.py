"""Train, dev and test tasks: three ranges of ids, so they cannot overlap or vary by process."""

from dataclasses import dataclass

from spa_rl.errors import UserError


@dataclass(frozen=True)
class Splits:
    test: range
    dev: range
    train: range

    @classmethod
    def cut(cls, n_tasks: int, n_test: int, n_dev: int) -> "Splits":
        held_out = n_test + n_dev
        if held_out >= n_tasks:
            raise UserError(
                f"The shop has {n_tasks} tasks, so {n_test} for test and {n_dev} for dev leave none to "
                "train on. Lower shop.test_tasks and shop.dev_tasks, or use a larger shop."
            )
        return cls(test=range(n_test), dev=range(n_test, held_out), train=range(held_out, n_tasks))
