"""Returns and their normalisation, as pure functions of plain numbers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

# Sums of the same rewards in another order differ by this much.
_ROUNDING = 1e-6


def generalized_advantages(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Compute GAE with one turn as one time step. The value after the last turn is 0."""
    next_values = [*values[1:], 0.0]
    errors = [reward + gamma * after - now for reward, now, after in zip(rewards, values, next_values, strict=True)]
    return discounted_returns(errors, gamma * lam)


def discounted_returns(rewards: Sequence[float], gamma: float) -> list[float]:
    returns = []
    later = 0.0
    for reward in reversed(rewards):
        later = reward + gamma * later
        returns.append(later)
    return returns[::-1]


def group_normalize(keys: Sequence[Hashable], values: Sequence[float], divide_by_std: bool) -> list[float]:
    """Subtract from each value the mean of the values that have its key. Equal values give exactly 0."""
    peers = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        peers[key].append(value)
    centres = {key: fmean(group) for key, group in peers.items()}
    spreads = {key: fmean((value - centres[key]) ** 2 for value in group) ** 0.5 for key, group in peers.items()}
    return [
        0.0 if spreads[key] < _ROUNDING else (value - centres[key]) / (spreads[key] if divide_by_std else 1)
        for key, value in zip(keys, values, strict=True)
    ]


def whiten(advantages: Sequence[Sequence[float]]) -> list[list[float]]:
    """Standardise the advantages over all the turns of a round."""
    flat = [value for turns in advantages for value in turns]
    scaled = iter(group_normalize([None] * len(flat), flat, divide_by_std=True))
    return [[next(scaled) for _ in turns] for turns in advantages]
