"""Let the SFT model try training tasks, several times each."""

from pathlib import Path
from statistics import fmean

from spa_rl.data.episode import Episode, read_episodes
from spa_rl.pipeline.rendering import samplers_of
from spa_rl.pipeline.run import Run
from spa_rl.rollout.worker import count_mishaps
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.seeds import derive_seed


def explore(run: Run, out: Path) -> Metrics:
    settings = run.recipe.explore
    tasks = [task for task in run.exploration_tasks for _ in range(settings.rollouts)]
    with samplers_of(run, run.baseline_model).of_model(out) as sampler:
        episodes = sampler.rollout_into(out, tasks, settings.temperature, run.recipe.seed_for("explore"), "exploring")
    mishaps = count_mishaps(episodes)
    if len({episode.task for episode in episodes if episode.trainable}) < 2:
        raise UserError(f"Fewer than two tasks gave an episode to learn from: {mishaps['endings']}. See {out}.")
    return {
        "episodes": len(episodes),
        "untrainable": sum(not episode.trainable for episode in episodes),
        "avg_reward": fmean(episode.outcome for episode in episodes if episode.outcome is not None),
        **mishaps,
    }


def explored_episodes(run: Run) -> list[Episode]:
    """Those that later stages learn from. `explore.used_episodes` goes task by task, in one fixed order."""
    episodes = read_episodes(run.path("explore"))
    wanted = run.recipe.explore.used_episodes
    if wanted is not None:
        if wanted > len(episodes):
            raise UserError(f"explore.used_episodes is {wanted}, but {len(episodes)} were explored. Lower it.")
        episodes = sorted(episodes, key=lambda episode: derive_seed(episode.task))[:wanted]
    return [episode for episode in episodes if episode.trainable]
