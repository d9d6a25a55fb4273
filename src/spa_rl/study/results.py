"""A study's tables. Intervals are Student's, over the seeds."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median_high
from typing import Any

from spa_rl.eval.compare import Evaluation, compare
from spa_rl.eval.formats import as_csv, latex, markdown, save_figure
from spa_rl.eval.reference_scores import read_references
from spa_rl.eval.statistics import margin
from spa_rl.eval.tables import with_losses
from spa_rl.pipeline.requests import evaluate_model
from spa_rl.pipeline.run import Run
from spa_rl.pipeline.runner import stage_summary
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.runtime.files import write_json, write_text
from spa_rl.runtime.log import read_log
from spa_rl.study.design import Study
from spa_rl.study.pairs import compare_variants, pair_rows
from spa_rl.study.plot import plot

# Episodes spent, and the dev score then.
Curve = list[tuple[int, float]]


def write_results(study: Study, runs: Mapping[str, Sequence[Run]], notes: Mapping[str, dict[str, Any]]) -> str:
    start = Evaluation.read(study.shared.path("eval_baseline"))
    baseline = start.metrics
    references = read_references(study.shared.path("reference"), start)
    untrained = {heading: one.metrics for heading, one in references.items()} | {"Baseline": baseline}
    results = {name: [_measure(run) for run in seeds] for name, seeds in runs.items()}
    variants = {name: notes[name] | {"runs": results[name]} for name in runs}
    pairs = compare_variants(runs)
    write_json(study.folder / "study.json", {"version": 1, "baseline": baseline, "variants": variants, "pairs": pairs})
    tables = [_table(results, untrained, study.design.targets), *[pair_rows(pairs)] * bool(pairs)]
    text = "\n\n".join(map(markdown, tables))
    write_text(study.folder / "study.md", text + "\n")
    write_text(study.folder / "study.tex", "\n\n".join(map(latex, tables)) + "\n")
    write_text(study.folder / "study.csv", as_csv(_numbers(results)) + "\n")
    if pairs:
        write_text(study.folder / "pairs.csv", as_csv([list(pairs[0]), *(list(one.values()) for one in pairs)]) + "\n")
    figure = plot(results, baseline["avg_reward"])
    for suffix in ("png", "pdf", "svg"):
        save_figure(figure, study.folder / f"study.{suffix}")
    return text


def _numbers(results: Mapping[str, Sequence[dict[str, Any]]]) -> list[list[object]]:
    """A line for each run, unrounded."""
    keys = ("seed", "episodes", "dev_score", "score", "success")
    sizes = _pass_sizes(results)
    rows: list[list[object]] = [["variant", *keys, "gain", "ci_low", "ci_high", *(f"pass@{k}" for k in sizes)]]
    rows[0].append("n_harness_errors")
    for name, runs in results.items():
        for run in runs:
            figures = [*map(run.get, keys), *run["gain"].values(), *map(run["pass_at"].get, sizes)]
            rows.append([name, *figures, run["n_harness_errors"]])
    return rows


def _pass_sizes(results: Mapping[str, Sequence[dict[str, Any]]]) -> list[str]:
    """Return each k above 1 for which every run has pass@k. A harness error leaves a task with fewer rollouts."""
    runs = [run for own in results.values() for run in own]
    return [k for k in runs[0]["pass_at"] if k != "1" and all(k in run["pass_at"] for run in runs)]


def episodes_to_reach(curve: Curve, target: float) -> float:
    return next((episodes for episodes, score in curve if score >= target), math.inf)


def dev_score(run: Run) -> float:
    """RL has its dev checks. A run that stops after SFT is evaluated on the same tasks here, once."""
    if not run.recipe.stop_after_sft:
        return float(stage_summary(run, "ppo")["dev_score"])
    on_dev = {"eval.split": "dev", "eval.tasks": run.recipe.ppo.dev_tasks, "eval.rollouts": 1, "eval.timed_episodes": 0}
    return float(evaluate_model(run.path("sft"), run.recipe.changed(on_dev), run.folder / "eval_dev")["avg_reward"])


def _measure(run: Run) -> dict[str, Any]:
    comparison = compare(run.path("eval_baseline"), run.path("eval"))
    curve = _curve(run)
    audited = run.recipe.fits_credit
    return {
        "seed": run.recipe.seed,
        "folder": str(run.folder),
        "episodes": curve[-1][0],
        "dev_score": dev_score(run),
        "score": comparison["b"]["avg_reward"],
        "success": comparison["b"]["task_completion_rate"],
        "n_harness_errors": comparison["b"]["n_harness_errors"],
        "pass_at": comparison["b"].get("pass_at", {}),
        "gain": {key: comparison[key] for key in ("delta", "ci_low", "ci_high")},
        "guards": [] if run.recipe.stop_after_sft else stage_summary(run, "ppo")["guards"],
        "audit": stage_summary(run, "audit") if audited else None,
        "curve": curve,
    }


def _curve(run: Run) -> Curve:
    """Return the dev scores against the episodes spent.

    An estimator or a task pool has spent all its explored episodes before the first round.
    """
    recipe = run.recipe
    if recipe.stop_after_sft:
        return [(0, dev_score(run))]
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
) -> list[list[str]]:
    headings = ["Variant", "Episodes", "Dev score", "Test score", "Each seed", "Task completion %", "Least paired gain"]
    headings += [f"Episodes to {100 * target:g}" for target in targets]
    sizes = _pass_sizes(results)
    headings += [f"pass@{k} %" for k in sizes]
    rows = [headings]
    for name, metrics in untrained.items():
        name = with_losses(name, metrics["n_harness_errors"])
        row = [name, "0", "", f"{100 * metrics['avg_reward']:.1f}", "", f"{100 * metrics['task_completion_rate']:.1f}"]
        rates = [f"{100 * rate:.1f}" if (rate := metrics["pass_at"].get(k)) is not None else "" for k in sizes]
        rows.append(row + [""] * (len(headings) - len(row) - len(rates)) + rates)
    for name, runs in results.items():
        dev, score, success = ([run[key] for run in runs] for key in ("dev_score", "score", "success"))
        needed = [median_high(episodes_to_reach(run["curve"], target) for run in runs) for target in targets]
        rows.append(
            [
                with_losses(name, sum(run["n_harness_errors"] for run in runs)),
                f"{max(run['episodes'] for run in runs):,}",
                _with_margin(dev),
                _with_margin(score),
                ", ".join(f"{100 * value:.1f}" for value in score),
                _with_margin(success),
                f"{100 * min(run['gain']['ci_low'] for run in runs):+.1f}",
                *("not reached" if math.isinf(episodes) else f"{episodes:,}" for episodes in needed),
                *(_with_margin([run["pass_at"][k] for run in runs]) for k in sizes),
            ]
        )
    return rows


def _with_margin(values: Sequence[float]) -> str:
    half = margin(values)
    return f"{100 * fmean(values):.1f}" + ("" if half is None else f" ± {100 * half:.1f}")
