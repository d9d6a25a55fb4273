"""Settings come in layers: a file, a study's variant, the command line. Each overrides the ones before it."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from spa_rl.config.presets import ALGORITHM_KEY, preset
from spa_rl.runtime.errors import UserError

# Dotted keys with their values, in order. None restores a key's default.
Layer = Iterable[tuple[str, Any]]

PROTOCOL_TURNS = {"1k": 15, "1k-unseen": 15}
_ALFWORLD_TURNS = 50
_AGENT_TURNS = 50
_RATE_FOR_ALL_WEIGHTS = 1e-6


def merge_layers(layers: Iterable[Layer]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        apply_layer(settings, layer)
    return settings


def apply_layer(settings: dict[str, Any], layer: Layer) -> None:
    """Apply one layer to the settings.

    A layer's `algorithm` comes first, so that its other keys change only themselves.
    """
    entries = list(layer)
    implied_before = _implied_by(settings)
    presets = [entry for key, name in entries if key == ALGORITHM_KEY for entry in preset(name).items()]
    for key, value in presets + [entry for entry in entries if entry[0] != ALGORITHM_KEY]:
        table, name = _table_of(settings, key)
        if value is None:
            table.pop(name, None)
        else:
            table[name] = copy.deepcopy(value)
    stated = flatten({key: value for key, value in entries if value is not None})
    restored = {key for key, value in entries if value is None}
    for key, value in _implied_by(settings).items():
        if key not in stated and (value != implied_before.get(key) or key in restored):
            table, name = _table_of(settings, key)
            table[name] = value


def _implied_by(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the values that some settings imply for a second key, such as a protocol's limit on turns."""
    values = flatten(settings)
    implied: dict[str, Any] = {}
    if turns := PROTOCOL_TURNS.get(str(values.get("shop.protocol"))):
        implied["rollout.max_turns"] = turns
    if values.get("alfworld.games"):
        implied["rollout.max_turns"] = _ALFWORLD_TURNS
    if values.get("agent.command") or values.get("agent.function"):
        implied["rollout.max_turns"] = _AGENT_TURNS
    with suppress(ValidationError):  # The recipe's own validation reports a bad value.
        if values.get("model.name") and TypeAdapter(bool).validate_python(values.get("ppo.full_weights", False)):
            implied["ppo.learning_rate"] = _RATE_FOR_ALL_WEIGHTS
    return implied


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
