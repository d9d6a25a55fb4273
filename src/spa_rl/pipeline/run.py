"""The `Run` that every stage is given, with the recipe, the run's folder and its tasks."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.envs.registry import open_source
from spa_rl.envs.source import TaskSource
from spa_rl.models.hubs import fetch_model, model_digest
from spa_rl.runtime.errors import UserError


@dataclass
class Run:
    recipe: Recipe
    folder: Path
    # Stages whose results lie outside `folder`.
    places: dict[str, Path] = field(default_factory=dict)
    # Arguments for trl's `SFTConfig`, which override the recipe's.
    sft_options: dict[str, Any] = field(default_factory=dict)
    # How an evaluation names the final model, where that was merged or fetched for it.
    model_label: str | None = None

    def path(self, stage: str) -> Path:
        return self.places.get(stage, self.folder / stage)

    @cached_property
    def source(self) -> TaskSource:
        return open_source(self.recipe, self.path)

    @property
    def eval_tasks(self) -> list[int]:
        name = self.recipe.eval.split
        split = self.source.test_tasks if name == "test" else getattr(self.source.splits, name)
        return _first(split, self.recipe.eval.tasks, "eval.tasks")

    @property
    def dev_tasks(self) -> list[int]:
        return _first(self.source.splits.dev, self.recipe.ppo.dev_tasks, "ppo.dev_tasks")

    @property
    def exploration_tasks(self) -> list[int]:
        train = self.source.splits.train
        count = len(_first(train, self.recipe.explore.tasks, "explore.tasks"))
        if count < 2:
            raise UserError("The estimator needs one task to train on and one to validate on. Raise explore.tasks.")
        return self.source.pool_of(train).draw_distinct(count, self.recipe.rng("exploration tasks"))

    @property
    def base_model(self) -> str:
        return self.recipe.model.name or str(self.path("base"))

    @cached_property
    def model_digest(self) -> str | None:
        """The digest of the model, if the recipe names it by its folder."""
        name = self.recipe.model.name
        return model_digest(Path(name)) if name and Path(name).is_dir() else None

    @property
    def baseline_model(self) -> Path:
        """The model that RL starts from, and that the final model is compared with."""
        return self.path("sft_merged") if self.recipe.starts_from_sft else fetch_model(self.base_model)


def _first(split: list[int], wanted: int | None, key: str) -> list[int]:
    if wanted is not None and wanted > len(split):
        raise UserError(f"{key} is {wanted}, but its split has {len(split)} tasks. Lower {key}.")
    return split[:wanted]
