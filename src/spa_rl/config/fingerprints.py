"""What a result was made from. A recipe key at its default counts as absent, so a new key changes no fingerprint."""

from collections.abc import Mapping
from typing import Any

from spa_rl.config.recipe import Recipe

MODEL_FILES = "the model's files"
USER_MODULES = "the modules beside your code"
BY_GROUP = "sampling by group"
# A released record lacks these, or has one that its stage no longer depends on. They count where both sides have them.
_NOT_IN_EVERY_RECORD = {MODEL_FILES, USER_MODULES, BY_GROUP, "eval.temperature"}
# `qwen3-8b` was released with another value. It shapes a checkpoint, and not a finished adapter.
_ONLY_IN_CHECKPOINTS = {"sft.zero_stage"}


def without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = Recipe().flat()
    return {key: value for key, value in values.items() if value != defaults.get(key)}


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any], finished: bool = True) -> str:
    """Records keep every value, so a default that a later version changes still counts as a change."""
    old = without_defaults(before)
    new = without_defaults(now)
    unknown = _NOT_IN_EVERY_RECORD - (before.keys() & now.keys()) | (_ONLY_IN_CHECKPOINTS if finished else set())
    return ", ".join(key for key in new | old if new.get(key) != old.get(key) and key not in unknown)
