"""Outcome credit: a turn gets what the environment paid for it. Most environments pay only at the end."""

import math
from collections.abc import Sequence

from spa_rl.credit.context import CreditContext
from spa_rl.data.episode import Episode


def outcome(episodes: Sequence[Episode], context: CreditContext) -> list[list[float]]:
    credits = []
    for episode in episodes:
        # A recorded episode has only its outcome.
        earlier = [turn.env_reward for turn in episode.turns[:-1]]
        credits.append([*earlier, (episode.outcome or 0.0) - math.fsum(earlier)])
    return credits
