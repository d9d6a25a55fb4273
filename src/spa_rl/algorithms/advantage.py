"""What the RL trainer asks of `ppo.advantage`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from spa_rl.algorithms.returns import group_normalize
from spa_rl.config.parts import Part
from spa_rl.data.episode import Episode
from spa_rl.data.group import Group, episodes_in, with_episodes
from spa_rl.runtime import user_code

# For each episode: a number for each turn, or one for all its turns.
PerTurn = Sequence[float | Sequence[float]]


class Advantage(Protocol):
    """From episodes that have step rewards, to how much better than usual each turn was.

    It is called on each group or, if it has `needs_groups = False`, on the whole round. One that has a method
    `value_targets(episodes)` gets a critic: each turn then has its `value`, and the critic is fitted to those targets.
    """

    def __call__(self, episodes: Sequence[Episode]) -> PerTurn: ...


def with_advantages(part: Part, advantage: Advantage, groups: Sequence[Group]) -> list[Group]:
    """Give each turn its `advantage`. An episode that is alone in its group has no other to be compared with."""
    in_groups = part.says("needs_groups", True)
    changed = []
    for episodes in [list(group.episodes) for group in groups] if in_groups else [episodes_in(groups)]:
        result = [0.0] if in_groups and len(episodes) == 1 else advantage(episodes)
        for episode, values in zip(episodes, for_each_turn(part, result, episodes), strict=True):
            changed.append(episode.with_turn_values(advantage=values))
    return with_episodes(groups, changed)


def with_credit_advantages(group: Group, weight: float) -> Group:
    """Add each turn's credit, standardised over all the turns of its group, to the advantage that it has."""
    credits = [turn.credit or 0.0 for episode in group.episodes for turn in episode.turns]
    scaled = iter(group_normalize([None] * len(credits), credits, divide_by_std=True))
    episodes = [
        episode.with_turn_values(advantage=[(turn.advantage or 0.0) + weight * next(scaled) for turn in episode.turns])
        for episode in group.episodes
    ]
    return replace(group, episodes=episodes)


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
