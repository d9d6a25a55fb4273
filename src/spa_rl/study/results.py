"""A study's table and plot. Intervals are Student's, over the seeds."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, median_high, stdev
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from spa_rl.eval.compare import Evaluation, compare
from spa_rl.eval.tables import markdown
from spa_rl.eval.yardsticks import read_references
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.runner import stage_summary
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.runtime.files import write_json, write_text
from spa_rl.runtime.log import read_log
from spa_rl.study.design import Study

# Episodes spent, and the dev score then.
Curve = list[tuple[int, float]]


def write_results(study: Study, runs: Mapping[str, Sequence[Run]], notes: Mapping[str, dict[str, Any]]) -> str:
    start = Evaluation.read(study.shared.path("eval_baseline"))
    baseline = start.metrics
    references = read_references(study.shared.path("reference"), start)
    untrained = {heading: one.metrics for heading, one in references.items()} | {"Baseline": baseline}
    results = {name: [_measure(run) for run in seeds] for name, seeds in runs.items()}
    variants = {name: notes[name] | {"runs": results[name]} for name in runs}
    write_json(study.folder / "study.json", {"version": 1, "baseline": baseline, "variants": variants})
    table = _table(results, untrained, study.design.targets)
    write_text(study.folder / "study.md", table + "\n")
    _plot(results, baseline["avg_reward"], study.folder / "study.png")
    return table


def margin(values: Sequence[float]) -> float | None:
    """Half the width of the 95% interval of their mean."""
    count = len(values)
    return stats.t.ppf(0.975, count - 1).item() * stdev(values) / math.sqrt(count) if count > 1 else None


def episodes_to_reach(curve: Curve, target: float) -> float:
    return next((episodes for episodes, score in curve if score >= target), math.inf)


def _measure(run: Run) -> dict[str, Any]:
    comparison = compare(run.path("eval_baseline"), run.path("eval"))
    curve = _curve(run)
    audited = run.recipe.fits_credit
    return {
        "seed": run.recipe.seed,
        "folder": str(run.folder),
        "episodes": curve[-1][0],
        "dev_score": stage_summary(run, "ppo")["dev_score"],
        "score": comparison["b"]["avg_reward"],
        "success": comparison["b"]["task_completion_rate"],
        "gain": {key: comparison[key] for key in ("delta", "ci_low", "ci_high")},
        "guards": stage_summary(run, "ppo")["guards"],
        "audit": stage_summary(run, "audit") if audited else None,
        "curve": curve,
    }


def _curve(run: Run) -> Curve:
    """An estimator or a task pool has spent all its explored episodes before the first round."""
    recipe = run.recipe
    explored = len(explored_episodes(run)) if recipe.needs_exploration else 0
    spent = explored if recipe.fits_credit or recipe.ppo.task_pool != "all" else 0
    curve = []
    stored = 0
    for line in read_log(run.path("ppo")):
        stored += line["sampled"] if line.get("source") == "stored" else 0
        if "dev_score" in line:
            episodes = max(spent, min(stored, explored)) + line["live_episodes"]
            curve.append((episodes if line["round"] else 0, line["dev_score"]))
    # Where no episode was spent between checks, the best is the one that is kept.
    return list(dict(sorted(curve)).items())


def _table(
    results: Mapping[str, Sequence[dict[str, Any]]], untrained: Mapping[str, dict[str, Any]], targets: Sequence[float]
) -> str:
    headings = ["Variant", "Episodes", "Dev score", "Test score", "Each seed", "Success %", "Least paired gain"]
    headings += [f"Episodes to {100 * target:g}" for target in targets]
    rows = [headings]
    for name, metrics in untrained.items():
        row = [name, "0", "", f"{100 * metrics['avg_reward']:.1f}", "", f"{100 * metrics['task_completion_rate']:.1f}"]
        rows.append(row + [""] * (len(headings) - len(row)))
    for name, runs in results.items():
        dev, score, success = ([run[key] for run in runs] for key in ("dev_score", "score", "success"))
        needed = [median_high(episodes_to_reach(run["curve"], target) for run in runs) for target in targets]
        rows.append(
            [
                name,
                f"{max(run['episodes'] for run in runs):,}",
                _with_margin(dev),
                _with_margin(score),
                ", ".join(f"{100 * value:.1f}" for value in score),
                _with_margin(success),
                f"{100 * min(run['gain']['ci_low'] for run in runs):+.1f}",
                *("not reached" if math.isinf(episodes) else f"{episodes:,}" for episodes in needed),
            ]
        )
    return markdown(rows)


def _with_margin(values: Sequence[float]) -> str:
    half = margin(values)
    return f"{100 * fmean(values):.1f}" + ("" if half is None else f" ± {100 * half:.1f}")


def _plot(results: Mapping[str, Sequence[dict[str, Any]]], baseline: float, path: Path) -> None:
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
    figure.savefig(path, dpi=100)
