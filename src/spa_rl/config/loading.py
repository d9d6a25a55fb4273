"""Reading a recipe: the defaults, then a TOML file such as those in `recipes/`, then `key=value` overrides."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spa_rl.config.layers import Layer, flatten, merge_layers
from spa_rl.config.other_libraries import counterpart_of
from spa_rl.config.presets import ALGORITHM_KEY, METHOD_KEYS, PRESETS
from spa_rl.config.recipe import Recipe, validated
from spa_rl.config.tasks import EnvironmentConfig
from spa_rl.config.training import LoraConfig, PrmConfig
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_text
from spa_rl.runtime.migrations import upgrade_recipe

_RECIPES = Path(__file__).parents[1] / "recipes"
BASE_KEY = "based_on"
_LARGEST_FILE = 1_000_000
_LONGEST_KEY = 300
# The TOML parser needs memory for the square of a key's parts.
_KEY_OF_MANY_PARTS = re.compile(r"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}""")

Overrides = str | Sequence[str] | Mapping[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_FILE:
        raise UserError(f"{path} is larger than the limit of {_LARGEST_FILE:,} bytes for a recipe. Check the path.")
    text = read_text(path)
    too_deep = UserError(f"{path} is nested too deeply. No key has more than three parts.")
    if _KEY_OF_MANY_PARTS.search(text):
        raise too_deep
    try:
        settings = tomllib.loads(text)
        flatten(settings)
        return settings
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from error


def load_recipe(name_or_path: str | Path, overrides: Overrides = ()) -> Recipe:
    """Read a TOML file or a built-in recipe, such as `"smoke"`.

    `overrides` are as on the command line, `["seed=1"]`, or a dictionary, `{"seed": 1, "ppo.advantage": "grpo"}`.
    """
    return resolve_for_training([*read_layers(name_or_path), override_layer(overrides)], f"Recipe {name_or_path}")


def load_for_evaluation(name_or_path: str | Path, overrides: Overrides = ()) -> Recipe:
    """Read a recipe as `load_recipe` does, without loading or checking the training method."""
    return resolve([*read_layers(name_or_path), override_layer(overrides)], f"Recipe {name_or_path}")


def read_layers(name_or_path: str | Path) -> list[Layer]:
    """Read a recipe's layers. The file's own settings come last, after those of the recipe that it is based on."""
    path = _RECIPES / f"{name_or_path}.toml" if name_or_path in recipe_names() else Path(name_or_path)
    if not path.is_file():
        raise UserError(f"There is no recipe {name_or_path}. Give a TOML file or one of: {', '.join(recipe_names())}.")
    settings = read_toml(path)
    base = settings.pop(BASE_KEY, None)
    own = known_layer(upgrade_recipe(flatten(settings), path), str(path))
    if base is None:
        return [own]
    if base not in recipe_names():
        raise UserError(f"{path}: {BASE_KEY} must name a built-in recipe: {', '.join(recipe_names())}.")
    return [*read_layers(base), own]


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
    return validated(merge_layers(layers), source)


def resolve_for_training(layers: Sequence[Layer], source: str) -> Recipe:
    recipe = resolve(layers, source)
    _require_an_algorithm(recipe, layers, source)
    _require_a_reward_for_live_rounds(recipe, layers, source)
    return with_checked_parts(recipe)


def with_checked_parts(recipe: Recipe) -> Recipe:
    """Options come out in their own types, so that `0.5` in a file and on the command line are one setting."""
    parts = recipe.parts + [recipe.tasks.part("environment")] * bool(
        recipe.tasks.environment_options and recipe.tasks.environment
    )
    checked = recipe.changed({f"{part.key}_options": part.check() for part in parts})
    checked.ppo.check_groups()
    _require_what_the_method_needs(checked)
    return checked


def _require_what_the_method_needs(recipe: Recipe) -> None:
    ppo = recipe.ppo
    if recipe.stop_after_sft:
        if not recipe.uses_sft:
            raise UserError("The run would stop after SFT, and it has no SFT. Set sft.data, and sft.epochs above 0.")
        return
    if recipe.teacher.model and not ppo.needs_teacher:
        raise UserError("teacher.model is set, and nothing uses it. Set algorithm=distill, or ppo.distill_weight=0.1.")
    if ppo.needs_teacher and not recipe.teacher.model:
        raise UserError("Distillation needs a teacher. Set teacher.model to a model, a vLLM server's address, or self.")
    if recipe.source_key == "agent" and (recipe.teacher.model == "self" or ppo.add_experts):
        raise UserError(
            "An agent program writes its own prompts, so a hint or an expert's episode cannot be added to them."
        )
    if ppo.add_experts and not recipe.has_experts:
        raise UserError("algorithm=eto, and ppo.add_experts, need expert episodes. Set sft.data, or use algorithm=dpo.")
    if ppo.add_experts and not (ppo.needs_groups and ppo.part("loss").says("supervised")):
        raise UserError("ppo.add_experts, which algorithm=eto sets, needs groups and a loss such as dpo or sft.")
    if ppo.add_experts and recipe.judge.groups:
        raise UserError("An expert's episode is judged alone, so ppo.add_experts needs judge.groups=false.")


def with_overrides(recipe: Recipe, overrides: Overrides) -> Recipe:
    return recipe.changed(dict(override_layer(overrides)))


def _require_an_algorithm(recipe: Recipe, layers: Sequence[Layer], source: str) -> None:
    """Refuse a recipe that needs an `algorithm` and names none.

    The defaults are `spa` on stored episodes. A recipe that goes beyond that must say where it starts from.
    """
    stated = flatten(merge_layers(layers)).keys()
    if (recipe.ppo.live_rounds or stated & {"ppo.advantage", "ppo.loss"}) and not stated >= METHOD_KEYS:
        raise UserError(
            f'{source} names no algorithm. Add a line such as algorithm = "grpo" at the top of the file, '
            f"or algorithm=grpo to the command. The algorithms are: {', '.join(PRESETS)}."
        )


def _require_a_reward_for_live_rounds(recipe: Recipe, layers: Sequence[Layer], source: str) -> None:
    """A reward that pays for idling was chosen for stored episodes, if the live rounds were added after it."""
    if not (recipe.ppo.live_rounds and recipe.rewards.pays_for_idling):
        return
    keys = {"rewards.grounding_weight", "rewards.grounding_baseline"}
    chosen_at = max(number for number, layer in enumerate(layers, 1) if keys & flatten(dict(layer)).keys())
    if str(flatten(merge_layers(layers[:chosen_at])).get("ppo.live_rounds", 0)) == "0":
        raise UserError(
            f"{source} pays a reward for every valid step, so live rounds would learn to idle. "
            "Add an algorithm, such as algorithm=spa, which sets a reward that suits live rounds. "
            f"To keep this reward, add rewards.grounding_baseline={recipe.rewards.grounding_baseline:g}."
        )


def _parse(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"Cannot read the override {override!r}. Write it as key=value, such as seed=1.")
    _require_known(key, "The command line")
    if not text.startswith(("[", "{", '"')):
        return key, text or None  # The key's type decides whether this is a number.
    if _KEY_OF_MANY_PARTS.search(text):
        raise UserError(f"The value of {key} is nested too deeply.")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError) as error:
        raise UserError(f'The value of {key} is not valid TOML: {text:.200}. A list looks like ["a", "b"].') from error


def known_keys() -> list[str]:
    return [ALGORITHM_KEY, *Recipe(prm=PrmConfig(lora=LoraConfig())).flat()]


def _require_known(key: str, source: str) -> None:
    if len(key) > _LONGEST_KEY:
        raise UserError(f"{source} has a key that is longer than the limit of {_LONGEST_KEY} characters: {key:.40}...")
    keys = known_keys()
    if key.startswith("environments."):
        table = ".".join(key.split(".")[:2])
        of_sections = [known for known in keys if known.partition(".")[0] in EnvironmentConfig.model_fields]
        keys = [f"{table}.{own}" for own in (*EnvironmentConfig.model_fields, *of_sections)]
    if key == "ppo.spare_groups":
        raise UserError(
            f"{source} sets {key}, which no longer exists. Set ppo.staleness=2, "
            "so that slow groups continue in later rounds."
        )
    is_option = any(known.endswith("_options") and key.startswith(f"{known}.") for known in keys)
    if not is_option and not any(f"{known}.".startswith(f"{key}.") for known in keys):
        raise UserError(f"{source} has an unknown recipe key, {key}. {_suggestion(key, keys)}")


def _suggestion(key: str, keys: list[str]) -> str:
    if counterpart := counterpart_of(key):
        return f"That is a name of verl's or TRL's. Did you mean {counterpart.ours}? {counterpart.difference}".strip()
    close = difflib.get_close_matches(key, keys, n=1)
    return f"Did you mean {close[0]}?" if close else "docs/settings.md lists the keys."
