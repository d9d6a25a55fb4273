"""Two evaluations on the same tasks: the paired difference, and whether it may be called a gain."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table

from spa_rl.episode import read_episodes
from spa_rl.errors import UserError
from spa_rl.eval.metrics import METRICS_FILE
from spa_rl.files import read_json

SMALLEST_GAIN = 0.04
_RESAMPLES = 10_000
_ROWS = {
    "avg_reward": ("Score", 100),
    "task_completion_rate": ("Success %", 100),
    "purchase_rate": ("Purchases %", 100),
    "action_anchoring_accuracy": ("Valid actions %", 100),
    "user_intervention_rate": ("Needed intervention %", 100),
    "avg_steps": ("Turns", 1),
}


def paired_difference(before: Sequence[float], after: Sequence[float]) -> dict[str, Any]:
    """The mean of `after - before`, with a 95% percentile bootstrap over tasks."""
    differences = np.subtract(after, before)
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    delta = float(differences.mean())
    return {
        "n_tasks": len(differences),
        "delta": delta,
        "ci_low": low,
        "ci_high": high,
        # One task has no spread to resample, so its interval means nothing.
        "uplift": round(delta, 9) >= SMALLEST_GAIN and low > 0 and len(differences) > 1,
    }


def compare(folder_a: Path, folder_b: Path) -> dict[str, Any]:
    metrics_a, metrics_b = read_json(folder_a / METRICS_FILE), read_json(folder_b / METRICS_FILE)
    a, b = ({episode.task: episode.outcome for episode in read_episodes(folder)} for folder in (folder_a, folder_b))
    refusal = f"{folder_a} and {folder_b} cannot be compared"
    for key in ("shop", "tagger", "search", "protocol"):
        if metrics_a.get(key) != metrics_b.get(key):
            raise UserError(f"{refusal}: {key} is {metrics_a.get(key)} and {metrics_b.get(key)}. Evaluate both alike.")
    if a.keys() != b.keys():
        raise UserError(f"{refusal}: {len(a.keys() ^ b.keys())} tasks are in only one. Evaluate the same tasks.")
    pairs = [(before, after) for task, before in a.items() if before is not None and (after := b[task]) is not None]
    if not pairs:
        raise UserError(f"{refusal}: every task met a harness error. Evaluate again.")
    return paired_difference(*zip(*pairs, strict=True)) | {
        "n_unpaired": len(a) - len(pairs),
        "a": metrics_a,
        "b": metrics_b,
    }


def comparison_table(comparison: dict[str, Any], name_a: str, name_b: str) -> Table:
    table = Table("", title=f"{comparison['n_tasks']} test tasks")
    for heading in (name_a, name_b, "Change"):
        table.add_column(heading, justify="right", overflow="fold")
    for key, (label, scale) in _ROWS.items():
        a, b = comparison["a"].get(key), comparison["b"].get(key)
        cells = ["-" if value is None else f"{value * scale:.1f}" for value in (a, b)]
        table.add_row(label, *cells, "-" if a is None or b is None else f"{(b - a) * scale:+.1f}")
    return table


def verdict(comparison: dict[str, Any]) -> str:
    delta, low, high = (100 * comparison[key] for key in ("delta", "ci_low", "ci_high"))
    text = f"Score {delta:+.1f} points, paired 95% interval {low:+.1f} to {high:+.1f}. "
    if comparison["n_unpaired"]:
        text += f"{comparison['n_unpaired']} tasks with a harness error are left out. "
    if comparison["uplift"]:
        return text + "This is a gain."
    return text + f"No gain can be claimed: that needs {100 * SMALLEST_GAIN:.0f} points and an interval above 0."
