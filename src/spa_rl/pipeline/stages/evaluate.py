"""Evaluating a model on the test tasks."""

from contextlib import closing
from pathlib import Path

from spa_rl.data.episode import read_episodes, write_episodes
from spa_rl.eval.metrics import write_metrics
from spa_rl.pipeline.rendering import build_prompt, samplers_of
from spa_rl.pipeline.resuming import resumable_folder
from spa_rl.pipeline.run import Run
from spa_rl.rollout.endpoint import ChatEndpoint
from spa_rl.rollout.sampler import Sampler
from spa_rl.rollout.worker import RolloutWorker, count_mishaps
from spa_rl.runtime import ranks
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics


def evaluate_baseline(run: Run, out: Path) -> Metrics:
    with samplers_of(run, run.baseline_model).of_model(out) as sampler:
        return evaluate_on_test(run, out, sampler)


def evaluate_final(run: Run, out: Path) -> Metrics:
    with samplers_of(run, run.path("merged")).of_model(out) as sampler:
        return evaluate_on_test(run, out, sampler)


def evaluate_on_test(run: Run, out: Path, sampler: Sampler, **notes: str) -> Metrics:
    settings = run.recipe.eval
    tasks = [task for task in run.test_tasks for _ in range(settings.rollouts)]
    episodes = sampler.rollout_into(out, tasks, settings.temperature, run.recipe.seed_for("eval"), "evaluating")
    mishaps = count_mishaps(episodes)
    metrics = ranks.run_on_rank_zero(lambda: write_metrics(out, episodes, mishaps | run.source.identity | notes))
    return {key: metrics[key] for key in ("n_tasks", "avg_reward", "task_completion_rate")} | mishaps


def evaluate_endpoint(run: Run, url: str, model: str, out: Path) -> Metrics:
    if out.exists():
        raise UserError(f"{out} already exists. Choose another --out, or delete it.")
    fingerprint = run.recipe.fingerprint() | run.source.identity | {"model": model}
    with closing(ChatEndpoint(url, model, build_prompt(run), run.recipe.rollout.batch_size)) as chat:
        # The endpoint counts tokens, so the context has no limit of ours.
        worker = RolloutWorker(chat, chat, run.source.tasks, run.recipe.rollout, max_context=1 << 60)
        with resumable_folder(out, fingerprint) as folder:
            summary = evaluate_on_test(run, folder, Sampler(worker, shared=False), model=model)
            episodes = read_episodes(folder)
            for turn in (turn for episode in episodes for turn in episode.turns):
                turn.context_ids = []
                turn.reply_ids = []
            write_episodes(folder, episodes)
    return summary
