"""How each stage uses the devices: as ranks, as vLLM servers, or some of each."""

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import ShardedConfig
from spa_rl.rollout.placement import count_devices_that_only_serve, ppo_uses_servers, samples_in_process, shares_devices
from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError

TRAINERS = ("sft", "prm", "ppo")


def count_ranks(recipe: Recipe, stage: str) -> int:
    """The ranks that the stage needs, or 0 if the command's own process can do the work."""
    if stage in TRAINERS:
        free = recipe.hardware.devices - count_devices_that_only_serve(recipe, stage)
        count = world.SIZE if world.LAUNCHED else free
        return count if count > 1 or getattr(recipe, stage).zero_stage or recipe.hardware.devices > 1 else 0
    if stage == "audit" and world.LAUNCHED:
        return world.SIZE  # They have just trained the estimator, and its passes expect them all.
    local_sampling = stage in ("eval_baseline", "explore", "eval") and samples_in_process(recipe)
    return recipe.hardware.devices if (local_sampling or stage == "rewards") and recipe.hardware.devices > 1 else 0


def check_trainer(recipe: Recipe, stage: str, n_ranks: int | None = None) -> None:
    """`n_ranks` is for a caller that starts no ranks of its own."""
    settings: ShardedConfig = getattr(recipe, stage)
    if not (world.LAUNCHED or n_ranks) and count_devices_that_only_serve(recipe, stage) >= recipe.hardware.devices:
        raise UserError(
            f"PPO's {recipe.vllm.ppo_servers} servers leave none of the {recipe.hardware.devices} devices to train. "
            "Lower vllm.ppo_servers, or set vllm.share_devices=true or rollout.engine=local."
        )
    if stage == "ppo" and settings.zero_stage == 3 and samples_in_process(recipe):
        raise UserError(
            "The local engine cannot sample from split weights. Set ppo.zero_stage=2, or rollout.engine=vllm."
        )
    engine = recipe.rollout.part("engine")
    follow = "use_weights" if recipe.ppo.full_weights else "use_adapter"
    if stage == "ppo" and ppo_uses_servers(recipe) and not engine.can(follow):
        raise engine.mistake(f"needs {follow}(folder) to follow the policy, or else in_process = True")
    if stage == "ppo" and shares_devices(recipe) and not (engine.can("sleep") and engine.can("wake")):
        raise engine.mistake("needs sleep() and wake() for vllm.share_devices")
