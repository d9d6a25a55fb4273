"""Play the test tasks with a merged model."""

from pathlib import Path

from spa_rl.eval.metrics import write_metrics
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.rollout.sampler import Sampler, model_sampler
from spa_rl.rollout.worker import count_mishaps
from spa_rl.runtime import ranks


def evaluate_baseline(run: Run, out: Path) -> Metrics:
    with model_sampler(run, run.baseline_model, out) as sampler:
        return evaluate_on_test(run, out, sampler)


def evaluate_final(run: Run, out: Path) -> Metrics:
    with model_sampler(run, run.path("merged"), out) as sampler:
        return evaluate_on_test(run, out, sampler)


def evaluate_on_test(run: Run, out: Path, sampler: Sampler, **notes: str) -> Metrics:
    settings = run.recipe.eval
    tasks = [task for task in run.test_tasks for _ in range(settings.rollouts)]
    episodes = sampler.rollout_into(out, tasks, settings.temperature, run.seed("eval"), "evaluating")
    mishaps = count_mishaps(episodes)
    metrics = ranks.run_on_rank_zero(lambda: write_metrics(out, episodes, mishaps | run.identity | notes))
    return {key: metrics[key] for key in ("n_tasks", "avg_reward", "task_completion_rate")} | mishaps
