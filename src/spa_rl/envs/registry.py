"""The source that a recipe asks for. Each is imported only then, so that none needs another's libraries."""

from collections.abc import Callable
from pathlib import Path

from spa_rl.config.recipe import Recipe
from spa_rl.envs.source import TaskSource


def open_source(recipe: Recipe, stage_folder: Callable[[str], Path]) -> TaskSource:
    if recipe.tasks.environment:
        from spa_rl.envs.custom import CustomSource

        return CustomSource(recipe, stage_folder)
    if recipe.tasks.train:
        from spa_rl.envs.verifiable.tasks import TaskFiles

        return TaskFiles(recipe, stage_folder)
    if recipe.repair.train:
        from spa_rl.envs.repair.tasks import Repairs

        return Repairs(recipe, stage_folder)
    if recipe.alfworld.games:
        from spa_rl.envs.alfworld.tasks import AlfWorld

        return AlfWorld(recipe, stage_folder)
    from spa_rl.envs.webshop.source import WebShop

    return WebShop(recipe, stage_folder)
