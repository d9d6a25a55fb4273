"""Using the explored episodes in RL: as rounds to train on, and to choose the tasks that are worth sampling."""

import random
from collections.abc import Sequence
from statistics import fmean

from spa_rl.config.rl import PpoConfig
from spa_rl.data.episode import Episode, by_task
from spa_rl.data.group import Group, groups_by_task
from spa_rl.models.batches import shuffled_batches
from spa_rl.runtime.errors import UserError

_PASS_RATES = (0.1, 0.9)


def offline_rounds(offline: list[Episode], settings: PpoConfig, rng: random.Random) -> list[list[Group]]:
    """A group advantage needs all of a task's episodes in one round."""
    if not offline:
        return []
    together = list(by_task(offline).values()) if settings.needs_groups else [[episode] for episode in offline]
    if settings.needs_groups and len(together) == len(offline) and not settings.add_experts:
        raise UserError(
            f"{settings.advantage} compares the episodes of a task, and each stored task has one. "
            "Raise explore.rollouts, or set ppo.stored_epochs=0."
        )
    per_round = max(settings.episodes_per_round * len(together) // len(offline), 1)
    batches = shuffled_batches(together, per_round, settings.stored_epochs, rng)
    return [groups_by_task(episode for episodes in batch for episode in episodes) for batch in batches]


def tasks_sometimes_passed(explored: Sequence[Episode]) -> list[int]:
    """Return the tasks that are neither too easy nor too hard to give a gradient."""
    groups = by_task(explored)
    (low, high) = _PASS_RATES
    pool = [
        group[0].task
        for group in groups.values()
        if group[0].task is not None and low <= fmean(episode.succeeded for episode in group) <= high
    ]
    if not pool:
        raise UserError(
            f"None of the {len(groups)} explored tasks has a pass rate from {low} to {high}. "
            "Raise explore.rollouts, or set ppo.task_pool=all."
        )
    return pool
