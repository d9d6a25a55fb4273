"""Where sampling runs: on the ranks, on servers beside them, or in samplers on several nodes.

Both the launcher and the doctor read the layout from here. Counts of devices and servers are for one node.
"""

from spa_rl.config.recipe import Recipe

SAMPLING_STAGES = ("eval_baseline", "explore", "ppo", "eval")


def samples_in_process(recipe: Recipe) -> bool:
    return bool(recipe.rollout.part("engine").says("in_process"))


def ppo_uses_servers(recipe: Recipe) -> bool:
    """Whether RL samples on servers. If only dev checks are sampled, the ranks do that, so that no GPU sits idle."""
    needed = recipe.ppo.live_rounds or recipe.vllm.urls or recipe.ppo.zero_stage == 3 or shares_devices(recipe)
    return not samples_in_process(recipe) and bool(needed or recipe.hardware.rollout_nodes)


def shares_devices(recipe: Recipe) -> bool:
    """Whether each of PPO's devices has a rank and a server, which take turns."""
    return recipe.vllm.share_devices and starts_servers(recipe) and not recipe.hardware.rollout_nodes


def samples_during_updates(recipe: Recipe) -> bool:
    """Whether sampling goes on during an update. On shared devices, unfinished episodes pause until the update ends."""
    return bool(recipe.ppo.staleness and recipe.ppo.live_rounds) and not shares_devices(recipe)


def count_devices_that_only_serve(recipe: Recipe, stage: str) -> int:
    """Count the devices of a training node that are kept from the ranks."""
    if stage != "ppo" or shares_devices(recipe) or recipe.hardware.rollout_nodes:
        return 0
    return count_server_devices(recipe, stage)


def count_server_devices(recipe: Recipe, stage: str) -> int:
    return count_servers(recipe, stage) * recipe.vllm.tensor_parallel


def count_servers(recipe: Recipe, stage: str) -> int:
    """Count the servers that the stage starts on each node that samples."""
    if not starts_servers(recipe) or stage not in SAMPLING_STAGES:
        return 0
    if stage == "ppo" and not shares_devices(recipe) and not recipe.hardware.rollout_nodes:
        return recipe.vllm.ppo_servers if ppo_uses_servers(recipe) else 0
    return recipe.hardware.devices // recipe.vllm.tensor_parallel


def nodes_with_samplers(recipe: Recipe, stage: str) -> range:
    """Return the nodes that run samplers in this stage. With none, the stage's own processes do any sampling."""
    hardware = recipe.hardware
    if hardware.nodes == 1 or stage not in SAMPLING_STAGES or recipe.vllm.urls:
        return range(0)
    if stage != "ppo":
        return range(hardware.nodes)
    if hardware.rollout_nodes:
        return range(hardware.training_nodes, hardware.nodes)
    return range(hardware.nodes if ppo_uses_servers(recipe) or samples_during_updates(recipe) else 0)


def devices_of_samplers(recipe: Recipe, stage: str) -> list[range]:
    """Return the devices of each sampler on one node. An engine in the sampler's own process uses one device."""
    n_devices = recipe.hardware.devices
    if samples_in_process(recipe):
        return [range(device, device + 1) for device in range(n_devices)]
    return [range(n_devices - count_server_devices(recipe, stage), n_devices)]


def starts_servers(recipe: Recipe) -> bool:
    return bool(recipe.rollout.part("engine").says("starts_servers")) and not recipe.vllm.urls
