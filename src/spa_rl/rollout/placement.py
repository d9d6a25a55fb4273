"""Where sampling runs: on the ranks, or on servers with GPUs of their own."""

from spa_rl.config.recipe import Recipe


def samples_in_process(recipe: Recipe) -> bool:
    return bool(recipe.rollout.part("engine").says("in_process"))


def ppo_uses_servers(recipe: Recipe) -> bool:
    """With only dev checks to sample, each rank samples its share, so that no GPU waits as a server."""
    needed = recipe.ppo.live_rounds or recipe.vllm.urls or recipe.ppo.zero_stage == 3
    return not samples_in_process(recipe) and bool(needed)


def count_servers(recipe: Recipe, stage: str) -> int:
    """The servers that the stage starts itself."""
    if not recipe.rollout.part("engine").says("starts_servers") or recipe.vllm.urls:
        return 0
    if stage == "ppo":
        return recipe.vllm.ppo_servers if ppo_uses_servers(recipe) else 0
    return recipe.hardware.devices if stage in ("eval_baseline", "explore", "eval") else 0
