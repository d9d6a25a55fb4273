"""Reading the trained estimator: each turn's progress, and from it the stored episodes' rewards."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from transformers import PreTrainedModel

from spa_rl.algorithms.shaping import add_rewards, sample_for_ppo
from spa_rl.data.episode import Episode, write_episodes
from spa_rl.models.batches import micro_batches
from spa_rl.models.estimator import load_estimator, progress
from spa_rl.models.loading import compute_dtype
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.runtime import ranks


@torch.no_grad()
def add_progress(
    estimator: PreTrainedModel, episodes: Sequence[Episode], micro_batch_tokens: int, label: str | None = None
) -> None:
    """Fill in each turn's `progress`, on every rank."""
    parts = micro_batches(estimator, episodes, micro_batch_tokens)
    results = ranks.map_gather(lambda part: [turns.tolist() for turns in progress(estimator, part)], parts, label)
    for part, estimates in zip(parts, results, strict=True):
        for episode, turn_progress in zip(part, estimates, strict=True):
            for turn, added in zip(episode.turns, turn_progress, strict=True):
                turn.progress = added


def reward_exploration(run: Run, out: Path) -> Metrics:
    explored = explored_episodes(run)
    episodes = sample_for_ppo(explored, run.recipe)
    if run.recipe.rewards.credit == "progress":
        estimator = load_estimator(run.path("prm"), compute_dtype(run.recipe.model))
        add_progress(estimator, episodes, run.recipe.prm.micro_batch_tokens, "scoring")
    add_rewards(episodes, run.recipe.rewards)
    ranks.run_on_rank_zero(lambda: write_episodes(out, episodes))
    return {
        "episodes": len(episodes),
        "left_out_by_max_episodes": len(explored) - len(episodes),
        "mean_return": fmean(sum(episode.step_rewards) for episode in episodes),
        "valid_actions": fmean(
            turn.grounding.valid for episode in episodes for turn in episode.turns if turn.grounding
        ),
    }
