"""A study's curves and final scores."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from spa_rl.eval.statistics import margin


def plot(results: Mapping[str, Sequence[dict[str, Any]]], baseline: float) -> Figure:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    curves, finals = figure.subplots(1, 2, width_ratios=(3, 2))
    for row, (name, runs) in enumerate(results.items()):
        grid = sorted({episodes for run in runs for episodes, _ in run["curve"]})
        scores = 100 * np.array([np.interp(grid, x, y) for x, y in (np.transpose(run["curve"]) for run in runs)])
        (line,) = curves.plot(grid, scores.mean(axis=0), label=name)
        colour = line.get_color()
        tests = [100 * run["score"] for run in runs]
        curves.fill_between(grid, scores.min(axis=0), scores.max(axis=0), color=colour, alpha=0.1, linewidth=0)
        finals.errorbar(fmean(tests), row, xerr=margin(tests), fmt="o", color=colour, capsize=3)
        finals.plot(tests, [row] * len(tests), "|", color="black")
    curves.set(xlabel="Episodes, the estimator's included", title="Dev score: mean, and range of the seeds")
    curves.legend(frameon=False, fontsize="small")
    finals.axvline(100 * baseline, color="grey", linestyle=":")
    finals.set_yticks(range(len(results)), list(results))
    finals.set(title="Test score: seeds and 95% interval", xlabel="The dotted line is the baseline")
    finals.invert_yaxis()
    return figure
