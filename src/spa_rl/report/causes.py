"""Why episodes earned less than they could, one by one and counted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from spa_rl.data.episode import Episode


@dataclass(frozen=True)
class Cause:
    name: str
    # As "missing option: size" is of "missing option".
    is_detail: bool
    # For each side: the episodes that have it, and all of them.
    counts: list[tuple[int, int]]


def causes_of(episode: Episode, on_shop: bool) -> list[str]:
    """There may be several."""
    if episode.outcome is None:
        return ["harness error"]
    if episode.succeeded:
        return []
    causes = list(episode.shortfalls)
    if episode.ending != "finished":
        causes.append("never bought" if on_shop else "never finished")
    if any(turn.grounding and not turn.grounding.parseable for turn in episode.turns):
        causes.append("malformed reply")
    return list(dict.fromkeys(causes)) or ["finished without the full reward"]


def count_causes(sides: Mapping[str, Sequence[Episode]], on_shop: bool) -> list[Cause]:
    """The commonest first, each followed by its details."""
    counts = {side: Counter(name for one in sides[side] for name in causes_of(one, on_shop)) for side in sides}
    names = [name for name, _ in sum(counts.values(), Counter()).most_common()]
    ranks = {name: rank for rank, name in enumerate(names)}

    def whole(name: str) -> str:
        head = name.partition(": ")[0]
        return head if head in ranks else name

    names.sort(key=lambda name: (ranks[whole(name)], name != whole(name)))
    return [
        Cause(name, name != whole(name), [(counts[side][name], len(sides[side])) for side in sides]) for name in names
    ]
