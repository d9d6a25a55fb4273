"""Steps 7, 8 and 14: playing tasks with a merged model."""

import os
from pathlib import Path

from spa_rl.data.episode import read_episodes
from spa_rl.data.records import EPISODES_FILE
from spa_rl.eval.metrics import METRICS_FILE
from spa_rl.manual import workspace
from spa_rl.manual.formats import evaluated_record, explored_record
from spa_rl.models.batches import chunks
from spa_rl.models.hubs import require_model
from spa_rl.pipeline.doctor.checks import check_packages
from spa_rl.pipeline.launch import launch_stage
from spa_rl.pipeline.plan import stage_named
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.experts import load_renderer
from spa_rl.runtime.console import format_metrics
from spa_rl.runtime.files import read_json, write_json

_EPISODES_IN_A_FILE = 500


def evaluate() -> None:
    workspace.new_parser("Evaluate MODEL_PATH on the test tasks, into SAVE_PATH.").parse_args()
    run = workspace.enter()
    model = run.places["merged"] = require_model(Path(os.environ.get("MODEL_PATH") or workspace.PLACES["merged"]))
    workspace.note_unused(["MODEL_NAME"] if "MODEL_NAME" in os.environ else [], "MODEL_PATH alone names the model.")
    folder = Path(os.environ.get("SAVE_PATH") or "eval/webshop_eval_qwen3")
    made_from = workspace.command_on(run, model)
    with workspace.replacing(folder, METRICS_FILE, "logs/model_worker.log", made_from=made_from) as out:
        _play(run, "eval", out)
        preamble = load_renderer(run, model).prompt.preamble
        lines = []
        for episode in read_episodes(out):
            name = f"{episode.task}_{episode.rollout}" if episode.rollout else episode.task
            write_json(out / f"{name}.json", evaluated_record(preamble, episode))
            metrics = {
                "task": episode.task,
                "reward": episode.outcome,
                "steps": len(episode.turns),
                "ending": episode.ending,
            }
            lines.append(format_metrics(metrics))
        lines.append(format_metrics(read_json(out / METRICS_FILE)))
        (out / "log.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(lines[-1])


def explore() -> None:
    workspace.new_parser("Sample episodes on the training tasks with the merged SFT model.").parse_args()
    run = workspace.enter()
    model = require_model(run.path("sft_merged"))
    with workspace.replacing(run.path("explore"), "explore", "logs", made_from=workspace.command_on(run, model)) as out:
        workspace.report(_play(run, "explore", out), out)
        preamble = load_renderer(run, model).prompt.preamble
        for number, episodes in enumerate(chunks(read_episodes(out), _EPISODES_IN_A_FILE)):
            records = [explored_record(preamble, episode) for episode in episodes]
            write_json(out / workspace.TRAJECTORIES.name / f"webshop_traj_{number}.json", records, indent=None)
        (out / EPISODES_FILE).unlink()


def _play(run: Run, stage: str, out: Path) -> Metrics:
    check_packages(run, [stage])
    workspace.find_shop(run, required=True)
    return launch_stage(stage_named(run.recipe, stage), run, out)
