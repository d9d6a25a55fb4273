"""Where sampling runs: on the ranks, or on servers, which have GPUs of their own or share the ranks'."""

from spa_rl.config.recipe import Recipe


def samples_in_process(recipe: Recipe) -> bool:
    return bool(recipe.rollout.part("engine").says("in_process"))


def ppo_uses_servers(recipe: Recipe) -> bool:
    """With only dev checks to sample, each rank samples its share, so that no GPU waits as a server."""
    needed = recipe.ppo.live_rounds or recipe.vllm.urls or recipe.ppo.zero_stage == 3 or shares_devices(recipe)
    return not samples_in_process(recipe) and bool(needed)


def shares_devices(recipe: Recipe) -> bool:
    """Whether each of PPO's devices has a rank and a server, which take turns."""
    return recipe.vllm.share_devices and _starts_servers(recipe)


def samples_during_updates(recipe: Recipe) -> bool:
    """On shared devices, unfinished episodes carry over to the next round, but they pause during the update."""
    return bool(recipe.ppo.staleness and recipe.ppo.live_rounds) and not shares_devices(recipe)


def count_devices_that_only_serve(recipe: Recipe, stage: str) -> int:
    return 0 if stage == "ppo" and shares_devices(recipe) else count_servers(recipe, stage)


def count_servers(recipe: Recipe, stage: str) -> int:
    """The servers that the stage starts itself."""
    if not _starts_servers(recipe):
        return 0
    if stage == "ppo" and not shares_devices(recipe):
        return recipe.vllm.ppo_servers if ppo_uses_servers(recipe) else 0
    return recipe.hardware.devices if stage in ("eval_baseline", "explore", "ppo", "eval") else 0


def _starts_servers(recipe: Recipe) -> bool:
    return bool(recipe.rollout.part("engine").says("starts_servers")) and not recipe.vllm.urls
