"""How each stage uses the devices: as ranks, as vLLM servers, or some of each."""

from spa_rl.config.recipe import Recipe
from spa_rl.config.training import ShardedConfig
from spa_rl.rollout.placement import (
    SAMPLING_STAGES,
    count_devices_that_only_serve,
    nodes_with_samplers,
    ppo_uses_servers,
    samples_in_process,
    shares_devices,
    starts_servers,
)
from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError

TRAINERS = ("sft", "prm", "ppo")


def count_ranks(recipe: Recipe, stage: str) -> int:
    """Count the stage's ranks on all training nodes together. 0 means that the command's own process does the work."""
    hardware = recipe.hardware
    n_devices = hardware.devices * hardware.training_nodes
    if stage in TRAINERS:
        free = n_devices - count_devices_that_only_serve(recipe, stage) * hardware.training_nodes
        count = world.SIZE if world.LAUNCHED else free
        return count if count > 1 or getattr(recipe, stage).zero_stage or n_devices > 1 else 0
    if stage == "audit" and world.LAUNCHED:
        return world.SIZE  # They have just trained the estimator, and its passes expect them all.
    local_sampling = stage in SAMPLING_STAGES and samples_in_process(recipe) and not nodes_with_samplers(recipe, stage)
    return n_devices if (local_sampling or stage == "rewards") and n_devices > 1 else 0


def check_servers(recipe: Recipe) -> None:
    width = recipe.vllm.tensor_parallel
    if starts_servers(recipe) and recipe.hardware.devices % width:
        raise UserError(
            f"hardware.devices ({recipe.hardware.devices}) must be a multiple of vllm.tensor_parallel ({width}), "
            "since each server takes that many GPUs of one node."
        )


def check_trainer(recipe: Recipe, stage: str, n_ranks: int | None = None) -> None:
    """`n_ranks` is for a caller that starts no ranks of its own."""
    settings: ShardedConfig = getattr(recipe, stage)
    if not (world.LAUNCHED or n_ranks) and count_devices_that_only_serve(recipe, stage) >= recipe.hardware.devices:
        raise UserError(
            f"RL's {recipe.vllm.ppo_servers} servers leave none of the {recipe.hardware.devices} devices to train. "
            "Lower vllm.ppo_servers, or set vllm.share_devices=true or rollout.engine=local."
        )
    if (
        stage == "ppo"
        and settings.zero_stage == 3
        and samples_in_process(recipe)
        and not nodes_with_samplers(recipe, stage)
    ):
        raise UserError(
            "The local engine cannot sample from split weights. Set ppo.zero_stage=2, or rollout.engine=vllm."
        )
    engine = recipe.rollout.part("engine")
    follow = "use_weights" if recipe.ppo.full_weights else "use_adapter"
    if stage == "ppo" and ppo_uses_servers(recipe) and not engine.can(follow):
        raise engine.mistake(f"needs {follow}(folder) to follow the policy, or else in_process = True")
    if stage == "ppo" and shares_devices(recipe) and not (engine.can("sleep") and engine.can("wake")):
        raise engine.mistake("needs sleep() and wake() for vllm.share_devices")
