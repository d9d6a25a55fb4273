"""Holding tasks out from the estimator, and measuring it on them."""

import random
from collections.abc import Sequence

import numpy as np

from spa_rl.data.episode import Episode
from spa_rl.runtime.log import Metrics

_CLOSE_ENOUGH = 0.1


def split_by_task(episodes: list[Episode], share: float, rng: random.Random) -> tuple[list[Episode], list[Episode]]:
    """Training and validation episodes. All rollouts of a task fall on one side."""
    tasks = list(dict.fromkeys(episode.task_key for episode in episodes))
    held_out = set(rng.sample(tasks, min(max(round(share * len(tasks)), 1), max(len(tasks) - 1, 0))))
    return (
        [episode for episode in episodes if episode.task_key not in held_out],
        [episode for episode in episodes if episode.task_key in held_out],
    )


def regression_errors(predicted: Sequence[float], actual: Sequence[float]) -> Metrics:
    """R² is None when every outcome is the same, and there is no variance to explain."""
    errors = np.subtract(predicted, actual)
    mse = float(np.mean(errors**2))
    return {
        "r2": 1 - mse / float(np.var(actual)) if len(set(actual)) > 1 else None,
        "mse": mse,
        "mae": float(np.mean(np.abs(errors))),
        "accuracy": float(np.mean(np.abs(errors) <= _CLOSE_ENOUGH)),
    }
