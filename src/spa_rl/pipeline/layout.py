"""How each stage uses the devices: as ranks, as vLLM servers, or some of each."""

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import ShardedConfig
from spa_rl.rollout.placement import count_servers, ppo_uses_servers, samples_in_process
from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError

TRAINERS = ("sft", "prm", "ppo")


def count_ranks(recipe: Recipe, stage: str) -> int:
    """The ranks that the stage needs, or 0 if the command's own process can do the work."""
    if stage in TRAINERS:
        count = world.SIZE if world.LAUNCHED else recipe.hardware.devices - count_servers(recipe, stage)
        return count if count > 1 or getattr(recipe, stage).zero_stage or recipe.hardware.devices > 1 else 0
    if stage == "audit" and world.LAUNCHED:
        return world.SIZE  # They have just trained the estimator, and its passes expect them all.
    local_sampling = stage in ("eval_baseline", "explore", "eval") and samples_in_process(recipe)
    return recipe.hardware.devices if (local_sampling or stage == "rewards") and recipe.hardware.devices > 1 else 0


def check_trainer(recipe: Recipe, stage: str, n_ranks: int | None = None) -> None:
    """`n_ranks` is for a caller that starts no ranks of its own."""
    settings: ShardedConfig = getattr(recipe, stage)
    if not (world.LAUNCHED or n_ranks) and count_servers(recipe, stage) >= recipe.hardware.devices:
        raise UserError(
            f"PPO's {recipe.vllm.ppo_servers} servers leave none of the {recipe.hardware.devices} devices to train. "
            "Lower vllm.ppo_servers, or set rollout.engine=local."
        )
    if stage == "ppo" and settings.zero_stage == 3 and samples_in_process(recipe):
        raise UserError(
            "The local engine cannot sample from split weights. Set ppo.zero_stage=2, or rollout.engine=vllm."
        )
    engine = recipe.rollout.part("engine")
    if stage == "ppo" and ppo_uses_servers(recipe) and not engine.can("use_adapter"):
        raise engine.mistake("needs use_adapter(folder) to follow the policy, or else in_process = True")
