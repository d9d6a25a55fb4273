"""Whole algorithms by name. `algorithm` is no setting of its own: it stands for these, and a run records them."""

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
_PARTS = ("rewards.credit", "ppo.advantage", "ppo.loss")


def preset(name: object) -> dict[str, Any]:
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise UserError(
            f"There is no algorithm {name!r}. Give one of: {', '.join(PRESETS)}. "
            f"A part of your own goes under one of: {', '.join(_PARTS)}."
        )
    return PRESETS[name.lower()] | {f"{key}_options": None for key in _PARTS}


def describe_algorithm(values: Mapping[str, Any]) -> str:
    """From a recipe's dotted keys: the nearest preset, and what every key of it came to."""
    values = {**values, **{key: values[key] or None for key in ("ppo.add_experts", "stop_after_sft")}}
    differing = {name: [key for key in own if values[key] != own[key]] for name, own in PRESETS.items()}
    nearest = min(differing, key=lambda name: (len(set(differing[name]) & set(_PARTS)), len(differing[name])))
    name = nearest + (f", but for {', '.join(differing[nearest])}" if differing[nearest] else "")
    options = [key for key in values if key.startswith(tuple(f"{part}_options." for part in _PARTS))]
    return f"Algorithm: {name} ({as_overrides({key: values[key] for key in (*_SPA, *options)})})"


def as_overrides(values: Mapping[str, Any]) -> str:
    """As they are typed on the command line."""
    written = {key: _as_typed(value) for key, value in values.items() if value is not None}
    return " ".join(f"{key}={text}" for key, text in written.items())


def _as_typed(value: object) -> str:
    is_plain_word = isinstance(value, str) and len(value.split()) == 1
    return str(value) if is_plain_word else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
