"""Let the SFT model try training tasks, several times each."""

from pathlib import Path
from statistics import fmean

from spa_rl.console import track
from spa_rl.episode import write_episodes
from spa_rl.errors import UserError
from spa_rl.exploration.rollouts import Player, count_mishaps, in_task_order
from spa_rl.run import Run, Summary


def explore(run: Run, out: Path) -> Summary:
    settings = run.recipe.explore
    tasks = [task for task in run.exploration_tasks for _ in range(settings.rollouts)]
    played = Player.load(run, run.folder / "sft_merged").play(tasks, settings.temperature, run.seed("explore"))
    episodes = in_task_order(track(played, "exploring", len(tasks)))
    write_episodes(out, episodes)
    mishaps = count_mishaps(episodes)
    if len({episode.task for episode in episodes if episode.trainable}) < 2:
        raise UserError(f"Fewer than two tasks gave an episode to learn from: {mishaps['endings']}. See {out}.")
    return {
        "episodes": len(episodes),
        "untrainable": sum(not episode.trainable for episode in episodes),
        "avg_reward": fmean(episode.outcome for episode in episodes if episode.outcome is not None),
        **mishaps,
    }
