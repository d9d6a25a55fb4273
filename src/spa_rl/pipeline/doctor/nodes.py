"""The doctor's findings for several nodes: each node's work, how to split the nodes, and the links between them."""

from typing import Any

from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.cluster.node import Node
from spa_rl.pipeline.doctor.needs import Planner, planned_stages
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.run import Run
from spa_rl.runtime.log import read_stage_log

_ROUNDS_TO_JUDGE = 10


def describe_roles(recipe: Recipe) -> dict[str, int]:
    """Return a name for each kind of node, with the number of one node of that kind."""
    hardware = recipe.hardware
    if hardware.nodes == 1:
        return {"": 0}
    roles = {f"training ({hardware.training_nodes})": 0}
    return roles | ({f"rollout ({hardware.rollout_nodes})": hardware.nodes - 1} if hardware.rollout_nodes else {})


def advise_split(run: Run, planner: Planner | None) -> dict[str, Any]:
    """Say how many nodes the trainers need for their memory, and what the run's own log says of the balance."""
    recipe = run.recipe
    n_nodes = recipe.hardware.nodes
    advice = []
    if planner:
        fitting = [count for count in range(1, n_nodes + 1) if _trainers_fit(recipe, planner, count)]
        if not fitting:
            advice.append(f"The trainers do not fit even on all {n_nodes} nodes.")
        else:
            most = n_nodes - fitting[0]
            advice.append(f"The trainers fit on {fitting[0]} node(s), so hardware.rollout_nodes can be up to {most}.")
    if not (recipe.ppo.staleness and recipe.ppo.live_rounds) and recipe.hardware.rollout_nodes:
        advice.append(
            "At ppo.staleness=0 the two kinds of node take turns, so one kind is always idle. "
            "Set ppo.staleness=2, or else hardware.rollout_nodes=0."
        )
    elif recipe.hardware.rollout_nodes:
        advice.append(_balance(run))
    return {"ok": True, "found": " ".join(advice) or "Every node both samples and trains."}


def _trainers_fit(recipe: Recipe, planner: Planner, n_training: int) -> bool:
    split = recipe.changed({"hardware.rollout_nodes": recipe.hardware.nodes - n_training, "vllm.urls": None})
    return all(planner.fits(planner.need(split, stage)) for stage in planned_stages(split) if stage in TRAINERS)


def _balance(run: Run) -> str:
    lines = read_stage_log(run.path("ppo"))
    lines = [line for line in lines if "rollouts_waited_seconds" in line][-_ROUNDS_TO_JUDGE:]
    if not lines:
        return "After a few rounds of RL, run the doctor again with the run's --out, to see which side waits."
    seconds = sum(line["seconds"] for line in lines)
    trainer = sum(line["seconds_waiting"] + line["seconds_sampling"] for line in lines) / seconds
    rollouts = sum(line["rollouts_waited_seconds"] for line in lines) / seconds
    slower = "rollouts" if trainer > rollouts else "training"
    return (
        f"In the last {len(lines)} rounds the trainer waited {trainer:.0%} of the time, and the rollout nodes "
        f"{rollouts:.0%}. So give the next node to {slower}."
    )


def check_links(node: Node) -> dict[str, dict[str, Any]]:
    """Return on node 0 a finding for each other node, from the checks that the node makes when it joins a run."""
    findings = {}
    for number, found in node.wait_for_check_ins().items():
        works = (
            f"{found.host} ({found.address}) sees the run's folder and has the same settings. A round trip "
            f"takes {found.round_trip_seconds * 1e3:.2g} ms, and data moves at {found.bytes_per_second / 1e6:.0f} MB/s"
        )
        findings[f"Node {number}"] = {"ok": not found.problem, "found": found.problem or works}
    return findings
