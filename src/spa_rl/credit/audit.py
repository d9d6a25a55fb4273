"""A fitted credit method on held-out tasks: does it sum to the outcome, and land on the right turns?"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from spa_rl.algorithms.returns import group_normalize
from spa_rl.credit.context import CreditContext
from spa_rl.credit.methods.outcome import outcome
from spa_rl.credit.methods.uniform import uniform
from spa_rl.credit.validation import regression_errors
from spa_rl.data.episode import Episode
from spa_rl.runtime.log import Metrics

_BINS = 10

ByTurn = Sequence[Sequence[float]]


def audit(name: str, episodes: Sequence[Episode], truth: ByTurn | None, context: CreditContext) -> Metrics:
    """Measure the credit that the named method has given to these episodes."""
    credits = {name: [[turn.credit or 0.0 for turn in episode.turns] for episode in episodes]}
    credits |= {"uniform": uniform(episodes, context), "outcome": outcome(episodes, context)}
    predicted = [sum(turns) for turns in credits[name]]
    outcomes = [episode.outcome or 0.0 for episode in episodes]
    bins, calibration_error = calibration(predicted, outcomes)
    return {
        "episodes": len(episodes),
        "r2": regression_errors(predicted, outcomes)["r2"],
        "calibration_error": calibration_error,
        "calibration": bins,
        "placement": {method: placement(given, truth) for method, given in credits.items()} if truth else {},
    }


def calibration(predicted: Sequence[float], actual: Sequence[float]) -> tuple[list[Metrics], float]:
    """Bins of equal size by prediction, and the mean gap between a bin's prediction and its outcome."""
    ordered = np.array(sorted(zip(predicted, actual, strict=True), key=lambda pair: pair[0]))
    bins = [
        {"episodes": len(rows), "predicted": rows[:, 0].mean().item(), "actual": rows[:, 1].mean().item()}
        for rows in np.array_split(ordered, min(_BINS, len(ordered)))
    ]
    return bins, sum(row["episodes"] * abs(row["predicted"] - row["actual"]) for row in bins) / len(ordered)


def placement(credit: ByTurn, truth: ByTurn) -> Metrics:
    """Measure how well the credit matches the truth. A figure is None if the truth or the credit never varies."""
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
