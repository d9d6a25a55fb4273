"""Starting a stage's ranks, or leading those that DeepSpeed's launcher or torchrun has started."""

import gc
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel

from spa_rl.config.recipe import Recipe
from spa_rl.pipeline.layout import count_ranks
from spa_rl.pipeline.plan import Stage, stage_named
from spa_rl.pipeline.run import Run
from spa_rl.runtime import ranks, world
from spa_rl.runtime.errors import UserError, run_command
from spa_rl.runtime.files import write_text
from spa_rl.runtime.launcher import run_ranks
from spa_rl.runtime.log import Metrics

Result = TypeVar("Result")


class _Job(BaseModel):
    recipe: Recipe
    folder: Path
    places: dict[str, Path]
    sft_options: dict[str, Any]
    model_label: str | None
    stage: str
    out: Path

    def do(self) -> Metrics:
        return stage_named(self.recipe, self.stage).work(
            Run(self.recipe, self.folder, self.places, self.sft_options, self.model_label), self.out
        )


class _Outcome(BaseModel):
    summary: Metrics = {}
    error: str | None = None


def launch_stage(stage: Stage, run: Run, out: Path, starts_ranks: bool = True) -> Metrics:
    n_ranks = count_ranks(run.recipe, stage.name) if starts_ranks or world.LAUNCHED else 0
    if not n_ranks:
        summary = stage.work(run, out)
        gc.collect()
        torch.cuda.empty_cache()  # The next stage may want this GPU for a server.
        return summary
    job = _Job(
        recipe=run.recipe,
        folder=run.folder,
        places=run.places,
        sft_options=run.sft_options,
        model_label=run.model_label,
        stage=stage.name,
        out=out,
    )
    if world.LAUNCHED:
        ranks.run_on_rank_zero(lambda: job)
        return stage.work(run, out)
    return _on_new_ranks(job, n_ranks)


def lead(work: Callable[[], Result]) -> Result | None:
    """Under a launcher, rank 0 does the work, and the other ranks join it in each stage that it launches."""
    ranks.join()
    result = None
    if world.IS_MAIN:
        result = work()
        ranks.run_on_rank_zero(_no_job)
    else:
        while job := ranks.run_on_rank_zero(_no_job):
            job.do()
    ranks.leave()
    return result


def _no_job() -> _Job | None:
    return None


def _on_new_ranks(job: _Job, n_ranks: int) -> Metrics:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
        statuses = run_ranks([sys.executable, "-m", __name__, scratch], n_ranks)
        outcomes = [_Outcome.model_validate_json(path.read_bytes()) for path in sorted(folder.glob("*.outcome"))]
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise UserError(errors[0])
    if failed := next((status for status in statuses if status), None):
        cause = "It was killed, most often for want of RAM" if failed == -9 else "Its own message is above"
        raise UserError(
            f"Rank {statuses.index(failed)} of the {job.stage} stage ended with status {failed}. {cause}. "
            "`spa-rl doctor` shows the memory that each stage needs."
        )
    return outcomes[0].summary


def _be_a_rank(folder: Path) -> None:
    ranks.join()
    try:
        outcome = _Outcome(summary=_Job.model_validate_json((folder / "job.json").read_bytes()).do())
    except UserError as error:
        outcome = _Outcome(error=str(error))
    write_text(folder / f"{world.RANK}.outcome", outcome.model_dump_json())
    if outcome.error:
        sys.exit(2)  # The parent prints the message, once.
    ranks.leave()


if __name__ == "__main__":
    run_command(lambda: _be_a_rank(Path(sys.argv[1])))
