"""Settings come in layers: a file, a study's variant, the command line. Each overrides the ones before it."""

import copy
from collections.abc import Iterable
from typing import Any

from spa_rl.config.presets import ALGORITHM_KEY, preset
from spa_rl.runtime.errors import UserError

# Dotted keys with their values, in order. None restores a key's default.
Layer = Iterable[tuple[str, Any]]


def apply_layer(settings: dict[str, Any], layer: Layer) -> None:
    """A layer's `algorithm` comes first, so that its other keys change only themselves."""
    entries = list(layer)
    presets = [entry for key, name in entries if key == ALGORITHM_KEY for entry in preset(name).items()]
    for key, value in presets + [entry for entry in entries if entry[0] != ALGORITHM_KEY]:
        table, name = _table_of(settings, key)
        if value is None:
            table.pop(name, None)
        else:
            table[name] = copy.deepcopy(value)


def _table_of(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The innermost table of a dotted key, and the key's name there."""
    *tables, name = key.split(".")
    for table in tables:
        if not isinstance(settings.setdefault(table, {}), dict):
            raise UserError(f"Cannot set {key}: the recipe gives {table} a plain value. Make it a table.")
        settings = settings[table]
    return settings, name


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return flat
