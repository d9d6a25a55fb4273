"""The protocol of `ppo.advantage`, and the functions that store its results in episodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Protocol

from spa_rl.algorithms.advantages.distill import Distill
from spa_rl.algorithms.returns import group_normalize
from spa_rl.config.parts import Part
from spa_rl.data.episode import Episode, Turn
from spa_rl.data.group import Group, episodes_in, with_episodes
from spa_rl.runtime import user_code

# For each episode: a number for each turn, or one for all its turns.
PerTurn = Sequence[float | Sequence[float]]


class Advantage(Protocol):
    """An advantage says how much better than usual each turn was, from episodes that have step rewards.

    It returns an entry for each episode: one number for all its turns, a list with an item for each turn, or None to
    leave the episode out of the update. A turn's item is a number, or a list with a number for each token of its reply.

    It is called on each group or, if it has `needs_groups = False`, on the whole round. If it has a method
    `value_targets(episodes)`, it gets a critic: each turn has its `value`, and the critic is fitted to those targets.
    With `needs_teacher = True`, each turn has its `teacher_logprobs` and `student_logprobs`.
    """

    def __call__(self, episodes: Sequence[Episode]) -> Sequence[Any]: ...


def with_advantages(part: Part, advantage: Advantage, groups: Sequence[Group]) -> list[Group]:
    """Give each turn its `advantage`. An episode that is alone in its group has no other to be compared with."""
    in_groups = part.says("needs_groups", True)
    changed = []
    for episodes in [list(group.episodes) for group in groups] if in_groups else [episodes_in(groups)]:
        result = [0.0] if in_groups and len(episodes) == 1 else advantage(episodes)
        for episode, entry in zip(episodes, _entries(part, result, episodes), strict=True):
            items = _items(part, entry, episode, may_repeat=True)
            turns = [_with_advantage(part, turn, item) for turn, item in zip(episode.turns, items, strict=True)]
            if entry is not None and any(turn.advantage is None for turn in turns):
                raise _not_finite(part, entry, episode)
            changed.append(episode.changed(turns=turns))
    return with_episodes(groups, changed)


def is_left_out(episode: Episode) -> bool:
    """Whether the advantage has left this episode out of the update."""
    return episode.turns[0].advantage is None


def with_credit_advantages(group: Group, weight: float) -> Group:
    """Add each turn's credit, standardised over all the turns of its group, to the advantage that it has."""
    credits = [turn.credit or 0.0 for episode in group.episodes for turn in episode.turns]
    scaled = iter(group_normalize([None] * len(credits), credits, divide_by_std=True))
    episodes = [
        episode.changed(turns=[_adding(turn, weight * next(scaled)) for turn in episode.turns])
        for episode in group.episodes
    ]
    return replace(group, episodes=episodes)


def with_distillation(group: Group, weight: float) -> Group:
    """Add the advantage of distillation to the one that each token has."""
    episodes = []
    for episode, of_turns in zip(group.episodes, Distill()(group.episodes), strict=True):
        terms = [[weight * value for value in of_tokens] for of_tokens in of_turns]
        episodes.append(episode.changed(turns=list(map(_adding, episode.turns, terms))))
    return replace(group, episodes=episodes)


def for_each_turn(part: Part, result: Any, episodes: Sequence[Episode], may_repeat: bool = True) -> list[list[float]]:
    """Return a part's result as plain numbers. With `may_repeat`, one number serves all the turns of an episode."""
    rows = []
    for entry, episode in zip(_entries(part, result, episodes), episodes, strict=True):
        row = _items(part, entry, episode, may_repeat)
        if part.is_users and None in map(user_code.as_reward, row):
            raise _not_finite(part, entry, episode)
        rows.append([float(value) for value in row])
    return rows


def _entries(part: Part, result: Any, episodes: Sequence[Episode]) -> list[Any]:
    result = _plain(result)
    if not isinstance(result, Iterable) or isinstance(result, str | Mapping):
        raise part.mistake(f"returned {result!r:.80}. Return a list with an entry for each episode")
    entries = list(map(_plain, result))
    if len(entries) != len(episodes):
        raise part.mistake(f"returned {len(entries)} entries for {len(episodes)} episodes. Return one for each")
    return entries


def _items(part: Part, entry: Any, episode: Episode, may_repeat: bool) -> list[Any]:
    n_turns = len(episode.turns)
    items = list(map(_plain, entry)) if isinstance(entry, Iterable) else [entry] * (n_turns if may_repeat else 1)
    if len(items) != n_turns:
        nesting = ", or a list for each turn with a number for each of its tokens" if part.kind == "advantage" else ""
        raise part.mistake(
            f"gave {entry!r:.80} for an episode of {n_turns} turns. Give a finite number for each turn{nesting}"
        )
    return items


def _with_advantage(part: Part, turn: Turn, item: Any) -> Turn:
    """Store a turn's advantage.

    A built-in part passes on what it is given, and the optimizer skips a step that is not finite.
    """
    if not isinstance(item, list | tuple):
        advantage = user_code.as_reward(item) if part.is_users or item is None else float(item)
        return turn.changed(advantage=advantage, token_advantages=[])
    if len(item) != len(turn.reply_ids) or (part.is_users and None in map(user_code.as_reward, item)):
        raise part.mistake(
            f"gave {item!r:.80} for a reply of {len(turn.reply_ids)} tokens. Give a finite number for each"
        )
    return turn.changed(advantage=fmean(item), token_advantages=list(map(float, item)))


def _adding(turn: Turn, term: float | list[float]) -> Turn:
    if turn.advantage is None:
        return turn
    if not isinstance(term, list):
        return turn.changed(
            advantage=turn.advantage + term, token_advantages=[own + term for own in turn.token_advantages]
        )
    before = turn.token_advantages or [turn.advantage] * len(term)
    sums = [own + more for own, more in zip(before, term, strict=True)]
    return turn.changed(advantage=fmean(sums), token_advantages=sums)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _not_finite(part: Part, entry: Any, episode: Episode) -> Exception:
    return part.mistake(
        f"gave {entry!r:.80} for an episode of {len(episode.turns)} turns. Give a finite number for each"
    )
