"""Play each test task once with a merged model."""

from pathlib import Path

from spa_rl.console import track
from spa_rl.episode import write_episodes
from spa_rl.eval.metrics import METRICS_FILE, compute_metrics
from spa_rl.exploration.rollouts import Player, count_mishaps, in_task_order
from spa_rl.files import write_json
from spa_rl.run import Run, Summary


def evaluate(run: Run, out: Path, model: str) -> Summary:
    played = Player.load(run, run.folder / model).play(run.test_tasks, run.recipe.eval.temperature, run.seed("eval"))
    episodes = in_task_order(track(played, "evaluating", len(run.test_tasks)))
    write_episodes(out, episodes)
    metrics, mishaps = compute_metrics(episodes), count_mishaps(episodes)
    write_json(out / METRICS_FILE, metrics | mishaps | run.tasks.identity)
    return {key: metrics[key] for key in ("n_tasks", "avg_reward", "task_completion_rate", "purchase_rate")} | mishaps
