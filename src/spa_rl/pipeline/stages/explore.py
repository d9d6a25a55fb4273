"""Let the SFT model try training tasks, several times each."""

from pathlib import Path
from statistics import fmean

from spa_rl.data.episode import Episode, read_episodes, write_episodes
from spa_rl.pipeline.rendering import rollouts_of
from spa_rl.pipeline.run import Run
from spa_rl.rollout.worker import ending_metrics
from spa_rl.runtime import ranks
from spa_rl.runtime.errors import UserError
from spa_rl.runtime.log import Metrics
from spa_rl.runtime.seeds import derive_seed


def explore(run: Run, out: Path) -> Metrics:
    settings = run.recipe.explore
    tasks = [task for task in run.exploration_tasks for _ in range(settings.rollouts)]
    seed = run.recipe.seed_for("explore")
    with rollouts_of(run, run.baseline_model).workers(out) as workers:
        episodes = workers.play_with_journal(out, tasks, settings.temperature, seed, "exploring")
    ranks.run_on_rank_zero(lambda: write_episodes(out, episodes))
    mishaps = ending_metrics(episodes)
    if len({episode.task for episode in episodes if episode.trainable}) < 2:
        raise UserError(
            f"Fewer than two tasks have an episode that can be trained on: {mishaps['endings']}. See {out}."
        )
    return {
        "episodes": len(episodes),
        "untrainable": sum(not episode.trainable for episode in episodes),
        "avg_reward": fmean(episode.outcome for episode in episodes if episode.outcome is not None),
        **mishaps,
    }


def explored_episodes(run: Run) -> list[Episode]:
    """Return the episodes that later stages learn from. `explore.used_episodes` takes whole tasks, in a fixed order."""
    episodes = read_episodes(run.path("explore"))
    wanted = run.recipe.explore.used_episodes
    if wanted is not None:
        if wanted > len(episodes):
            raise UserError(f"explore.used_episodes is {wanted}, but {len(episodes)} were explored. Lower it.")
        episodes = sorted(episodes, key=lambda episode: derive_seed(episode.task))[:wanted]
    return [episode for episode in episodes if episode.trainable]
