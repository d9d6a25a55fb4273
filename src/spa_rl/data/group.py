"""A group: the rollouts of one task that are compared with each other."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from spa_rl.data.episode import Episode, by_task


@dataclass(frozen=True)
class Group:
    # Two groups of the same task have different ids, and each has its own baseline.
    id: int
    task: int | None
    episodes: Sequence[Episode]
    # Rollouts that met a harness error. They are counted and logged, and never trained on.
    lost: Sequence[Episode] = ()
    # True if dynamic sampling leaves the group out of the update.
    is_dropped: bool = False

    @property
    def sampled(self) -> list[Episode]:
        return [*self.episodes, *self.lost]


def groups_by_task(episodes: Iterable[Episode]) -> list[Group]:
    """Make one group for each task, from episodes that were not sampled as groups."""
    return [Group(number, own[0].task, own) for number, own in enumerate(by_task(episodes).values())]


def episodes_in(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def with_episodes(groups: Sequence[Group], episodes: Iterable[Episode]) -> list[Group]:
    """Put changed episodes back into their groups. They come in the order of `episodes_in`."""
    remaining = iter(episodes)
    return [replace(group, episodes=list(islice(remaining, len(group.episodes)))) for group in groups]
