"""Uniform credit: a turn gets an equal share of the outcome."""

from collections.abc import Sequence

from spa_rl.credit.context import CreditContext
from spa_rl.data.episode import Episode


def uniform(episodes: Sequence[Episode], context: CreditContext) -> list[list[float]]:
    return [[(episode.outcome or 0.0) / len(episode.turns)] * len(episode.turns) for episode in episodes]
