"""Play each test task once with a merged model."""

from pathlib import Path

from spa_rl.eval.metrics import METRICS_FILE, compute_metrics
from spa_rl.exploration.rollouts import count_mishaps
from spa_rl.exploration.sampler import model_sampler
from spa_rl.files import write_json
from spa_rl.run import Run, Summary
from spa_rl.training import ranks


def evaluate(run: Run, out: Path, model: str) -> Summary:
    tasks = run.test_tasks
    with model_sampler(run, run.path(model), out) as sampler:
        episodes = sampler.play_into(out, tasks, run.recipe.eval.temperature, run.seed("eval"), "evaluating")
    metrics, mishaps = compute_metrics(episodes), count_mishaps(episodes)
    ranks.on_main(lambda: write_json(out / METRICS_FILE, metrics | mishaps | run.identity))
    return {key: metrics[key] for key in ("n_tasks", "avg_reward", "task_completion_rate", "purchase_rate")} | mishaps
