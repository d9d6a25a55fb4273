"""The ways of splitting WebShop's tasks. Scores from different protocols are not comparable."""

import random
from collections import defaultdict
from dataclasses import dataclass

from spa_rl.config.layers import PROTOCOL_TURNS
from spa_rl.config.recipe import Recipe
from spa_rl.config.tasks import ShopConfig
from spa_rl.envs.protocol import TaskSet
from spa_rl.envs.splits import Splits, read_ids, without_twins
from spa_rl.envs.webshop.goals import GoalKind
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.storefront import Storefront
from spa_rl.runtime.console import warn
from spa_rl.runtime.errors import UserError


@dataclass(frozen=True)
class _Published:
    goals: GoalKind
    n_tasks: int
    # None where the protocol has no dev set, and one is taken from its training tasks.
    n_dev: int | None


_PUBLISHED = {
    "original": _Published("human", 12_087, 1000),
    "1k": _Published("synthetic", 6_910, None),
    "1k-unseen": _Published("synthetic", 6_910, None),
}
# These define `1k-unseen`. They were fixed before any agent was scored on it, and scores depend much on the seed.
_UNSEEN_SEED = 0
_TEST_PRODUCTS = 120
_DEV_PRODUCTS = 60
_GOALS_OF_A_HELD_OUT_PRODUCT = 4
# Twenty products have over half of all goals, and would fill most of training.
_GOALS_OF_A_TRAINING_PRODUCT = 16


def departure_from_protocol(recipe: Recipe, shop: Storefront) -> str | None:
    """Why this run's scores cannot be set beside others of the protocol that it names, or None if they can."""
    name = recipe.shop.protocol_name
    published = _PUBLISHED.get(name)
    if published and shop.about.n_tasks != published.n_tasks:
        return f"The {name} protocol has {published.n_tasks} tasks, and this shop has {shop.about.n_tasks}."
    turns = recipe.rollout.max_turns
    if PROTOCOL_TURNS.get(name, turns) != turns:
        return f"The {name} protocol has {PROTOCOL_TURNS[name]} turns, and this run has {turns}."
    return None


def cut_splits(settings: ShopConfig, tasks: TaskSet, shop: Storefront) -> Splits:
    about = shop.about
    n_dev = settings.dev_tasks
    name = settings.protocol_name
    if published := _PUBLISHED.get(name):
        if about.goals != published.goals:
            raise UserError(
                f"The {name} protocol has {published.goals} goals, and this shop has {about.goals} ones. "
                f"Import it with --goals {published.goals}, or change shop.protocol."
            )
        n_dev = published.n_dev or n_dev
    if name == "1k-unseen":
        return _split_by_product(tasks, shop)
    n_tasks = len(tasks)
    test = read_ids(settings.test_ids, n_tasks) if settings.test_ids else range(min(settings.test_tasks, n_tasks))
    train = read_ids(settings.train_ids, n_tasks) if settings.train_ids else None
    if shared := sorted(set(test).intersection(train or ())):
        warn(f"{len(shared)} ids of {settings.train_ids} are test tasks too, and are left out of training: {shared}")
    return Splits.cut(tasks, test, n_dev, train)


def _split_by_product(tasks: TaskSet, shop: Storefront) -> Splits:
    if not isinstance(shop, Shop):
        raise UserError("The 1k-unseen protocol reads the goals, which shop.url does not give out. Set shop.path.")
    tasks_of = defaultdict(list)
    for task in range(len(tasks)):
        tasks_of[shop.goal(task).asin].append(task)
    products = sorted(tasks_of)
    random.Random(_UNSEEN_SEED).shuffle(products)
    n_held_out = _TEST_PRODUCTS + _DEV_PRODUCTS

    def first_goals(chosen: list[str], most: int | None = None) -> list[int]:
        # Task ids are in a random order already, so a product's first goals are a random sample of them.
        return sorted(task for asin in chosen for task in tasks_of[asin][:most])

    test = first_goals(products[:_TEST_PRODUCTS], _GOALS_OF_A_HELD_OUT_PRODUCT)
    dev = first_goals(products[_TEST_PRODUCTS:n_held_out], _GOALS_OF_A_HELD_OUT_PRODUCT)
    candidates = first_goals(products[n_held_out:], _GOALS_OF_A_TRAINING_PRODUCT)
    withheld = first_goals(products[:n_held_out])
    train = without_twins(withheld, candidates, tasks)
    return Splits(test, without_twins(test, dev, tasks), train, len(candidates) - len(train), frozenset(withheld))
