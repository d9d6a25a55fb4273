"""Steps 7, 8 and 14: rollouts of a merged model."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from spa_rl.data.episode import Message, read_episodes
from spa_rl.eval.metrics import METRICS_FILE
from spa_rl.manual import workspace
from spa_rl.manual.formats import evaluated_record, explored_record
from spa_rl.manual.shop import require_shop
from spa_rl.manual.steps import (
    command_on,
    recorded_places,
    require_replaceable,
    require_up_to_date,
    run_stage,
    stage_places,
    with_summary_file,
)
from spa_rl.models.batches import chunks
from spa_rl.models.hubs import require_model
from spa_rl.pipeline.execution import conclude
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.rendering import load_renderer
from spa_rl.pipeline.run import Run
from spa_rl.runtime.console import format_metrics, warn
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.files import read_json, write_json, write_text
from spa_rl.runtime.log import Metrics

_EPISODES_IN_A_FILE = 500


def evaluate() -> None:
    workspace.new_parser("Evaluate MODEL_PATH on the test tasks, into SAVE_PATH.").parse_args()
    run = workspace.enter()
    model = require_model(Path(os.environ.get("MODEL_PATH") or workspace.PLACES["merged"]))
    workspace.note_unused(["MODEL_NAME"] if "MODEL_NAME" in os.environ else [], "MODEL_PATH alone names the model.")
    folder = Path(os.environ.get("SAVE_PATH") or "eval/webshop_eval_qwen3")
    is_baseline = model.resolve() == stage_places()["sft_merged"].resolve()
    stage = stage_named(run.recipe, "eval_baseline" if is_baseline else "eval")
    run.places["sft_merged" if is_baseline else "merged"] = model
    run.places[stage.name] = require_replaceable(folder, METRICS_FILE, "logs/model_worker.log")
    require_shop(run)
    if is_baseline:
        require_up_to_date("sft_merged", model)
    elif model.resolve() == stage_places()["merged"].resolve() and "eval_baseline" in stage_places():
        require_up_to_date("eval_baseline", stage_places()["eval_baseline"])
    run_stage(
        run, stage, command_on(run, model), partial(_export_evaluation, load_renderer(run, model).prompt.preamble)
    )
    print(format_metrics(read_json(folder / METRICS_FILE)))
    _report(run)


def _export_evaluation(preamble: Sequence[Message], out: Path, summary: Metrics) -> Metrics:
    lines = []
    for episode in read_episodes(out):
        name = f"{episode.task}_{episode.rollout}" if episode.rollout else episode.task
        write_json(out / f"{name}.json", evaluated_record(preamble, episode))
        facts = {"task": episode.task, "reward": episode.outcome, "steps": len(episode.turns), "ending": episode.ending}
        lines.append(format_metrics(facts))
    lines.append(format_metrics(read_json(out / METRICS_FILE)))
    write_text(out / "log.txt", "\n".join(lines) + "\n")
    return summary


def _report(run: Run) -> None:
    run.places |= recorded_places()
    evaluations = [run.path(stage) for stage in ("eval_baseline", "eval")]
    if evaluations[0].resolve() != evaluations[1].resolve() and all(map(Path.exists, evaluations)):
        try:
            conclude(run)
        except UserError as error:
            warn(f"The evaluation is complete, but its report could not be written: {error}")


def explore() -> None:
    workspace.new_parser("Sample episodes on the training tasks with the merged SFT model.").parse_args()
    run = workspace.enter()
    model = require_model(run.path("sft_merged"))
    require_replaceable(run.path("explore"), "explore", "logs")
    require_shop(run)
    export = partial(_export_exploration, load_renderer(run, model).prompt.preamble)
    run_stage(run, stage_named(run.recipe, "explore"), command_on(run, model), export)


def _export_exploration(preamble: Sequence[Message], out: Path, summary: Metrics) -> Metrics:
    for number, episodes in enumerate(chunks(read_episodes(out), _EPISODES_IN_A_FILE)):
        records = [explored_record(preamble, episode) for episode in episodes]
        write_json(out / workspace.TRAJECTORIES.name / f"webshop_traj_{number}.json", records, indent=None)
    return with_summary_file({})(out, summary)
