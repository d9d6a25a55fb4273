"""GraphGPO (arXiv 2605.26684): GRPO, plus how near to a success a turn led, in the graph of its group's states.

It needs steps that repeat exactly. A partial outcome counts only in GRPO's part. As a goal in the graph, it would beat
any success that lay one turn further on.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from spa_rl.algorithms.advantage import PerTurn
from spa_rl.algorithms.advantages.grpo import grpo
from spa_rl.algorithms.returns import group_normalize
from spa_rl.data.episode import Episode


def graphgpo(
    group: Sequence[Episode], divide_by_std: bool, omega: Annotated[float, Field(gt=0, lt=1)] = 0.1, weight: float = 1.0
) -> PerTurn:
    paths = [[turn.state or turn.observation for turn in episode.turns] for episode in group]
    successes = [float(episode.succeeded) for episode in group]
    worth = _worth_of_states(paths, successes, omega)
    states = [state for path in paths for state in path]
    earned = []
    for path, success in zip(paths, successes, strict=True):
        earned += [*(worth[state] for state in path[1:]), success]
    # Far from a success every figure is tiny, and would pass for rounding.
    scaled = [value / (worth[state] or 1.0) * omega for state, value in zip(states, earned, strict=True)]
    of_steps = iter(group_normalize(states, scaled, divide_by_std=True))
    return [
        [advantage + weight * next(of_steps) for _ in path]
        for advantage, path in zip(grpo(group, divide_by_std), paths, strict=True)
    ]


def _worth_of_states(paths: list[list[str]], successes: list[float], omega: float) -> dict[str, float]:
    worth: dict[str, float] = defaultdict(float)
    is_changing = True
    while is_changing:
        is_changing = False
        for path, success in zip(paths, successes, strict=True):
            after = success
            for state in reversed(path):
                if omega * after > worth[state]:
                    worth[state] = omega * after
                    is_changing = True
                after = worth[state]
    return worth
