"""The source that a recipe asks for. Each is imported only then, so that none needs another's libraries."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from spa_rl.config.recipe import Recipe
from spa_rl.envs.source import TaskSource

# By the recipe key that chooses it. `Recipe.source_key` lists the same keys.
_SOURCES = {
    "shop": "spa_rl.envs.webshop.source:WebShop",
    "alfworld.games": "spa_rl.envs.alfworld.tasks:AlfWorld",
    "repair.train": "spa_rl.envs.repair.tasks:Repairs",
    "tasks.train": "spa_rl.envs.verifiable.tasks:TaskFiles",
    "tasks.environment": "spa_rl.envs.custom:CustomSource",
    "agent": "spa_rl.envs.agent.tasks:AgentSource",
    "environments": "spa_rl.envs.mixture:Mixture",
}


def open_source(recipe: Recipe, stage_folder: Callable[[str], Path]) -> TaskSource:
    return resolve_name(_SOURCES[recipe.source_key])(recipe, stage_folder)
