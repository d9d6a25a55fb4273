"""A turn's credit is the change in value between two states, in the graph that a task's rollouts make together.

A state is worth the mean of what its turns led to, and so on down to the outcomes. So an episode borrows the luck of
every other one that it meets later on. The turn's number is part of the state, since under a limit on turns the same
page is worth less later. It needs no model, and no episodes but the group's own.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from spa_rl.credit.context import CreditContext
from spa_rl.data.episode import Episode, by_task


def graph_value(episodes: Sequence[Episode], context: CreditContext) -> list[list[float]]:
    return [
        [after - before for before, after in pairwise([*values, episode.outcome or 0.0])]
        for episode, values in zip(episodes, state_values(episodes), strict=True)
    ]


setattr(graph_value, "needs_groups", True)  # noqa: B010


def state_values(episodes: Sequence[Episode]) -> list[list[float]]:
    """Return the value of the state that each turn of each episode starts from."""
    values = {id(episode): [0.0] * len(episode.turns) for episode in episodes}
    for group in by_task(episodes).values():
        # Working back from the end: what each episode is worth after the turn in hand.
        after = {id(episode): episode.outcome or 0.0 for episode in group}
        for number in reversed(range(max(len(episode.turns) for episode in group))):
            for together in _by_state(group, number):
                value = fmean(after[id(episode)] for episode in together)
                for episode in together:
                    values[id(episode)][number] = after[id(episode)] = value
    return [values[id(episode)] for episode in episodes]


def _by_state(group: Sequence[Episode], number: int) -> list[list[Episode]]:
    """Group the episodes that have a turn of this number by the state that the turn starts from."""
    together = defaultdict(list)
    for episode in group:
        if number < len(episode.turns):
            turn = episode.turns[number]
            together[turn.state or turn.observation].append(episode)
    return list(together.values())
