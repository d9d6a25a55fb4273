"""Each turn's advantage, by GAE, GRPO or GiGPO. These are pure functions of plain numbers."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

# Sums of the same rewards in another order differ by this much.
_ROUNDING = 1e-6


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """One turn is one time step. Nothing follows the last turn."""
    next_values = [*values[1:], 0.0]
    errors = [reward + gamma * after - now for reward, now, after in zip(rewards, values, next_values, strict=True)]
    return discounted_returns(errors, gamma * lam)


def grpo(tasks: Sequence[Hashable], rewards: Sequence[Sequence[float]], divide_by_std: bool) -> list[list[float]]:
    """An episode's return against those of its task. Every turn of the episode gets the same."""
    relative = group_normalize(tasks, [sum(turns) for turns in rewards], divide_by_std)
    return [[advantage] * len(turns) for advantage, turns in zip(relative, rewards, strict=True)]


def gigpo(
    tasks: Sequence[Hashable],
    rewards: Sequence[Sequence[float]],
    states: Sequence[Sequence[Hashable]],
    gamma: float,
    step_weight: float,
    divide_by_std: bool,
) -> list[list[float]]:
    """GRPO's, plus a turn's discounted return against those of its task's turns that start from the same state.

    Where all of a task's episodes have one turn, that would be GRPO's comparison over again, so nothing is added.
    """
    pools = [(task, state) for task, turns in zip(tasks, states, strict=True) for state in turns]
    returns = [value for turns in rewards for value in discounted_returns(turns, gamma)]
    has_steps = {task for task, turns in zip(tasks, rewards, strict=True) if len(turns) > 1}
    by_step = (
        step_weight * relative if task in has_steps else 0.0
        for (task, _), relative in zip(pools, group_normalize(pools, returns, divide_by_std), strict=True)
    )
    return [[whole + next(by_step) for whole in turns] for turns in grpo(tasks, rewards, divide_by_std)]


def discounted_returns(rewards: Sequence[float], gamma: float) -> list[float]:
    returns = []
    later = 0.0
    for reward in reversed(rewards):
        later = reward + gamma * later
        returns.append(later)
    return returns[::-1]


def group_normalize(keys: Sequence[Hashable], values: Sequence[float], divide_by_std: bool) -> list[float]:
    """Each value less the mean of those with its key. It is exactly 0 where they are all equal."""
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
    """Over all the turns of a round."""
    flat = [value for turns in advantages for value in turns]
    scaled = iter(group_normalize([None] * len(flat), flat, divide_by_std=True))
    return [[next(scaled) for _ in turns] for turns in advantages]
