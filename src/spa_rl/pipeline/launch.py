"""Starting a stage's ranks, or leading those that DeepSpeed's launcher or torchrun has started."""

import gc
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel

from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.cluster.node import TICK_SECONDS, Node
from spa_rl.pipeline.cluster.supervisor import STAGE_KEY
from spa_rl.pipeline.layout import count_ranks
from spa_rl.pipeline.plan import Stage, plan, stage_named
from spa_rl.pipeline.run import Run
from spa_rl.runtime import ranks, world
from spa_rl.runtime.errors import UserError, run_command
from spa_rl.runtime.files import write_text
from spa_rl.runtime.heartbeat import beating
from spa_rl.runtime.launcher import NodeOfRanks, run_ranks
from spa_rl.runtime.log import Metrics

Result = TypeVar("Result")


class StageOrder(BaseModel):
    """Everything that another process needs in order to join in a stage."""

    recipe: Recipe
    folder: Path
    places: dict[str, Path]
    sft_options: dict[str, Any]
    model_label: str | None
    stage: str
    out: Path
    ranks_on_each_node: int
    # The name under which the ranks of several nodes meet in the store.
    meeting: str

    @property
    def run(self) -> Run:
        return Run(self.recipe, self.folder, self.places, self.sft_options, self.model_label)

    def do(self) -> Metrics:
        return _work_on(stage_named(self.recipe, self.stage), self.run, self.out)


class _Outcome(BaseModel):
    summary: Metrics = {}
    error: str | None = None


def launch_stage(stage: Stage, run: Run, out: Path, starts_ranks: bool = True, node: Node | None = None) -> Metrics:
    """`node` is given on node 0 of a run that has several nodes."""
    n_ranks = count_ranks(run.recipe, stage.name) if starts_ranks or world.LAUNCHED else 0
    order = StageOrder(
        recipe=run.recipe,
        folder=run.folder,
        places=run.places,
        sft_options=run.sft_options,
        model_label=run.model_label,
        stage=stage.name,
        out=out,
        ranks_on_each_node=n_ranks // run.recipe.hardware.training_nodes,
        meeting=uuid.uuid4().hex,
    )
    if node:
        node.require_training_nodes()
        node.store.set(STAGE_KEY, node.cluster.write_order(order))
    if not n_ranks:
        summary = _work_on(stage, run, out)
        gc.collect()
        torch.cuda.empty_cache()  # The next stage may want this GPU for a server.
        return summary
    if world.LAUNCHED:
        ranks.run_on_rank_zero(lambda: order)
        return _work_on(stage, run, out)
    return on_new_ranks(order, node)


def _work_on(stage: Stage, run: Run, out: Path) -> Metrics:
    names = [own.name for own in plan(run.recipe)]
    with beating(out, later_stages=names[names.index(stage.name) + 1 :] if stage.name in names else []):
        return stage.work(run, out)


def lead(work: Callable[[], Result]) -> Result | None:
    """Do the work on rank 0. Under a launcher, the other ranks join rank 0 in each stage that it launches."""
    ranks.join()
    result = None
    if world.IS_MAIN:
        result = work()
        ranks.run_on_rank_zero(_no_order)
    else:
        while order := ranks.run_on_rank_zero(_no_order):
            order.do()
    ranks.leave()
    return result


def _no_order() -> StageOrder | None:
    return None


def on_new_ranks(order: StageOrder, node: Node | None) -> Metrics:
    """Start this machine's ranks for a stage, and wait for them."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "order.json").write_text(order.model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-m", __name__, scratch]
        statuses = run_ranks(command, order.ranks_on_each_node, _node_of_ranks(order, node) if node else NodeOfRanks())
        outcomes = [_Outcome.model_validate_json(path.read_bytes()) for path in sorted(folder.glob("*.outcome"))]
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise UserError(errors[0])
    if failed := next((status for status in statuses if status), None):
        if node and node.number == 0 and order.recipe.hardware.training_nodes > 1:
            time.sleep(10 * TICK_SECONDS)  # If another node failed first, its message is the useful one.
            node.require_training_nodes()
        cause = "It was killed, probably because RAM ran out" if failed == -9 else "Its own message is above"
        raise UserError(
            f"Rank {statuses.index(failed)} of the {order.stage} stage ended with status {failed}. {cause}. "
            "`spa-rl doctor` shows the memory that each stage needs. The same command resumes the run."
        )
    return outcomes[0].summary


def _node_of_ranks(order: StageOrder, node: Node) -> NodeOfRanks:
    n_nodes = order.recipe.hardware.training_nodes
    variables = node.cluster.as_environment()
    if n_nodes > 1:
        variables |= node.rank_variables() | {world.MEETING_VARIABLE: order.meeting}
    return NodeOfRanks(node.number, n_nodes, variables, node.require_training_nodes)


def _be_a_rank(folder: Path) -> None:
    ranks.join()
    try:
        outcome = _Outcome(summary=StageOrder.model_validate_json((folder / "order.json").read_bytes()).do())
    except UserError as error:
        outcome = _Outcome(error=str(error))
    write_text(folder / f"{world.RANK}.outcome", outcome.model_dump_json())
    if outcome.error:
        sys.exit(2)  # The parent prints the message, once.
    ranks.leave()


if __name__ == "__main__":
    run_command(lambda: _be_a_rank(Path(sys.argv[1])))
