"""Comparing each variant of a study with each earlier variant."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from spa_rl.data.episode import by_task, read_episodes
from spa_rl.eval.compare import clusters_of
from spa_rl.eval.statistics import margin, paired_difference
from spa_rl.pipeline.run import Run


def compare_variants(runs: Mapping[str, Sequence[Run]]) -> list[dict[str, Any]]:
    """Compare each pair of variants, with one interval over the seeds and one over the tasks.

    In a shop, the tasks of one product are resampled together.
    """
    scores = {name: [_scores_by_task(run) for run in seeds] for name, seeds in runs.items()}
    pairs = []
    for first, second in combinations(runs, 2):
        # Less any task that met a harness error in one of the runs.
        tasks = sorted(set.intersection(*map(set, scores[first] + scores[second])), key=str)
        before, after = (
            np.array([[seed[task] for task in tasks] for seed in scores[name]]) for name in (first, second)
        )
        clusters = clusters_of(tasks, read_episodes(runs[second][0].path("eval")))
        over_tasks = paired_difference(before.mean(axis=0).tolist(), after.mean(axis=0).tolist(), clusters)
        pairs.append(
            {"variant": second, "against": first, "seed_margin": margin((after - before).mean(axis=1).tolist())}
            | {key: over_tasks[key] for key in ("delta", "ci_low", "ci_high", "n_tasks")}
        )
    return pairs


def pair_rows(pairs: Sequence[dict[str, Any]]) -> list[list[str]]:
    rows = [["Variant", "Against", "Test score", "95% over seeds", "95% over tasks"]]
    for pair in pairs:
        delta = pair["delta"]
        half = pair["seed_margin"]
        over_seeds = "needs two seeds" if half is None else _interval(delta - half, delta + half)
        rows.append(
            [
                pair["variant"],
                pair["against"],
                f"{100 * delta:+.1f}",
                over_seeds,
                _interval(pair["ci_low"], pair["ci_high"]),
            ]
        )
    return rows


def _interval(low: float, high: float) -> str:
    return f"{100 * low:+.1f} to {100 * high:+.1f}"


def _scores_by_task(run: Run) -> dict[Hashable, float]:
    groups = by_task(episode for episode in read_episodes(run.path("eval")) if episode.outcome is not None)
    return {task: fmean(episode.outcome or 0.0 for episode in group) for task, group in groups.items()}
