"""The published ways of splitting WebShop's tasks. Scores from different protocols are not comparable."""

from dataclasses import dataclass

from spa_rl.config.tasks import ShopConfig
from spa_rl.envs.protocol import TaskSet
from spa_rl.envs.splits import Splits, read_ids
from spa_rl.envs.webshop.goals import GoalKind
from spa_rl.envs.webshop.storefront import About
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError


@dataclass(frozen=True)
class _Published:
    goals: GoalKind
    n_tasks: int
    # None where the protocol has no dev set, and one is taken from its training tasks.
    n_dev: int | None


_PUBLISHED = {"original": _Published("human", 12_087, 1000), "1k": _Published("synthetic", 6_910, None)}


def cut_splits(settings: ShopConfig, tasks: TaskSet, about: About) -> Splits:
    n_dev = settings.dev_tasks
    name = settings.protocol_name
    if published := _PUBLISHED.get(name):
        if about.goals != published.goals:
            raise UserError(
                f"The {name} protocol has {published.goals} goals, and this shop has {about.goals} ones. "
                f"Import it with --goals {published.goals}, or change shop.protocol."
            )
        if about.n_tasks != published.n_tasks:
            warn(
                f"The {name} protocol has {published.n_tasks} tasks, and this shop has {about.n_tasks}. "
                "Its scores cannot be set beside published ones."
            )
        n_dev = published.n_dev or n_dev
    n_tasks = len(tasks)
    test = read_ids(settings.test_ids, n_tasks) if settings.test_ids else range(min(settings.test_tasks, n_tasks))
    train = read_ids(settings.train_ids, n_tasks) if settings.train_ids else None
    if shared := sorted(set(test).intersection(train or ())):
        warn(f"{len(shared)} ids of {settings.train_ids} are test tasks too, and are left out of training: {shared}")
    return Splits.cut(tasks, test, n_dev, train)
