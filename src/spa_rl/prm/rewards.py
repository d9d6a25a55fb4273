"""Step rewards from progress and grounding."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import torch
from transformers import PreTrainedModel

from spa_rl.config import RewardSettings
from spa_rl.console import track
from spa_rl.episode import Episode, Grounding, read_episodes, write_episodes
from spa_rl.prm.estimator import load_estimator, progress
from spa_rl.run import Run, Summary
from spa_rl.training.batches import micro_batches


def step_rewards(
    turn_progress: Sequence[float], checks: Sequence[Grounding], outcome: float, settings: RewardSettings
) -> list[float]:
    rewards = [
        settings.progress_weight * added
        + settings.grounding_weight * (check.score - settings.grounding_baseline)
        + settings.invalid_action_penalty * (not check.valid)
        for added, check in zip(turn_progress, checks, strict=True)
    ]
    if settings.match_outcome:
        # The estimator may move credit between turns, but cannot invent any, whatever its weight.
        rewards[-1] += outcome - settings.progress_weight * sum(turn_progress)
    return rewards


@torch.no_grad()
def add_rewards(estimator: PreTrainedModel, batches: Iterable[Sequence[Episode]], settings: RewardSettings) -> None:
    """Fill in each turn's `progress` and `reward`."""
    for episodes in batches:
        for episode, estimates in zip(episodes, progress(estimator, episodes), strict=True):
            assert episode.outcome is not None
            turn_progress = estimates.tolist()
            checks = [turn.grounding for turn in episode.turns if turn.grounding]
            rewards = step_rewards(turn_progress, checks, episode.outcome, settings)
            for turn, added, reward in zip(episode.turns, turn_progress, rewards, strict=True):
                turn.progress, turn.reward = added, reward


def reward_exploration(run: Run, out: Path) -> Summary:
    episodes = [episode for episode in read_episodes(run.folder / "explore") if episode.trainable]
    batches = track(micro_batches(episodes, run.recipe.prm.micro_batch_size), "scoring")
    add_rewards(load_estimator(run.folder / "prm"), batches, run.recipe.rewards)
    write_episodes(out, episodes)
    return {
        "episodes": len(episodes),
        "mean_return": fmean(sum(episode.step_rewards) for episode in episodes),
        "valid_actions": fmean(
            turn.grounding.valid for episode in episodes for turn in episode.turns if turn.grounding
        ),
    }
