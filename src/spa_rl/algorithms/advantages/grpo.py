"""GRPO (Shao et al., 2024): an episode's return against those of its group."""

from collections.abc import Sequence

from spa_rl.algorithms.returns import group_normalize
from spa_rl.data.episode import Episode


def grpo(group: Sequence[Episode], divide_by_std: bool) -> list[float]:
    returns = [sum(episode.step_rewards) for episode in group]
    return group_normalize([None] * len(group), returns, divide_by_std)
