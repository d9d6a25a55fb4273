"""A turn's true credit: how much it changed the policy's expected outcome, as branching rollouts measure it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spa_rl.runtime.log import Metrics

# For each episode, a number for each turn.
ByTurn = Sequence[Sequence[float]]

_RESAMPLES = 2000


@dataclass
class Truth:
    outcomes: Sequence[float]
    # For each episode and turn: the outcomes of the branches that were sampled in place of that turn and all after it.
    branches: Sequence[Sequence[Sequence[float]]]

    @cached_property
    def credit(self) -> list[list[float]]:
        return self._credit(slice(None))

    def judge(self, credit: ByTurn) -> Metrics:
        """Correlate a method's credit with the truth.

        The first turn is where a method can hide what it knows of the task alone, so it is also left out.
        """
        later, true_later = ([own[1:] for own in side] for side in (credit, self.credit))
        correlation, low, high = _with_interval(credit, self.credit)
        return {
            "correlation": correlation,
            "ci_low": low,
            "ci_high": high,
            "correlation_after_first": _with_interval(later, true_later)[0],
        }

    def ceiling(self) -> Metrics:
        """Estimate what the exact credit would score on this noisy measure, from the agreement of two halves."""
        even, odd = (self._credit(slice(first, None, 2)) for first in (0, 1))
        keys = ("ceiling", "ceiling_ci_low", "ceiling_ci_high")
        return dict(zip(keys, _with_interval(even, odd, then=_ceiling_of), strict=True))

    def _credit(self, some: slice) -> list[list[float]]:
        return [
            np.diff([*(np.mean(outcomes[some]) for outcomes in turns), outcome]).tolist()
            for turns, outcome in zip(self.branches, self.outcomes, strict=True)
        ]


def _ceiling_of(agreement: np.ndarray) -> np.ndarray:
    """Spearman and Brown's formula gives the reliability of the whole, whose root is the highest correlation."""
    agreement = agreement.clip(0, 1)
    return np.sqrt(2 * agreement / (1 + agreement))


def _with_interval(
    first: ByTurn, second: ByTurn, then: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> list[float | None]:
    """Pearson's correlation over turns, and a 95% bootstrap interval over episodes. None if a side never varies."""
    sides = [(np.array(x, float), np.array(y, float)) for x, y in zip(first, second, strict=True)]
    moments = np.array([[len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y] for x, y in sides])
    # scipy.stats.bootstrap draws in another way, and would change the intervals that have been published.
    draws = np.random.default_rng(0).multinomial(len(sides), [1 / len(sides)] * len(sides), _RESAMPLES)
    n, x, y, xx, yy, xy = (np.vstack([np.ones(len(sides)), draws]) @ moments).T
    spreads = n * xx - x * x, n * yy - y * y
    varies = (spreads[0] > 1e-9 * n * xx) & (spreads[1] > 1e-9 * n * yy)
    if not varies[0]:
        return [None, None, None]
    whole, *resampled = then((n * xy - x * y)[varies] / np.sqrt((spreads[0] * spreads[1])[varies]))
    return [float(whole), *np.percentile(resampled, [2.5, 97.5]).tolist()]
