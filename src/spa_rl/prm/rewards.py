"""Step rewards from progress and grounding."""

import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

from spa_rl.config import RewardSettings
from spa_rl.episode import Episode, Grounding

Item = TypeVar("Item")

_SAMPLE_SEED = 42


def credit_of_turns(episode: Episode, kind: str) -> list[float]:
    """Each turn's part of the outcome: the estimator's, an equal one, or all of it at the end."""
    n_turns, outcome = len(episode.turns), episode.outcome or 0.0
    if kind == "progress":
        return [turn.progress for turn in episode.turns if turn.progress is not None]
    return [outcome / n_turns] * n_turns if kind == "uniform" else [0.0] * (n_turns - 1) + [outcome]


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


def add_rewards(episodes: Iterable[Episode], settings: RewardSettings) -> None:
    """Fill in each turn's `reward`, from its credit and its `grounding`."""
    for episode in episodes:
        assert episode.outcome is not None
        turn_progress = credit_of_turns(episode, settings.credit)
        checks = [turn.grounding for turn in episode.turns if turn.grounding]
        for turn, reward in zip(
            episode.turns, step_rewards(turn_progress, checks, episode.outcome, settings), strict=True
        ):
            turn.reward = reward


def sample_for_ppo(episodes: list[Item], settings: RewardSettings) -> list[Item]:
    if settings.max_episodes is None or len(episodes) <= settings.max_episodes:
        return episodes
    return random.Random(_SAMPLE_SEED).sample(episodes, settings.max_episodes)


def idling_pays(settings: RewardSettings) -> bool:
    """Whether one more valid step adds to the return. A policy that samples its own episodes finds that out."""
    return settings.grounding_weight * (1 - settings.grounding_baseline) > 0
