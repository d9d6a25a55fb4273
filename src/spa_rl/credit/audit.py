"""The estimator on held-out tasks: does it predict the outcome, and does its credit land on the right turns?"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from spa_rl.algorithms.returns import group_normalize
from spa_rl.algorithms.shaping import credit_of_turns
from spa_rl.credit.estimator import VALIDATION_TASKS_FILE
from spa_rl.credit.validation import regression_errors
from spa_rl.data.episode import read_episodes
from spa_rl.models.estimator import load_estimator
from spa_rl.models.loading import compute_dtype
from spa_rl.pipeline.run import Metrics, Run
from spa_rl.pipeline.stages.credit import add_progress
from spa_rl.pipeline.stages.explore import explored_episodes
from spa_rl.runtime import world
from spa_rl.runtime.console import warn
from spa_rl.runtime.files import read_json, write_json

AUDIT_FILE = "audit.json"
_BINS = 10

ByTurn = Sequence[Sequence[float]]


def audit_estimator(run: Run, out: Path) -> Metrics:
    held_out = set(read_json(run.path("prm") / VALIDATION_TASKS_FILE))
    episodes = [episode for episode in explored_episodes(run) if episode.task in held_out]
    estimator = load_estimator(run.path("prm"), compute_dtype(run.recipe.model))
    add_progress(estimator, episodes, run.recipe.prm.micro_batch_tokens, "auditing")
    credits = {
        kind: [credit_of_turns(episode, kind) for episode in episodes] for kind in ("progress", "uniform", "outcome")
    }
    predicted = [sum(turns) for turns in credits["progress"]]
    outcomes = [episode.outcome or 0.0 for episode in episodes]
    summary = {"episodes": len(episodes), "r2": regression_errors(predicted, outcomes)["r2"]}
    bins, summary["calibration_error"] = calibration(predicted, outcomes)

    placements = {}
    if run.recipe.uses_shop and not run.shop.remote:
        from spa_rl.envs.webshop.truth import true_progress

        truth = [true_progress(run.shop, episode) for episode in episodes]
        placements = {kind: placement(given, truth) for kind, given in credits.items()}
    else:
        warn("Only a local shop tells what each turn was worth, so the audit leaves that part out.")
    if world.IS_MAIN:
        write_json(out / AUDIT_FILE, {"version": 1} | summary | {"calibration": bins, "placement": placements})
    return summary | placements.get("progress", {})


def credit_test_episodes(run: Run, out: Path) -> Metrics:
    """Each turn's progress in both evaluations, for the report. Nothing is trained on it."""
    estimator = load_estimator(run.path("prm"), compute_dtype(run.recipe.model))
    progress = {}
    for stage in ("eval_baseline", "eval"):
        episodes = read_episodes(run.path(stage))
        played = [episode for episode in episodes if episode.turns]
        add_progress(estimator, played, run.recipe.prm.micro_batch_tokens, "scoring")
        progress[stage] = [[turn.progress for turn in episode.turns] for episode in episodes]
    write_json(out / "progress.json", {"version": 1, **progress}, indent=None)
    return {}


def calibration(predicted: Sequence[float], actual: Sequence[float]) -> tuple[list[Metrics], float]:
    """Bins of equal size by prediction, and the mean gap between a bin's prediction and its outcome."""
    ordered = np.array(sorted(zip(predicted, actual, strict=True), key=lambda pair: pair[0]))
    bins = [
        {"episodes": len(rows), "predicted": rows[:, 0].mean().item(), "actual": rows[:, 1].mean().item()}
        for rows in np.array_split(ordered, min(_BINS, len(ordered)))
    ]
    return bins, sum(row["episodes"] * abs(row["predicted"] - row["actual"]) for row in bins) / len(ordered)


def placement(credit: ByTurn, truth: ByTurn) -> Metrics:
    """None where the truth, or the credit, never varies."""
    positions = [position for turns in truth for position in range(len(turns))]
    given, true = ([value for turns in rows for value in turns] for rows in (credit, truth))
    mattering = [(np.array(ours), np.array(real)) for ours, real in zip(credit, truth, strict=True) if max(real) > 0]
    return {
        "correlation": _correlation(given, true),
        # A constant for each position, such as the mean outcome given to every first turn, teaches nothing.
        "correlation_within_position": _correlation(*(group_normalize(positions, row, False) for row in (given, true))),
        # Turns that tie for the most credit count in equal parts.
        "top_turn_mattered": fmean((real[ours == ours.max()] > 0).mean() for ours, real in mattering)
        if mattering
        else None,
    }


def _correlation(first: Sequence[float], second: Sequence[float]) -> float | None:
    return np.corrcoef(first, second)[0, 1].item() if len(set(first)) > 1 and len(set(second)) > 1 else None
