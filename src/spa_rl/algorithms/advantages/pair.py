"""A preference pair for DPO: the best episode of a group gets 1, the worst gets -1, and the others are left out."""

from collections.abc import Sequence

from spa_rl.data.episode import Episode


def pair(group: Sequence[Episode]) -> list[float | None]:
    """Choose a group's pair.

    An expert's episode comes first in its group, so it is the one that is chosen among equals.
    """
    outcomes = [episode.outcome or 0.0 for episode in group]
    advantages: list[float | None] = [None] * len(group)
    if max(outcomes) > min(outcomes):
        advantages[outcomes.index(max(outcomes))] = 1.0
        advantages[outcomes.index(min(outcomes))] = -1.0
    return advantages
