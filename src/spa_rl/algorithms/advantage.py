"""What the RL trainer asks of `ppo.advantage`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from spa_rl.algorithms.returns import group_normalize
from spa_rl.config.parts import Part
from spa_rl.data.episode import Episode, by_task
from spa_rl.runtime import user_code

# For each episode: a number for each turn, or one for all its turns.
PerTurn = Sequence[float | Sequence[float]]


class Advantage(Protocol):
    """From episodes that have step rewards, to how much better than usual each turn was.

    It is called on each task's group or, if it has `needs_groups = False`, on the whole round. One that has a method
    `value_targets(episodes)` gets a critic: each turn then has its `value`, and the critic is fitted to those targets.
    """

    def __call__(self, episodes: Sequence[Episode]) -> PerTurn: ...


def add_advantages(part: Part, advantage: Advantage, episodes: Sequence[Episode]) -> None:
    """Fill in each turn's `advantage`. An episode that is alone in its group has none to be compared with."""
    in_groups = part.says("needs_groups", True)
    for group in by_task(episodes).values() if in_groups else [list(episodes)]:
        result = [0.0] if in_groups and len(group) == 1 else advantage(group)
        for episode, values in zip(group, for_each_turn(part, result, group), strict=True):
            for turn, value in zip(episode.turns, values, strict=True):
                turn.advantage = value


def add_credit_advantages(episodes: Sequence[Episode], weight: float) -> None:
    """Add each turn's credit, standardised over all the turns of its task, to the advantage that it has."""
    for group in by_task(episodes).values():
        turns = [turn for episode in group for turn in episode.turns]
        credits = group_normalize([None] * len(turns), [turn.credit or 0.0 for turn in turns], divide_by_std=True)
        for turn, credit in zip(turns, credits, strict=True):
            turn.advantage = (turn.advantage or 0.0) + weight * credit


def for_each_turn(part: Part, result: Any, episodes: Sequence[Episode], may_repeat: bool = True) -> list[list[float]]:
    """A part's result as plain numbers. With `may_repeat`, one number serves all the turns of an episode."""
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
        raise part.mistake(f"returned {result!r:.80}. Return a list with an entry for each episode")
    entries = [entry.tolist() if hasattr(entry, "tolist") else entry for entry in result]
    if len(entries) != len(episodes):
        raise part.mistake(f"returned {len(entries)} entries for {len(episodes)} episodes. Return one for each")
    rows = []
    for entry, episode in zip(entries, episodes, strict=True):
        n_turns = len(episode.turns)
        row = list(entry) if isinstance(entry, Iterable) else [entry] * (n_turns if may_repeat else 1)
        # A built-in part passes on what it is given, and the optimizer skips a step that is not finite.
        if part.is_users and (len(row) != n_turns or None in map(user_code.as_reward, row)):
            raise part.mistake(f"gave {entry!r:.80} for an episode of {n_turns} turns. Give a finite number for each")
        rows.append([float(value) for value in row])
    return rows
