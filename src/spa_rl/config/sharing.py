"""The recipe that goes with a merged model. A stranger may run it, so it must not run code or lower a guard."""

from typing import Any

import tomli_w

from spa_rl.config.fingerprints import without_defaults
from spa_rl.config.layers import merge_layers
from spa_rl.config.recipe import Recipe

_PLACEHOLDER = "name-your-own"
# Numbers and switches are shared. Text may be a command, an address or a name of code, so only these keys are.
_SHARED_TEXT = (
    *("model.name", "model.precision", "prompt.", "eval.split", "teacher.agent", "alfworld."),
    *("shop.path", "shop.data", "shop.goals", "shop.observation", "shop.protocol", "shop.test_ids", "shop.train_ids"),
    *("tasks.train", "tasks.test", "tasks.prompt_column", "tasks.answer_column", "tasks.image_folder"),
    *("repair.train", "repair.test", "repair.checked", "repair.repositories"),
    *("pretrain.", "sft.", "sft_data", "prm.", "ppo.schedule", "ppo.offload", "ppo.task_pool", "ppo.lora."),
)
_GUARDS = (
    *("vllm.", "slurm.", "judge.", "tasks.code_", "tasks.step_seconds", "tasks.largest_image"),
    *("repair.command_seconds", "repair.test_seconds", "repair.memory_mb", "repair.disk_mb"),
)
_TAGGERS = ("en_core_web_sm", "en_core_web_md", "en_core_web_lg")


def shareable(recipe: Recipe) -> tuple[str, list[str]]:
    """Returns the recipe as TOML, and the keys whose values were left out of it."""
    values = {key: value for key, value in recipe.flat().items() if value is not None}
    values.pop("prompt.chat_template", None)  # The model's tokenizer has it now.
    built_in_parts = {part.key for part in recipe.parts if not part.is_users}
    own_options = tuple(f"{key}_options" for key in built_in_parts)
    shared = {
        key: value
        for key, value in values.items()
        if key in built_in_parts or key.startswith(own_options) or _is_harmless(_own_key(key), value)
    }
    # Without these, an evaluation would quietly measure something else. So it stops until the reader names them.
    for key, value in values.items():
        if _own_key(key) in ("tasks.environment", "agent.command", "agent.function"):
            shared[key] = _PLACEHOLDER
        elif _own_key(key) == "shop.url":
            shared[key.removesuffix("url") + "path"] = _PLACEHOLDER
        elif _own_key(key) == "tasks.rewards":
            rules = [rule.partition("=") for rule in value]
            shared[key] = [f"{source}={_PLACEHOLDER if ':' in reward else reward}" for source, _, reward in rules]
    left_out = [key for key, value in without_defaults(values).items() if shared.get(key) != value]
    return tomli_w.dumps(merge_layers([shared.items()])), left_out


def _own_key(key: str) -> str:
    """Return a key of a mixed environment's table without the table's name."""
    return key.split(".", 2)[2] if key.startswith("environments.") else key


def _is_harmless(key: str, value: Any) -> bool:
    if key.startswith(_GUARDS):
        return False
    if key == "shop.tagger":
        return value in _TAGGERS  # spaCy imports whatever package it is given.
    return isinstance(value, int | float) or key.startswith(_SHARED_TEXT)
