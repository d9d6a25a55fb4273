"""Comparing the settings that results were made from. A key that an older record lacks has its default."""

from collections.abc import Mapping
from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.runtime.migrations import NOT_IN_EVERY_RECORD, ONLY_IN_CHECKPOINTS, upgrade_fingerprint


def without_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = Recipe().flat()
    return {key: value for key, value in values.items() if value != defaults.get(key)}


def changed_keys(before: Mapping[str, Any], now: Mapping[str, Any], finished: bool = True) -> str:
    """Records keep every value, so a default that a later version changes still counts as a change."""
    old = without_defaults(upgrade_fingerprint(before))
    new = without_defaults(upgrade_fingerprint(now))
    unknown = NOT_IN_EVERY_RECORD - (before.keys() & now.keys()) | (ONLY_IN_CHECKPOINTS if finished else set())
    return ", ".join(key for key in new | old if new.get(key) != old.get(key) and key not in unknown)
