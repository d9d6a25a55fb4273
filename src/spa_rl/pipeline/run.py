"""What every stage is given: the recipe, the run's folder, and its tasks."""

import hashlib
import random
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spa_rl.config.recipe import Recipe
from spa_rl.data.experts import DEMONSTRATIONS_FILE
from spa_rl.envs.protocol import TaskSet
from spa_rl.envs.splits import Splits
from spa_rl.models.hubs import fetch_model, model_digest
from spa_rl.runtime.errors import UserError

if TYPE_CHECKING:
    from spa_rl.envs.webshop.storefront import Storefront

# A stage's figures, printed when it ends and kept in its `stage.json`.
Metrics = dict[str, Any]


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

    # Each kind of task is imported when a recipe asks for it, so that no stage depends on one.
    @cached_property
    def shop(self) -> "Storefront":
        from spa_rl.envs.webshop.storefront import open_storefront

        return open_storefront(self.recipe.shop.url or self.shop_folder, self.recipe.shop.lucene_index)

    @cached_property
    def tasks(self) -> TaskSet:
        if not self.recipe.uses_shop:
            return self._own_tasks
        from spa_rl.envs.webshop.pages import Style
        from spa_rl.envs.webshop.tasks import WebShopTasks

        return WebShopTasks(self.shop, Style(self.recipe.shop.observation, self.recipe.shop.list_actions))

    @cached_property
    def _own_tasks(self) -> Any:
        from spa_rl.envs.custom import CustomTasks
        from spa_rl.envs.verifiable.tasks import VerifiableTasks

        settings = self.recipe.tasks
        return (
            CustomTasks(settings) if settings.environment else VerifiableTasks(settings, self.recipe.skip_bad_records)
        )

    @cached_property
    def splits(self) -> Splits:
        if not self.recipe.uses_shop:
            return self._own_tasks.splits()
        from spa_rl.envs.webshop.protocols import cut_splits

        return cut_splits(self.recipe.shop, self.tasks, self.shop.about)

    @property
    def identity(self) -> dict[str, str]:
        """What a result was measured on."""
        return self.tasks.identity | ({"protocol": self.recipe.shop.protocol_name} if self.recipe.uses_shop else {})

    @property
    def rules(self) -> str:
        if (written := self.recipe.prompt.rules) is not None or not self.recipe.uses_shop:
            return self.tasks.rules if written is None else written
        from spa_rl.envs.webshop.dialogue import rules

        return rules(self.recipe.shop.observation)  # Some of the manual's steps have no shop to open.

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

    @cached_property
    def model_digest(self) -> str | None:
        """Of a model that the recipe names by its folder."""
        name = self.recipe.model.name
        return model_digest(Path(name)) if name and Path(name).is_dir() else None

    @property
    def baseline_model(self) -> Path:
        """What PPO starts from, and is compared with."""
        return self.path("sft_merged") if self.recipe.uses_sft else fetch_model(self.base_model)

    @property
    def expert_file(self) -> Path:
        if not (self.recipe.sft.data or self.recipe.uses_shop):
            raise UserError("Name a model with model.name, or give a tiny one episodes to learn from with sft.data.")
        path = self.recipe.sft.data or self.shop_folder / DEMONSTRATIONS_FILE
        if not path.exists():
            raise UserError(
                f"There is no file of expert episodes at {path}. Name yours with sft.data=FILE, or set teacher.agent."
            )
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
