"""Carrying out one stage. Every route comes through here: a run, a study, the manual's steps and the Python API."""

import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from spa_rl.algorithms.shaping import why_credit_is_idle
from spa_rl.config.presets import describe_algorithm
from spa_rl.config.recipe import Recipe
from spa_rl.data.stage_records import COMPARISON_FILE, StageRecord
from spa_rl.eval.compare import compare
from spa_rl.eval.metrics import METRICS_FILE
from spa_rl.optim.checkpoints import LAST, resume_from_last
from spa_rl.pipeline.cluster.node import Node
from spa_rl.pipeline.launch import launch_stage
from spa_rl.pipeline.layout import TRAINERS
from spa_rl.pipeline.plan import Stage
from spa_rl.pipeline.resuming import resumable_folder
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.trackers import tracking
from spa_rl.report.page import REPORT_FILE, write_live_report, write_report
from spa_rl.runtime.console import format_metrics, say, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import write_json, write_text
from spa_rl.runtime.folders import RESUME
from spa_rl.runtime.heartbeat import repeating
from spa_rl.runtime.integrity import lengths_in
from spa_rl.runtime.log import Metrics

RECIPE_FILE = "recipe.toml"
_SECONDS_BETWEEN_REPORTS = 60
_MOST_SHARE_FOR_REPORTS = 0.02
_RATE_OF_A_LORA = 1e-5
_LIBRARIES = ("spa-rl", "torch", "transformers", "peft", "trl")


@dataclass
class StageExecutor:
    run: Run
    # False where the user has started the ranks, even if that is one process with no launcher.
    starts_ranks: bool = True
    # Adds files to a stage's folder before it is whole, and returns its summary.
    export: Callable[[Path, Metrics], Metrics] = lambda out, summary: summary
    # Whether stopped work that was begun with other settings may be deleted.
    overwrite: bool = False
    # Node 0, in a run that has several nodes.
    node: Node | None = None
    started: str = field(default_factory=lambda: time.strftime("%Y-%m-%d-%H%M%S"))

    def execute(
        self, stage: Stage, fingerprint: dict[str, Any], same_id: str | None = None, continues: str | None = None
    ) -> str:
        """Returns the id of its result."""
        run = self.run
        if run.recipe.hardware.nodes > 1 and not self.node:
            raise UserError("This command uses one node. Set hardware.nodes=1 and hardware.rollout_nodes=0.")
        say(stage.name, style="bold")
        started = time.monotonic()
        with resumable_folder(run.path(stage.name), fingerprint, self.overwrite) as out:
            if continues:
                resume_from_last(run.path(stage.name), out)
            trackers = tracking(run.recipe, run.path("trackers"), stage.name, out)
            with (
                trackers if stage.name in TRAINERS else nullcontext(),
                repeating(partial(self._refresh_report, stage), after=_SECONDS_BETWEEN_REPORTS),
            ):
                summary = self.export(out, launch_stage(stage, run, out, self.starts_ranks, self.node))
            record = StageRecord(
                id=same_id or uuid.uuid4().hex,
                made_from=fingerprint,
                libraries={name: version(name) for name in _LIBRARIES},
                seconds=round(time.monotonic() - started, 1),
                summary=summary,
                lengths=lengths_in(out, without=(RESUME, LAST)),
                continues=continues,
            )
            record.write(out)
            self._keep_earlier_scores(stage)
            write_text(run.folder / RECIPE_FILE, run.recipe.as_toml())
        say(f"  {format_metrics(summary | {'seconds': record.seconds})}")
        return record.id

    def _refresh_report(self, stage: Stage) -> float:
        """Write the report of the run so far, and return how long to wait before the next one."""
        started = time.monotonic()
        try:
            self._keep_earlier_report()
            write_live_report(self.run.folder, self.run.recipe, stage.name)
        except (UserError, OSError) as error:
            warn(f"The report could not be refreshed, and the run goes on. {error}")
        return max(_SECONDS_BETWEEN_REPORTS, (time.monotonic() - started) / _MOST_SHARE_FOR_REPORTS)

    def _keep_earlier_scores(self, stage: Stage) -> None:
        """Keep the scores that the stage replaces or outdates. They are small, and may have been quoted."""
        run = self.run
        if (run.path(stage.name) / METRICS_FILE).is_file():
            shutil.copytree(run.path(stage.name), self._earlier / stage.name, dirs_exist_ok=True)
        self._keep_earlier_report()
        self._move_to_earlier(COMPARISON_FILE)

    def _keep_earlier_report(self) -> None:
        """Keep the report of a finished run. A report that was written on the way is simply replaced."""
        if (self.run.folder / COMPARISON_FILE).exists() and not (self._earlier / REPORT_FILE).exists():
            self._move_to_earlier(REPORT_FILE)

    def _move_to_earlier(self, name: str) -> None:
        if (self.run.folder / name).exists():
            self._earlier.mkdir(parents=True, exist_ok=True)
            (self.run.folder / name).replace(self._earlier / name)

    @property
    def _earlier(self) -> Path:
        return self.run.folder / "earlier" / self.started


def announce_algorithm(recipe: Recipe) -> None:
    say(describe_algorithm(recipe.flat()))
    if recipe.ppo.full_weights:
        say(f"RL trains all weights, at ppo.learning_rate={recipe.ppo.learning_rate:g}.")
    if recipe.ppo.live_rounds and recipe.rewards.pays_for_idling:
        warn("These rewards pay for any valid step, so live rounds learn to idle. Set rewards.grounding_baseline=1.")
    if recipe.ppo.full_weights and recipe.model.name and recipe.ppo.learning_rate >= _RATE_OF_A_LORA:
        rate = recipe.ppo.learning_rate
        warn(
            f"A rate of {rate:g} suits a LoRA, and is probably too high for training all the weights. "
            "A usual value is ppo.learning_rate=1e-6."
        )
    if reason := why_credit_is_idle(recipe):
        method = "The estimator" if recipe.rewards.credit == "progress" else str(recipe.rewards.part("credit"))
        warn(f"{method} has no effect on any advantage: {reason}. To save its cost, set rewards.credit=outcome.")


def conclude(run: Run) -> dict[str, Any]:
    """Compare the two evaluations, and write the report."""
    comparison = compare(run.path("eval_baseline"), run.path("eval"))
    write_json(run.folder / COMPARISON_FILE, comparison)
    write_report([run.folder], run.folder / REPORT_FILE)
    say(f"Wrote {run.folder / REPORT_FILE}")
    return comparison
