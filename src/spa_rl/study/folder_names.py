"""A study names a run's folder by its settings. The name must outlive new recipe keys."""

import hashlib
import json

from spa_rl.config.fingerprints import without_defaults
from spa_rl.config.recipe import Recipe

_TRAINER = """learning_rate batch_size schedule warmup_share warmup_steps weight_decay max_grad_norm zero_stage
offload"""
# Released folders were named by all of these, even at their defaults. Never add to them.
_RELEASED = {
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
_ALWAYS_COUNTED = {f"{section}.{name}" for section, names in _RELEASED.items() for name in names.split()}


def folder_name(recipe: Recipe, prefixes: tuple[str, ...]) -> str:
    """From the seed, and the keys that start with one of the `prefixes`."""
    values = recipe.fingerprint()
    counted = _ALWAYS_COUNTED | without_defaults(values).keys()
    settings = {key: value for key, value in values.items() if key in counted and key.startswith(prefixes)}
    for part in recipe.parts:
        if part.is_users and part.key in settings:
            settings[f"the code of {part.key}"] = part.code_digest()
    tag = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    return f"{tag}-seed-{recipe.seed}"
