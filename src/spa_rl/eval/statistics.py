"""Paired statistics. The unit is the task, however many rollouts it has, or else a cluster of alike tasks."""

import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist, stdev
from typing import Any

import numpy as np
from scipy.stats import binomtest
from scipy.stats import t as student

SMALLEST_GAIN = 0.04
# With fewer, a bootstrap finds gains in pure noise far more often than it says.
FEWEST_TASKS = 20
_RESAMPLES = 10_000
_DRAWS_AT_ONCE = 1 << 20
# For a two-sided test at 5% that finds the gain 80% of the time.
_STANDARD_ERRORS_TO_DETECT = NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8)


def paired_intervals(before: np.ndarray, after: np.ndarray, clusters: Sequence[Hashable] | None = None) -> np.ndarray:
    """95% percentile bootstrap intervals of changes in ratios. `[task, figure, sum or count]` in, `[figure, 2]` out.

    `clusters` has a name for each task. Tasks with the same name are drawn together.
    """
    if clusters:
        before, after = _sum_by_cluster(before, clusters), _sum_by_cluster(after, clusters)
    # scipy.stats.bootstrap gives the same intervals, but copies every resample and takes up to five times as long.
    n_tasks = len(before)
    rng = np.random.default_rng(0)
    changes = []
    both = np.stack([before, after], axis=1)
    at_once = max(_DRAWS_AT_ONCE // n_tasks, 1)
    for done in range(0, _RESAMPLES, at_once):
        draws = rng.integers(n_tasks, size=(min(at_once, _RESAMPLES - done), n_tasks))
        draws += n_tasks * np.arange(len(draws))[:, None]
        times_drawn = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        totals = np.tensordot(times_drawn.astype(float), both, 1)
        ratios = totals[..., 0] / np.maximum(totals[..., 1], 1)
        changes.append(ratios[:, 1] - ratios[:, 0])
    return np.quantile(np.concatenate(changes), [0.025, 0.975], axis=0).T.round(12)


def _sum_by_cluster(values: np.ndarray, clusters: Sequence[Hashable]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(clusters))}
    sums = np.zeros((len(numbers), *values.shape[1:]))
    np.add.at(sums, [numbers[name] for name in clusters], values)
    return sums


def paired_difference(
    before: Sequence[float], after: Sequence[float], clusters: Sequence[Hashable] | None = None
) -> dict[str, Any]:
    """The mean of `after - before`, its interval, and whether it may be called a gain."""
    differences = np.subtract(after, before)
    n_tasks = len(differences)
    totals = [np.column_stack([side, np.ones(n_tasks)])[:, None] for side in (before, after)]
    [[low, high]] = paired_intervals(totals[0], totals[1], clusters).tolist()
    delta = float(differences.mean())
    residuals = _sum_by_cluster(differences - delta, clusters or range(n_tasks))
    n_units = len(residuals)
    # One task or cluster has no spread to resample, so its interval means nothing.
    error = float(residuals.std(ddof=1)) * math.sqrt(n_units) / n_tasks if n_units > 1 else None
    # The bootstrap's interval is too narrow for a few clusters, so Student's must leave out 0 too.
    is_clear = error is not None and n_tasks >= FEWEST_TASKS and abs(delta) > student.ppf(0.975, n_units - 1) * error
    over_tasks = {}
    if clusters:
        over_tasks = {"n_clusters": n_units, "over_tasks": paired_intervals(totals[0], totals[1])[0].tolist()}
    return {
        "n_tasks": n_tasks,
        **over_tasks,
        "delta": delta,
        "ci_low": low,
        "ci_high": high,
        "uplift": bool(is_clear and round(delta, 9) >= SMALLEST_GAIN and low > 0),
        "worse": bool(is_clear and high < 0),
        "detectable_gain": error and _STANDARD_ERRORS_TO_DETECT * error,
    }


def sign_test(before: Sequence[float], after: Sequence[float]) -> dict[str, Any]:
    """Exact and two-sided. With one rollout a task, it is McNemar's."""
    signs = np.sign(np.subtract(after, before))
    better = int((signs > 0).sum())
    worse = int((signs < 0).sum())
    p = float(binomtest(better, better + worse).pvalue) if better + worse else 1.0
    return {"better": better, "worse": worse, "p": p}


def pass_at(k: int, n_rollouts: int, n_passed: int) -> float:
    """The chance that k of these rollouts hold a success (Chen et al., 2021)."""
    return 1 - math.comb(n_rollouts - n_passed, k) / math.comb(n_rollouts, k)


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the 95% interval of their mean."""
    count = len(values)
    return student.ppf(0.975, count - 1).item() * stdev(values) / math.sqrt(count) if count > 1 else None
