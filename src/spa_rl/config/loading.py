"""Reading a recipe: the defaults, then a TOML file such as those in `recipes/`, then `key=value` overrides."""

import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spa_rl.config.recipe import LoraConfig, PrmConfig, Recipe, flatten, table_of, validated
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_text

_RECIPES = Path(__file__).parents[1] / "recipes"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(read_text(path))
        flatten(settings)
        return settings
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply. No key has more than three parts.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def load_recipe(name_or_path: str, overrides: Sequence[str] = ()) -> Recipe:
    path = _RECIPES / f"{name_or_path}.toml" if name_or_path in recipe_names() else Path(name_or_path)
    if not path.is_file():
        raise UserError(f"There is no recipe {name_or_path}. Give a TOML file or one of: {', '.join(recipe_names())}.")
    settings = read_toml(path)
    for key in flatten(settings):
        require_known(key, str(path))
    for override in overrides:
        _apply(settings, override)
    return validated(settings, f"Recipe {name_or_path}")


def with_overrides(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    settings = recipe.model_dump(mode="json", exclude_none=True)
    for override in overrides:
        _apply(settings, override)
    return validated(settings, "The settings")


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"Cannot read the override {override!r}. Write it as key=value, such as seed=1.")
    require_known(key, "The command line")
    settings, name = table_of(settings, key)
    if not text:
        settings.pop(name, None)
    elif text.startswith(("[", "{", '"')):
        try:
            settings[name] = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UserError(
                f'The value of {key} is not valid TOML: {text:.200}. A list looks like ["a", "b"].'
            ) from error
    else:
        settings[name] = text  # The key's type decides whether this is a number.


def known_keys() -> list[str]:
    return list(Recipe(prm=PrmConfig(lora=LoraConfig())).flat())


def require_known(key: str, source: str) -> None:
    keys = known_keys()
    if not any(f"{known}.".startswith(f"{key}.") for known in keys):
        close = difflib.get_close_matches(key, keys, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "`spa-rl run RECIPE --dry-run` prints the keys."
        raise UserError(f"{source} has an unknown recipe key, {key}. {remedy}")
