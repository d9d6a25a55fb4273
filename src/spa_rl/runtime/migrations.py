"""Reading the files that earlier versions wrote. The rest of the code sees only today's formats.

`tests/stored` has a stopped run of each released version.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spa_rl.runtime.secrets import hide

MODEL_FILES = "the model's files"
USER_MODULES = "the modules beside your code"
BY_GROUP = "sampling by group"
ENDPOINT_ADDRESS = "the endpoint's address"
# An older record lacks these, or has one that its stage no longer depends on. They count where both sides have them.
NOT_IN_EVERY_RECORD = {
    MODEL_FILES,
    USER_MODULES,
    BY_GROUP,
    ENDPOINT_ADDRESS,
    "eval.temperature",
    "tasks.check_overlap",
    "ppo.spare_groups",
}
# `qwen3-8b` was released with another value. It shapes a checkpoint, and not a finished adapter.
ONLY_IN_CHECKPOINTS = {"sft.zero_stage"}

_TRAINER = "learning_rate batch_size schedule warmup_share warmup_steps weight_decay max_grad_norm zero_stage offload"
_STUDY_KEYS = {
    "explore": "used_episodes",
    "prm": f"{_TRAINER} epochs validation_share prefix_weight lora lora.rank lora.alpha lora.modules",
    "rewards": """credit progress_weight grounding_weight grounding_baseline invalid_action_penalty match_outcome
        max_episodes""",
    "ppo": f"""{_TRAINER} value_learning_rate stored_epochs live_rounds episodes_per_round passes temperature advantage
        gamma gae_lambda group_size divide_by_std gigpo_gamma gigpo_weight loss clip clip_high kl_weight kl_target
        dynamic_sampling task_pool estimator_learning_rate staleness importance_cap lora.rank lora.alpha lora.modules
        dev_every dev_tasks""",
    "guards": "stop window kl mismatch",
}
# The first studies named their folders by all of these keys, even at their defaults. Never add to them.
ALWAYS_IN_A_STUDYS_FOLDER_NAME = {f"{table}.{name}" for table, names in _STUDY_KEYS.items() for name in names.split()}


def upgrade_recipe(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Take a recipe file's dotted keys. Only the `recipe.toml` that a run or a merge wrote is changed."""
    if values.keys() >= {"guards.window", "pretrain.copy_steps"}:
        values = {key: value for key, value in values.items() if key != "ppo.spare_groups"}
    was_written_by_a_run = values.keys() >= {"guards.window", "pretrain.copy_steps", "tasks.code_memory_mb"}
    is_in_its_run = path.name == "recipe.toml" and any(path.parent.glob("*/stage.json"))
    if was_written_by_a_run and is_in_its_run and values.get("tasks.environment"):
        # That run did not look for tasks that are the same. It must keep the splits that it began with.
        return {"tasks.check_overlap": False} | values
    return values


def upgrade_fingerprint(made_from: Mapping[str, Any]) -> dict[str, Any]:
    """Bring an older fingerprint to today's form.

    An older record may hold an API key, where we now write the name of its variable.
    """
    return {key: hide(value) if isinstance(value, str) else value for key, value in made_from.items()}


def known_to_a_steps_record(before: Mapping[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a fingerprint that a step's record can know.

    An older record of one of the manual's steps has no ids of earlier stages, and no digests of small files.
    """
    is_newer = re.compile(r"the (\w+ stage|contents of .*)").fullmatch
    return {key: value for key, value in now.items() if key in before or not is_newer(key)}


def upgrade_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Take the contents of a `metrics.json`."""
    upgraded = {"finish_rate": metrics.get("purchase_rate")} | metrics
    if "timing" not in metrics and metrics.get("avg_task_duration_sec") is not None:
        # That time held the wait for other episodes, so it cannot stand beside a completion time.
        upgraded |= {"avg_task_duration_sec": None, "avg_wall_time_sec": metrics["avg_task_duration_sec"]}
    if "protocol" in metrics:
        upgraded.setdefault("splits", metrics["protocol"])
    if "environment" in metrics:
        upgraded["environment"] = hide(metrics["environment"])
    return upgraded


def upgrade_rl_state(state: dict[str, Any], dev_temperature: float, budget: int, group_size: int) -> dict[str, Any]:
    """Take the state in a checkpoint of RL. An older one lacks two settings, which were then the recipe's."""
    live = state["live"] and {"budget": budget, "images": []} | state["live"]
    if live and "ahead" in live:
        groups = _groups_sampled_ahead(live["ahead"], state["counts"][0], group_size)
        live |= {"groups": groups, "replaced": [], "n_groups": len(groups)}
    return {"dev_temperature": dev_temperature} | state | {"live": live}


def _groups_sampled_ahead(ahead: list[list[Any]], next_round: int, group_size: int) -> list[dict[str, Any]]:
    """Read an older checkpoint's episodes as groups.

    An older checkpoint has the finished episodes of each coming round, in place of a queue of groups.
    """
    by_group = defaultdict(list)
    for last_round, episodes in enumerate(ahead, next_round):
        for episode in episodes:
            by_group[last_round, episode["task"], episode["rollout"] // group_size * group_size].append(episode)
    return [
        {
            "order": {"id": number, "task": task, "first_rollout": first, "seed": 0, "last_round": last, "attempt": 1},
            "episodes": episodes,
        }
        for number, ((last, task, first), episodes) in enumerate(by_group.items())
    ]


def settings_of_an_unrecorded_shop(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The manual's step 3 once wrote no `stage.json`. A generated shop lists its own nouns in place of a tagger."""
    is_imported = isinstance(manifest.get("tagger"), str)
    return {"shop.data": is_imported} | {f"shop.{key}": manifest.get(key) for key in ("goals", "tagger", "seed")}


def episodes_counted_in(summary: Mapping[str, Any]) -> int | None:
    """An older `stage.json` has no lengths of files, but its summary counts the episodes."""
    return summary.get("episodes", summary.get("kept"))
