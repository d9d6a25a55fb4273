"""GAE over turns, with a critic (Schulman et al., 2015)."""

from collections.abc import Sequence
from dataclasses import dataclass

from spa_rl.algorithms.returns import generalized_advantages, whiten
from spa_rl.data.episode import Episode


@dataclass
class Gae:
    gamma: float
    gae_lambda: float

    needs_groups = False

    def __call__(self, episodes: Sequence[Episode]) -> list[list[float]]:
        return whiten([self._advantages(episode) for episode in episodes])

    def value_targets(self, episodes: Sequence[Episode]) -> list[list[float]]:
        return [
            [advantage + value for advantage, value in zip(self._advantages(episode), _values(episode), strict=True)]
            for episode in episodes
        ]

    def _advantages(self, episode: Episode) -> list[float]:
        return generalized_advantages(episode.step_rewards, _values(episode), self.gamma, self.gae_lambda)


def _values(episode: Episode) -> list[float]:
    return [turn.value or 0.0 for turn in episode.turns]
