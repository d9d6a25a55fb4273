"""The stages that train the policy, and those that merge what they learned."""

from pathlib import Path

from spa_rl.config.presets import algorithm_title
from spa_rl.data.episode import read_episodes
from spa_rl.data.records import EPISODES_FILE, read_records
from spa_rl.data.tool_calls import Schema
from spa_rl.envs.task_pool import TaskPool
from spa_rl.models.adapters import name_base
from spa_rl.models.hubs import fetch_model
from spa_rl.models.loading import compute_dtype
from spa_rl.models.merging import merge
from spa_rl.models.model_card import write_model_card
from spa_rl.pipeline.rendering import build_prompt, load_renderer, rollouts_of
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.rollout.demonstrations import Demonstrations
from spa_rl.runtime import ranks
from spa_rl.runtime.console import warn
from spa_rl.runtime.log import Metrics
from spa_rl.trainers.pretrain.loop import pretrain
from spa_rl.trainers.rl.loop import RlInputs, train_rl
from spa_rl.trainers.rl.offline import tasks_sometimes_passed
from spa_rl.trainers.sft.loop import train_sft


def pretrain_base(run: Run, out: Path) -> Metrics:
    return pretrain(run.recipe, run.source.tasks, build_prompt(run), read_episodes(run.path("experts")), out)


def fine_tune(run: Run, out: Path) -> Metrics:
    ranks.run_on_rank_zero(lambda: fetch_model(run.base_model))  # One download, and one progress bar.
    experts = read_episodes(run.path("experts"))
    metrics = train_sft(run.recipe, fetch_model(run.base_model), build_prompt(run), experts, out, run.sft_options)
    ranks.run_on_rank_zero(lambda: name_base(out, run.recipe.model.name or run.path("base")))
    return metrics


def reinforce(run: Run, out: Path) -> Metrics:
    rollouts = rollouts_of(run, run.baseline_model)
    experts = None
    if run.recipe.ppo.add_experts:
        experts = Demonstrations(run.recipe, run.source, rollouts.renderer, read_episodes(run.path("experts")))
    inputs = RlInputs(
        recipe=run.recipe,
        rollouts=rollouts,
        experts=experts,
        offline=read_episodes(run.path("rewards")) if run.recipe.ppo.stored_epochs else [],
        pool=ranks.run_on_rank_zero(lambda: task_pool(run, experts)) if run.recipe.ppo.live_rounds else TaskPool([]),
        dev_tasks=ranks.run_on_rank_zero(lambda: run.dev_tasks),
        credit_folder=run.path("prm"),
    )
    metrics = train_rl(inputs, out)
    base = run.path("sft_merged") if run.recipe.uses_sft else run.recipe.model.name or run.path("base")
    ranks.run_on_rank_zero(lambda: name_base(out, base))
    return metrics


def task_pool(run: Run, experts: Demonstrations | None = None) -> TaskPool:
    settings = run.recipe.ppo
    tasks = run.source.splits.train if settings.task_pool == "all" else tasks_sometimes_passed(explored_episodes(run))
    if experts:
        tasks = sorted(set(tasks).intersection(experts.tasks))
    if len(tasks) < settings.episodes_per_round // settings.rollouts_per_task:
        warn(f"RL has only {len(tasks)} training tasks, so a round will repeat some of them.")
    return run.source.pool_of(tasks)


def merge_sft(run: Run, out: Path) -> Metrics:
    return merge_adapter(run, fetch_model(run.base_model), run.path("sft"), "SFT", out)


def merge_ppo(run: Run, out: Path) -> Metrics:
    return merge_adapter(run, run.baseline_model, run.path("ppo"), algorithm_title(run.recipe.flat()), out)


def merge_adapter(run: Run, base: Path, adapter: Path, trainer: str, out: Path) -> Metrics:
    renderer = load_renderer(run, base, adapter)
    merge(base, adapter, out, compute_dtype(run.recipe.model), renderer)
    write_model_card(out, run.recipe, run.source.title, trainer, renderer, _tools_in_training(run))
    return {}


def _tools_in_training(run: Run) -> list[Schema]:
    """Return the tools of a recorded episode, since an agent program names its tools only in its calls."""
    for stage in ("eval_baseline", "experts"):
        if (file := run.path(stage) / EPISODES_FILE).is_file():
            return next(read_records(file, lambda episode: episode.get("tools", [])), [])
    return []
