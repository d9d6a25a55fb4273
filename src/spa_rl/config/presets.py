"""The algorithms by name. `algorithm` is not stored itself: it stands for these keys, which a run records."""

import json
from collections.abc import Mapping
from typing import Any

from spa_rl.runtime.errors import UserError

ALGORITHM_KEY = "algorithm"

_SPA: dict[str, Any] = {
    "rewards.credit": "progress",
    "rewards.progress_weight": 1.0,
    "rewards.grounding_weight": 0.1,
    "rewards.grounding_baseline": 1.0,
    "rewards.invalid_action_penalty": 0.0,
    "rewards.match_outcome": True,
    "ppo.advantage": "gae",
    "ppo.loss": "token",
    "ppo.divide_by_std": False,
    "ppo.dynamic_sampling": False,
    "ppo.clip": None,
    "ppo.clip_high": None,
    "ppo.kl_weight": 0.02,
    "ppo.kl_target": None,
    "ppo.stored_epochs": 1,
    "ppo.add_experts": None,
    "stop_after_sft": None,
}
# In a group where all episodes fail, dividing by the deviation would make any grounding reward as large as a win.
_PPO = _SPA | {"rewards.credit": "outcome", "rewards.grounding_weight": 0.0, "ppo.stored_epochs": 0}
_GRPO = _PPO | {"ppo.advantage": "grpo", "ppo.divide_by_std": True}
_DAPO = _GRPO | {"ppo.dynamic_sampling": True, "ppo.clip_high": 0.28, "ppo.kl_weight": 0.0}
_SUPERVISED = _PPO | {"ppo.kl_weight": 0.0, "ppo.stored_epochs": 1}
_DPO = _SUPERVISED | {"ppo.advantage": "pair", "ppo.loss": "dpo"}
# Each sets the same keys, so nothing of one outlives a change to another.
PRESETS = {
    "spa": _SPA,
    "ppo": _PPO,
    "grpo": _GRPO,
    "dapo": _DAPO,
    "gspo": _GRPO | {"ppo.loss": "gspo", "ppo.kl_weight": 0.0},
    "gigpo": _DAPO | {"ppo.advantage": "gigpo"},
    "graphgpo": _GRPO | {"ppo.advantage": "graphgpo", "ppo.divide_by_std": False},
    "sft": _SPA | {"stop_after_sft": True},
    "rft": _SUPERVISED | {"ppo.advantage": "rft", "ppo.loss": "sft"},
    "dpo": _DPO,
    "eto": _DPO | {"ppo.add_experts": True},
    "distill": _PPO | {"ppo.advantage": "distill", "ppo.kl_weight": 0.0},
}
# A recipe that has all these keys needs no `algorithm`. A run's own `recipe.toml` is such a recipe.
METHOD_KEYS = {key for key, value in _SPA.items() if value is not None}
_TITLES = {"spa": "SPA-RL", "gigpo": "GiGPO", "graphgpo": "GraphGPO", "distill": "distillation"}
_PARTS = ("rewards.credit", "ppo.advantage", "ppo.loss")


def preset(name: object) -> dict[str, Any]:
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise UserError(
            f"There is no algorithm {name!r}. Give one of: {', '.join(PRESETS)}. "
            f"To use your own code, name it in one of these keys: {', '.join(_PARTS)}."
        )
    return PRESETS[name.lower()] | {f"{key}_options": None for key in _PARTS}


def nearest_preset(values: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Return the preset that is nearest to a recipe's dotted keys, and the keys in which the recipe differs."""
    values = {**values, **{key: values[key] or None for key in ("ppo.add_experts", "stop_after_sft")}}
    differing = {name: [key for key in own if values[key] != own[key]] for name, own in PRESETS.items()}
    nearest = min(differing, key=lambda name: (len(set(differing[name]) & set(_PARTS)), len(differing[name])))
    return nearest, differing[nearest]


def algorithm_title(values: Mapping[str, Any]) -> str:
    """Name the algorithm as a paper would, with any part that the recipe has replaced."""
    name, changed = nearest_preset(values)
    replaced = [f"the {key.partition('.')[2]} {values[key].rpartition(':')[2]}" for key in _PARTS if key in changed]
    return _TITLES.get(name, name.upper()) + (f" with {' and '.join(replaced)}" if replaced else "")


def describe_algorithm(values: Mapping[str, Any]) -> str:
    """Name the nearest preset and what differs from it, and list the values of the preset's keys."""
    name, changed = nearest_preset(values)
    changes = ", ".join(as_overrides({key: values[key]}) or f"{key} unset" for key in changed)
    options = [key for key in values if key.startswith(tuple(f"{part}_options." for part in _PARTS))]
    listed = {key: values[key] for key in (*_SPA, *options) if key in METHOD_KEYS or values[key] is not False}
    heading = f"Algorithm: {name} (changed: {changes})" if changes else f"Algorithm: {name}"
    return f"{heading}\n  It stands for these keys (see docs/settings.md): {as_overrides(listed)}"


def as_overrides(values: Mapping[str, Any]) -> str:
    """Write settings as they are typed on the command line."""
    written = {key: _as_typed(value) for key, value in values.items() if value is not None}
    return " ".join(f"{key}={text}" for key, text in written.items())


def _as_typed(value: object) -> str:
    is_plain_word = isinstance(value, str) and len(value.split()) == 1
    return str(value) if is_plain_word else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
