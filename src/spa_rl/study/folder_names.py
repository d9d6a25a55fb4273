"""A study names a run's folder by its settings. The name must outlive new recipe keys."""

import hashlib
import json

from spa_rl.config.fingerprints import without_defaults
from spa_rl.config.recipe import Recipe
from spa_rl.runtime.migrations import ALWAYS_IN_A_STUDYS_FOLDER_NAME


def folder_name(recipe: Recipe, prefixes: tuple[str, ...]) -> str:
    """Name a run's folder from its seed, and from the keys that start with one of the `prefixes`."""
    values = recipe.fingerprint()
    counted = ALWAYS_IN_A_STUDYS_FOLDER_NAME | without_defaults(values).keys()
    settings = {key: value for key, value in values.items() if key in counted and key.startswith(prefixes)}
    for part in recipe.parts:
        if part.is_users and part.key in settings:
            settings[f"the code of {part.key}"] = part.code_digest()
    tag = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    return f"{tag}-seed-{recipe.seed}"
