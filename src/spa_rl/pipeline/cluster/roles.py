"""Every node runs the same command. Here node 0 takes the lead, and each other node follows its orders."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from spa_rl.config.recipe import Recipe
from spa_rl.pipeline import launch
from spa_rl.pipeline.cluster.node import TICK_SECONDS, Node, open_node, report_problem
from spa_rl.pipeline.cluster.place import find_place
from spa_rl.runtime import world
from spa_rl.runtime.console import say
from spa_rl.runtime.errors import STOP_ASKED, UserError
from spa_rl.runtime.folders import locked

Result = TypeVar("Result")


def on_every_node(
    recipe: Recipe, folder: Path, lead: Callable[[Node], Result], check_machine: Callable[[], object]
) -> Result | None:
    """Call `lead` on node 0, and return its result there. Each other node calls `check_machine`, and then follows."""
    place = find_place(recipe.hardware.nodes)
    world.forget_launcher()
    STOP_ASKED.clear()
    if place.node:
        with open_node(recipe, place, folder) as node:
            _follow(node, check_machine)
        return None
    with locked(folder), open_node(recipe, place, folder) as node:
        ending = "failed"
        try:
            result = lead(node)
            ending = "finished"
            return result
        except KeyboardInterrupt:
            ending = "stopped"
            raise
        finally:
            node.end_run(ending)


def _follow(node: Node, check_machine: Callable[[], object]) -> None:
    trains = node.number < node.recipe.hardware.training_nodes
    try:
        if problem := node.check_in(check_machine).problem:
            raise UserError(f"Node {node.number} is not ready. {problem}")
        say(
            f"Node {node.number} has joined as a {'training' if trains else 'rollout'} node. Node 0 shows the progress."
        )
        done = ""
        while not node.ending:
            if trains and node.stage_id != done:
                done = node.stage_id
                order = node.cluster.read_order(done, launch.StageOrder)
                if order.ranks_on_each_node:
                    launch.on_new_ranks(order, node)
            else:
                node.require_training_nodes()
                time.sleep(TICK_SECONDS)
    except dist.DistError as error:
        raise UserError(f"Node {node.number} has lost node 0 ({str(error).splitlines()[0]}).") from error
    except UserError as error:
        if not node.ending:
            report_problem(node, error)
            raise
    if node.ending == "stopped":
        raise KeyboardInterrupt
    if node.ending == "failed":
        raise UserError("The run has failed on node 0, whose message says why.")
