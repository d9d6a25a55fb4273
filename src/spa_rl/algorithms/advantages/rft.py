"""Rejection-sampling fine-tuning (Yuan et al., 2023): keep the good episodes, and leave the others out."""

from collections.abc import Sequence
from typing import Literal

from spa_rl.data.episode import Episode


def rft(group: Sequence[Episode], keep: Literal["successes", "best"] = "successes") -> list[float | None]:
    """Keep the successes. With `keep="best"`, keep a task's best episodes even if they failed, unless they earned 0."""
    best = max(episode.outcome or 0.0 for episode in group)
    if keep == "best":
        return [1.0 if best > 0 and episode.outcome == best else None for episode in group]
    return [1.0 if episode.succeeded else None for episode in group]
