"""GiGPO (Feng et al., 2025): GRPO, plus a turn's return against those of the turns that start from its state."""

from collections.abc import Sequence

from spa_rl.algorithms.advantage import PerTurn
from spa_rl.algorithms.advantages.grpo import grpo
from spa_rl.algorithms.returns import discounted_returns, group_normalize
from spa_rl.data.episode import Episode


def gigpo(group: Sequence[Episode], gigpo_gamma: float, gigpo_weight: float, divide_by_std: bool) -> PerTurn:
    of_episodes = grpo(group, divide_by_std)
    if all(len(episode.turns) == 1 for episode in group):
        return of_episodes  # The steps' comparison would be the same one over again.
    states = [turn.state or turn.observation for episode in group for turn in episode.turns]
    returns = [value for episode in group for value in discounted_returns(episode.step_rewards, gigpo_gamma)]
    of_steps = iter(group_normalize(states, returns, divide_by_std))
    return [
        [advantage + gigpo_weight * next(of_steps) for _ in episode.turns]
        for advantage, episode in zip(of_episodes, group, strict=True)
    ]
