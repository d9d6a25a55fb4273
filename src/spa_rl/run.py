"""What every stage is given: the recipe, the run's folder, and its tasks."""

import hashlib
import random
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from spa_rl.config import Recipe
from spa_rl.envs.protocol import TaskSet
from spa_rl.envs.splits import Splits, read_ids
from spa_rl.envs.webshop.dialogue import RULES
from spa_rl.envs.webshop.generator import DEMONSTRATIONS_FILE
from spa_rl.envs.webshop.shop import Shop
from spa_rl.envs.webshop.tasks import WebShopTasks
from spa_rl.errors import UserError

# A stage's figures, printed when it ends and kept in its `stage.json`.
Summary = dict[str, Any]


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@dataclass
class Run:
    recipe: Recipe
    folder: Path
    # Stages whose results lie outside `folder`, as the manual's do.
    places: dict[str, Path] = field(default_factory=dict)

    def path(self, stage: str) -> Path:
        return self.places.get(stage, self.folder / stage)

    @cached_property
    def tasks(self) -> TaskSet:
        return WebShopTasks(Shop(self.shop_folder))

    @cached_property
    def splits(self) -> Splits:
        shop, n_tasks = self.recipe.shop, len(self.tasks)
        test = read_ids(shop.test_ids, n_tasks) if shop.test_ids else range(min(shop.test_tasks, n_tasks))
        train = read_ids(shop.train_ids, n_tasks) if shop.train_ids else None
        return Splits.cut(self.tasks, test, shop.dev_tasks, train)

    def close_shop(self) -> None:
        vars(self).pop("tasks", None)

    @property
    def rules(self) -> str:
        return RULES if self.recipe.prompt.rules is None else self.recipe.prompt.rules

    @property
    def test_tasks(self) -> list[int]:
        return self.splits.test[: _at_most(self.splits.test, self.recipe.eval.tasks, "eval.tasks")]

    @property
    def dev_tasks(self) -> list[int]:
        return self.splits.dev[: _at_most(self.splits.dev, self.recipe.ppo.dev_tasks, "ppo.dev_tasks")]

    @property
    def exploration_tasks(self) -> list[int]:
        count = _at_most(self.splits.train, self.recipe.explore.tasks, "explore.tasks")
        if count < 2:
            raise UserError("The estimator needs one task to train on and one to validate on. Raise explore.tasks.")
        return self.rng("exploration tasks").sample(self.splits.train, count)

    @property
    def base_model(self) -> str:
        return self.recipe.model.name or str(self.path("base"))

    @property
    def expert_file(self) -> Path:
        path = self.recipe.sft.data or self.shop_folder / DEMONSTRATIONS_FILE
        if not path.is_file():
            raise UserError(f"There is no file of expert episodes at {path}. Name yours with sft.data=FILE.")
        return path

    def seed(self, purpose: str) -> int:
        return derive_seed(self.recipe.seed, purpose)

    def rng(self, purpose: str) -> random.Random:
        return random.Random(self.seed(purpose))

    @property
    def shop_folder(self) -> Path:
        return self.recipe.shop.path or self.path("shop")


def _at_most(split: list[int], wanted: int | None, key: str) -> int:
    if wanted is not None and wanted > len(split):
        raise UserError(f"{key} is {wanted}, but its split has {len(split)} tasks. Lower {key}.")
    return wanted or len(split)
