"""Reading a recipe: the defaults, then a TOML file such as those in `recipes/`, then `key=value` overrides."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spa_rl.config.layers import Layer, apply_layer, flatten
from spa_rl.config.presets import ALGORITHM_KEY, PRESETS, preset
from spa_rl.config.recipe import Recipe, validated
from spa_rl.config.training import LoraConfig, PrmConfig
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_text

_RECIPES = Path(__file__).parents[1] / "recipes"
BASE_KEY = "based_on"

Overrides = str | Sequence[str] | Mapping[str, Any]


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


def load_recipe(name_or_path: str | Path, overrides: Overrides = ()) -> Recipe:
    """Read a TOML file or a built-in recipe, such as `"smoke"`.

    `overrides` are as on the command line, `["seed=1"]`, or a dictionary, `{"seed": 1, "ppo.advantage": "grpo"}`.
    """
    layers = [read_layer(name_or_path), override_layer(overrides)]
    recipe = with_checked_parts(resolve(layers, f"Recipe {name_or_path}"))
    if note := _surprise(layers):
        say(f"Note: {note}")
    return recipe


def read_layer(name_or_path: str | Path) -> list[tuple[str, Any]]:
    path = _RECIPES / f"{name_or_path}.toml" if name_or_path in recipe_names() else Path(name_or_path)
    if not path.is_file():
        raise UserError(f"There is no recipe {name_or_path}. Give a TOML file or one of: {', '.join(recipe_names())}.")
    settings = read_toml(path)
    base = settings.pop(BASE_KEY, None)
    own = known_layer(settings, str(path))
    if base is None:
        return own
    if base not in recipe_names():
        raise UserError(f"{path}: {BASE_KEY} must name a built-in recipe: {', '.join(recipe_names())}.")
    # As in a later layer, an algorithm replaces what the base said of its keys.
    replaced = preset(settings[ALGORITHM_KEY]) if ALGORITHM_KEY in settings else {}
    kept = [(key, value) for key, value in read_layer(base) if key.partition("_options.")[0] not in replaced]
    return kept + own


def known_layer(settings: Mapping[str, Any], source: str) -> list[tuple[str, Any]]:
    entries = list(flatten(dict(settings)).items())
    for key, _ in entries:
        _require_known(key, source)
    return entries


def override_layer(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return known_layer(overrides, "The dictionary of overrides")
    return [_parse(override) for override in ([overrides] if isinstance(overrides, str) else overrides)]


def resolve(layers: Sequence[Layer], source: str) -> Recipe:
    settings = _merged(layers)
    if _has_live_rounds_and_no_algorithm(layers) and not _names_a_method(settings):
        # Released recipes rely on this.
        settings = _merged([[(ALGORITHM_KEY, "gigpo"), *flatten(settings).items()]])
    return validated(settings, source)


def with_checked_parts(recipe: Recipe) -> Recipe:
    """Options come out in their own types, so that `0.5` in a file and on the command line are one setting."""
    parts = recipe.parts + [recipe.tasks.part("environment")] * bool(
        recipe.tasks.environment_options and recipe.tasks.environment
    )
    checked = recipe.changed({f"{part.key}_options": part.check() for part in parts})
    checked.ppo.check_groups()
    return checked


def with_overrides(recipe: Recipe, overrides: Overrides) -> Recipe:
    return recipe.changed(dict(override_layer(overrides)))


def _merged(layers: Sequence[Layer]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        apply_layer(settings, layer)
    return settings


def _has_live_rounds_and_no_algorithm(layers: Sequence[Layer]) -> bool:
    is_named = any(key == ALGORITHM_KEY for layer in layers for key, _ in layer)
    return not is_named and str(flatten(_merged(layers)).get("ppo.live_rounds", 0)) != "0"


def _names_a_method(settings: dict[str, Any]) -> bool:
    return bool(flatten(settings).keys() & {"ppo.advantage", "ppo.loss"})


def _surprise(layers: Sequence[Layer]) -> str | None:
    """With no `algorithm`, the defaults of live rounds depend on which keys were typed."""
    if not _has_live_rounds_and_no_algorithm(layers):
        return None
    settings = _merged(layers)
    remedy = f"Name an algorithm ({', '.join(PRESETS)}), and any other key changes only itself."
    if not _names_a_method(settings):
        return f"This recipe has ppo.live_rounds and no algorithm, so it starts from algorithm=gigpo. {remedy}"
    if flatten(settings).keys() >= {"rewards.credit", "ppo.stored_epochs"}:
        return None
    finding = "This recipe has ppo.advantage or ppo.loss and no algorithm, so it starts from algorithm=spa."
    return f"{finding} Without them it would start from gigpo. {remedy}"


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"Cannot read the override {override!r}. Write it as key=value, such as seed=1.")
    _require_known(key, "The command line")
    if not text.startswith(("[", "{", '"')):
        return key, text or None  # The key's type decides whether this is a number.
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f'The value of {key} is not valid TOML: {text:.200}. A list looks like ["a", "b"].') from error


def known_keys() -> list[str]:
    return [ALGORITHM_KEY, *Recipe(prm=PrmConfig(lora=LoraConfig())).flat()]


def _require_known(key: str, source: str) -> None:
    keys = known_keys()
    is_option = any(known.endswith("_options") and key.startswith(f"{known}.") for known in keys)
    if not is_option and not any(f"{known}.".startswith(f"{key}.") for known in keys):
        close = difflib.get_close_matches(key, keys, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "`spa-rl run RECIPE --dry-run` prints the keys."
        raise UserError(f"{source} has an unknown recipe key, {key}. {remedy}")
